"""Llama checkpoints of random values in each family's layout, for convert.py."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import quantlinear as ql
from quantlinear.formats.files import StoredTensor
from quantlinear.formats.writing import write_json, write_tensors
from quantlinear.weight import TABLES

# Hidden size, intermediate size, heads and key-value heads.
SHAPES = {"toy": (128, 256, 4, 2), "tinyllama-1.1b": (2048, 5632, 32, 4), "llama-8b": (4096, 14336, 32, 8)}
VOCABULARY = 256  # small, so that nearly every byte is converted
GROUP = 128


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def octets(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def scales(*shape):
    return (torch.rand(shape) / 256).half()


def gptq(n, k, shuffled=False):
    g_idx = (torch.randperm(k) if shuffled else torch.arange(k)).int() // GROUP
    return awq(n, k) | {"qweight": words(k // 8, n), "g_idx": g_idx}


def awq(n, k):
    return {"qweight": words(k, n // 8), "qzeros": words(k // GROUP, n // 8), "scales": scales(k // GROUP, n)}


def compressed_tensors(n, k):
    shape = torch.tensor([n, k])
    return {"weight_packed": words(n, k // 8), "weight_scale": scales(n, k // GROUP), "weight_shape": shape}


def nf4(n, k):
    """With double quantization."""
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [n, k]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.05}
    return {
        "weight": octets(n * k // 2, 1),
        "weight.absmax": octets(n * k // 64),
        "weight.quant_map": torch.tensor(TABLES["nf4"]),
        "weight.nested_absmax": scales(-(-n * k // (64 * 256))).float(),
        "weight.nested_quant_map": torch.linspace(-1, 1, 256),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode())).byte(),
    }


def greenbit(n, k):
    """2 bits in groups of 16, with coded statistics."""
    names = ("qscales_zeros", "qscales_scales", "qzeros_zeros", "qzeros_scales")
    return {name: scales(k // 16, n // 32, 1) for name in names} | {
        "qweight": words(k // 16, n),
        "qstatistic": octets(k // 16, n // 32, 32),
        "g_idx": torch.arange(k).int() // 16,
        "wf": torch.arange(0, 32, 2).int()[None],
    }


def alpaca_v1(n, k):
    return {"qweight": words(k // 8, n), "scales": scales(n, 1).float(), "zeros": scales(n, 1).float()}


def native(n, k):
    return ql.QuantLinear.from_gptq(**gptq(n, k)).state_dict()


_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
# Family -> one layer's tensors for its outputs and inputs, and the config's settings.
FAMILIES = {
    "quantlinear": (native, {"quant_method": "quantlinear", "format_version": 1}),
    "gptq": (gptq, _GPTQ),
    "gptq-act-order": (lambda n, k: gptq(n, k, shuffled=True), _GPTQ),
    "awq": (awq, _GPTQ | {"quant_method": "awq"}),
    "compressed-tensors": (
        compressed_tensors,
        {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": _WEIGHTS}}},
    ),
    "nf4": (nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "greenbit": (greenbit, None),
    "alpaca-v1": (alpaca_v1, None),
    "float": (lambda n, k: {"weight": torch.randn(n, k).div_(50).half()}, None),
}


def write_checkpoint(folder: Path, family: str, shape: str, blocks: int) -> None:
    """Every block has the same values. The tokenizer has one token for each byte."""
    torch.manual_seed(0)
    (layer, settings), (hidden, wide, heads, key_heads) = FAMILIES[family], SHAPES[shape]
    keys = hidden // heads * key_heads
    sizes = {f"self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"}
    sizes |= {"mlp.gate_proj": (wide, hidden), "mlp.up_proj": (wide, hidden), "mlp.down_proj": (hidden, wide)}
    block = {f"{name}.{part}": value for name in sizes for part, value in layer(*sizes[name]).items()}
    block |= {f"{norm}_layernorm.weight": torch.ones(hidden).half() for norm in ("input", "post_attention")}
    tensors = {f"model.layers.{index}.{key}": block[key] for index in range(blocks) for key in block}
    tensors |= {f"{name}.weight": scales(VOCABULARY, hidden) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = torch.ones(hidden).half()
    write_tensors(folder, {key: StoredTensor(t.shape, t.dtype, t.detach) for key, t in tensors.items()})

    config = {"model_type": "llama", "dtype": "float16", "num_hidden_layers": blocks}
    config |= {"hidden_size": hidden, "intermediate_size": wide, "vocab_size": VOCABULARY}
    config |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    write_json(folder / "config.json", config | ({"quantization_config": settings} if settings else {}))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)

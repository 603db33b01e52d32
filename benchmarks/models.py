"""Whole models for the benchmarks: dense, on bitsandbytes' layers and on ours, with or without a LoRA."""

import copy

import peft
import torch
import transformers

import quantlinear as ql

PRETRAINED = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
# Random weights: hidden, intermediate, blocks, heads, key-value heads, vocabulary.
SHAPES = {
    "tinyllama-1.1b": (2048, 5632, 22, 32, 4, 32000),
    "llama-8b": (4096, 14336, 32, 32, 8, 128256),
}
FORMATS = {
    "int4": ql.QuantConfig(4, 128),
    "nf4": ql.QuantConfig(4, 64, "nf4"),
    "int2": ql.QuantConfig(2, 32),
    # llama.cpp's: `scale * (code - 8)` with a float16 scale for 32 codes, here in the head too.
    "q4_0": ql.QuantConfig(4, 32, symmetric=True, head_bits=4),
}
# Makes `generate` give exactly as many tokens as it is asked for.
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def build(
    name: str, kind: str, dtype: torch.dtype, device: torch.device, **overrides: int
) -> transformers.PreTrainedModel:
    """An unfused model. `kind` is "dense", "bitsandbytes" or a key of FORMATS; `overrides` are sizes."""
    options = {"dtype": dtype, "device_map": device, "quantization_config": FORMATS.get(kind)}
    if kind == "bitsandbytes":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    if name in PRETRAINED:
        if kind in FORMATS:
            return ql.load(PRETRAINED[name], fuse=False, **options, **overrides)
        return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED[name], **options, **overrides)

    fields = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    sizes = dict(zip(fields.split(), SHAPES[name], strict=True)) | overrides
    config = transformers.LlamaConfig(**sizes | {"num_hidden_layers": 1}, max_position_embeddings=4096)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    state = {key: _random(tensor.shape, dtype, device) for key, tensor in shapes.items()}
    packed = options.pop("quantization_config") if kind in FORMATS else None
    model = transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=state, **options)
    if packed:
        ql.quantize(model, packed)
    # Speed does not depend on the values, so the other blocks are deep copies of the first.
    blocks = model.model.layers
    for index in range(1, sizes["num_hidden_layers"]):
        blocks.append(copy.deepcopy(blocks[0], {id(model.config): model.config}))
        blocks[index].self_attn.layer_idx = index
    model.config.num_hidden_layers = len(blocks)
    return model


def _random(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=dtype, device=device)
    rows = torch.randn(256, shape[1], generator=torch.Generator().manual_seed(0)).mul_(0.02)
    return rows.to(device, dtype).repeat(-(-shape[0] // 256), 1)[: shape[0]].contiguous()


def sharing_weights(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of the modules on the same memory, so that variants of a model differ in nothing else.

    Float Parameters are the copy's own, since PEFT freezes them, and that changes how torch multiplies.
    """

    def shared(tensor: torch.nn.Parameter) -> torch.nn.Parameter:
        return torch.nn.Parameter(tensor.data, tensor.requires_grad) if tensor.is_floating_point() else tensor

    return copy.deepcopy(model, {id(parameter): shared(parameter) for parameter in model.parameters()})


def in_float32(model: torch.nn.Module) -> torch.nn.Module:
    """A copy on the same packed weights."""
    packed = {id(tensor): tensor for tensor in model.parameters() if not tensor.is_floating_point()}
    return copy.deepcopy(model, packed).float()


def lora_config(rank: int, dropout: float = 0.0) -> peft.LoraConfig:
    return peft.LoraConfig(
        r=rank, lora_alpha=rank, lora_dropout=dropout, target_modules=PROJECTIONS, task_type="CAUSAL_LM"
    )


def with_lora(model: torch.nn.Module, rank: int) -> peft.PeftModel:
    """A copy with a float32 adapter, which is PEFT's default, on all seven projections."""
    adapted = peft.get_peft_model(sharing_weights(model), lora_config(rank)).eval()
    for key, parameter in adapted.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=1e-3)
    return adapted

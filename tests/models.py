"""Tiny random transformers models, and ways to compare and edit them."""

import copy
import json
from contextlib import contextmanager

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import nn

from quantlinear import QuantLinear

IDS = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {
    **{"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 128},
    **{"initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None},
}


def tiny_model(model_type="llama", dtype=torch.float32, seed=0, **overrides):
    sizes = {k: v for k, v in SIZES.items() if model_type != "falcon" or k != "head_dim"}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **sizes | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    return model


def tiny_tokenizer(chat_template=None):
    """One token for each printable ASCII character."""
    tokens = ["<unk>", "<s>", "</s>", *map(chr, range(32, 127))]
    tokens += [chr(0x100 + index) for index in range(SIZES["vocab_size"] - len(tokens))]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def packed_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}


def dense_twin(model):
    """A copy with `nn.Linear` on each packed layer's dequantized weight."""
    twin = copy.deepcopy(model)
    for name, layer in packed_layers(twin).items():
        linear = nn.Linear(layer.in_features, layer.out_features, device="meta")
        linear.weight, linear.bias = nn.Parameter(layer.dequantize()), layer.bias
        twin.set_submodule(name, linear)
    return twin


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids.to(model.device)).logits.float().cpu()


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_same_state(actual, expected):
    """Equal keys, dtypes and bits."""
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextmanager
def edited(path):
    """Yields the content of a JSON, safetensors or pickled file, and writes it back."""
    if path.suffix == ".json":
        yield (content := json.loads(path.read_text()))
        path.write_text(json.dumps(content))
    elif path.suffix == ".safetensors":
        yield (content := {key: tensor.clone() for key, tensor in load_file(path).items()})
        save_file({key: tensor.contiguous() for key, tensor in content.items()}, path, {"format": "pt"})
    else:
        yield (content := torch.load(path, weights_only=True))
        torch.save(content, path)

"""Quantize a model that is in memory."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from quantlinear.config import QuantConfig
from quantlinear.formats.checkpoint import naming
from quantlinear.layer import QuantLinear
from quantlinear.quantizers import quantize_weight
from quantlinear.selection import dense_weight, replace_layers, select_layers
from quantlinear.weight import PackedWeight

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, config: QuantConfig | None = None) -> Model:
    """Replace the model's linear layers by `QuantLinear`, in place, and return the model.

    The output head, tied weights, adapters and `config.skip` stay in floating point. If any layer is
    refused, the model is left as it was.
    """
    config = config or QuantConfig()
    if not isinstance(config, QuantConfig):
        raise TypeError(f"config must be a quantlinear.QuantConfig, got {type(config).__name__}")
    weights = {}
    for name, linear in select_layers(model, config.skip).items():
        with naming(name):
            weights[linear] = quantize_weight(dense_weight(linear), config)
    install(model, weights, config)
    return model


def install(model: nn.Module, weights: Mapping[nn.Module, PackedWeight], config: QuantConfig) -> None:
    """Replace float layers by these packed weights, and make a transformers model save as a packed one."""
    replacements = {}
    for linear, weight in weights.items():
        replacements[linear] = layer = QuantLinear.from_packed(weight, dtype=dense_weight(linear).dtype)
        layer.register_parameter("bias", linear._parameters.get("bias"))  # an optimizer may hold it
    replace_layers(model, replacements)
    if any(hasattr(module, "save_pretrained") for module in model.modules()):
        from quantlinear.hf.quantizer import mark_quantized

        mark_quantized(model, config)

"""Put packed weights in the place of a model's float layers."""

import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from quantlinear.formats.checkpoint import naming
from quantlinear.layer import QuantLinear
from quantlinear.quantizers import quantize_weight
from quantlinear.selection import Choice, dense_weight, replace_layers
from quantlinear.weight import PackedWeight


def quantize_without_data(
    choices: Mapping[nn.Module, Choice], device: torch.device | None = None
) -> dict[nn.Module, PackedWeight]:
    weights = {}
    for linear, (name, config) in choices.items():
        weight = dense_weight(linear)
        with naming(name):
            weights[linear] = quantize_weight(weight.to(device), config).to(weight.device)
    return weights


def warn_of_two_bits(choices: Iterable[Choice]) -> None:
    """For layers that are about to be quantized without data."""
    if names := [choice.name for choice in choices if choice.config.bits == 2]:
        warnings.warn(
            f"2 bits without calibration ruin a language model, and {len(names)} layers get them, such as "
            f"{names[0]}: load the float model and call quantlinear.quantize(model, config, calibration=ids)",
            stacklevel=3,
        )


def install(model: nn.Module, weights: Mapping[nn.Module, PackedWeight]) -> None:
    replacements = {}
    for linear, weight in weights.items():
        replacements[linear] = layer = QuantLinear.from_packed(weight, dtype=dense_weight(linear).dtype)
        layer.register_parameter("bias", linear._parameters.get("bias"))  # an optimizer may hold it
    replace_layers(model, replacements)

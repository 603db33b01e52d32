"""`quantlinear.quantize`: a model that is in memory. It needs transformers only for a transformers model."""

import warnings
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from quantlinear.config import QuantConfig
from quantlinear.formats.checkpoint import naming
from quantlinear.model.install import install, quantize_without_data, warn_of_two_bits
from quantlinear.model.tokens import checked_ids
from quantlinear.quantizers.grid import check_weight
from quantlinear.selection import Choice, choose_layers, dense_weight

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    config: QuantConfig | None = None,
    calibration: Tensor | None = None,
    *,
    device: torch.device | str | None = None,
) -> Model:
    """Replace the model's linear layers by `QuantLinear`, in place, and return the model.

    Tied weights, adapters, `config.skip` and, without `config.head_bits`, the output head stay in floating
    point. If any layer is refused, the model is left as it was.

    Args:
        calibration: token ids `[rows, length]` of typical text, without padding. They cut the error several
            times over, and 2 bits are of no use without them.
        device: where to do the work, one block at a time; by default where the weights are. They stay there.
    """
    config = config or QuantConfig()
    if not isinstance(config, QuantConfig):
        raise TypeError(f"config must be a quantlinear.QuantConfig, got {type(config).__name__}")
    device = None if device is None else torch.device(device)
    choices = choose_layers(model, config)
    weights = {}
    if calibration is not None:
        from quantlinear.model.calibrate import calibrate

        ids = checked_ids(model, calibration, "calibration")
        for linear, choice in choices.items():
            with naming(choice.name):
                check_weight(dense_weight(linear))
        weights = calibrate(model, choices, ids, device)
        choices = _unreached({linear: choice for linear, choice in choices.items() if linear not in weights})
    warn_of_two_bits(choices.values())
    install(model, weights | quantize_without_data(choices, device))
    if any(hasattr(module, "save_pretrained") for module in model.modules()):
        from quantlinear.hf.quantizer import mark_quantized

        mark_quantized(model, config)
    return model


def _unreached(choices: Mapping[nn.Module, Choice]) -> dict[nn.Module, Choice]:
    """Settings for the layers that calibration never called, such as a vision tower's."""
    if choices:
        warnings.warn(
            f"the calibration text never reached {len(choices)} layers, such as "
            f"{next(iter(choices.values())).name}: they are quantized without data, to 4 bits or more",
            stacklevel=3,
        )
    return {
        linear: Choice(name, config.changed({"bits": max(config.bits, 4)}))
        for linear, (name, config) in choices.items()
    }

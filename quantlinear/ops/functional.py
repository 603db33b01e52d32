"""The public functions: autocast, and the choice of the differentiable op, the bare op or plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_exporting
from torch.nn import functional as F

from quantlinear.kernels import Activation, Projection, replay
from quantlinear.ops.autograd import needs_gradient
from quantlinear.ops.operands import (
    PROJECTION_SLOTS,
    WEIGHT_SLOTS,
    Operands,
    check_features,
    flatten,
    read_weights,
    split,
)
from quantlinear.weight import PackedWeight

_differentiable = torch.ops.quantlinear.linear.default
_forward = torch.ops.quantlinear.linear_forward.default
_single = torch.ops.quantlinear.linear_single.default


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for x of shape `[..., in]`, in x's dtype or autocast's."""
    return call_single(x, (*weight.operands, bias), weight.format.code)


def fused_linear(
    x: Tensor, projections: Sequence[Projection], activation: Activation = Activation.NONE
) -> list[Tensor]:
    """Apply several projections to one x in one call.

    Returns one tensor for each or, with an activation, the one tensor `activation(first) * second`.
    """
    return call(x, *flatten(projections), int(activation))


def dequantize(weight: PackedWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The dense `[out, in]` matrix, columns in their original order."""
    if dtype == torch.float64:
        return weight.dequantize(dtype)
    return torch.ops.quantlinear.dequantize.default(weight.operands, weight.format.code, dtype)


def call(
    x: Tensor, operands: Operands, formats: Sequence[int], lora_scales: Sequence[float], activation: int
) -> list[Tensor]:
    """`fused_linear` on flat arguments, for modules that keep them ready."""
    if _is_cpu_inference(x, operands):
        if len(formats) == 1 and not activation and operands[-1] is None and operands[-2] is None:
            return [_single(x, *operands[:-2], formats[0])]
        return _forward(x, operands, formats, lora_scales, activation)
    if _is_any_autocast_enabled() and x.dtype is not torch.float64:
        device = x.device.type
        if x.is_floating_point() and device != "meta" and torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
    if _needs_torch(x):
        return _call_in_torch(x, operands, formats, lora_scales, activation)
    arguments = x, operands, formats, lora_scales, activation
    # An exported program has no guards, and may be differentiated whatever its example inputs were.
    if needs_gradient(x, operands) or is_exporting():
        return _differentiable(*arguments)
    return replay.run(*arguments) or _forward(*arguments)


def call_single(x: Tensor, operands: Operands, format: int) -> Tensor:
    """`call` for one weight and its bias."""
    if _is_cpu_inference(x, operands):
        return _single(x, *operands, format)
    return call(x, (*operands, None, None), (format,), (1.0,), 0)[0]


def _is_cpu_inference(x: Tensor, operands: Operands) -> bool:
    """Whether the bare op is all that the call needs, as it is for each token that a CPU decodes."""
    return x.is_cpu and not (
        _is_any_autocast_enabled() or _needs_torch(x) or needs_gradient(x, operands) or is_exporting()
    )


def _needs_torch(x: Tensor) -> bool:
    """No kernel serves float64, forward-mode derivatives or `torch.func`'s transforms."""
    return x.dtype is torch.float64 or forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def _call_in_torch(
    x: Tensor, operands: Operands, formats: Sequence[int], lora_scales: Sequence[float], activation: int
) -> list[Tensor]:
    if not x.is_floating_point():
        raise ValueError(f"x must have a floating type, got {x.dtype}")
    dtype, x = x.dtype, x.double()
    outputs = []
    weights = read_weights(operands, formats, PROJECTION_SLOTS)
    for weight, run, scale in zip(
        weights, split(operands, len(weights), PROJECTION_SLOTS), lora_scales, strict=True
    ):
        check_features("x", x, weight, weight.format.in_features)
        bias, lora_a, lora_b = (None if tensor is None else tensor.double() for tensor in run[WEIGHT_SLOTS:])
        y = torch.cat([F.linear(x, slab.dequantize(x.dtype)) for _, slab in weight.slabs()], -1)
        if lora_a is not None and lora_b is not None:
            y = y + scale * F.linear(F.linear(x, lora_a), lora_b)
        outputs.append(y if bias is None else y + bias)
    if activation:
        outputs = [Activation(activation).apply(outputs[0]) * outputs[1]]
    return [y.to(dtype) for y in outputs]

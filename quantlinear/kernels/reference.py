"""Plain torch: the oracle for the other back ends, and the path for devices that have none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantlinear.kernels.interface import Activation, Projection
from quantlinear.weight import PackedWeight


def forward(x: Tensor, projections: Sequence[Projection], activation: Activation) -> list[Tensor]:
    wide = _widened(x)
    outputs = []
    for weight, bias, lora_a, lora_b, lora_scale in projections:
        y = torch.cat([wide @ slab.dequantize(wide.dtype).T for _, slab in weight.slabs()], 1)
        if bias is not None:
            y += bias
        if lora_a is not None and lora_b is not None:
            y += lora_scale * (wide @ lora_a.to(wide.dtype).T) @ lora_b.to(wide.dtype).T
        outputs.append(y)
    if activation != Activation.NONE:
        outputs = [activation.apply(outputs[0]) * outputs[1]]
    return [y.to(x.dtype) for y in outputs]


def backward(grads: Sequence[Tensor], weights: Sequence[PackedWeight]) -> Tensor:
    total = _widened(grads[0].new_zeros(len(grads[0]), weights[0].format.in_features))
    for grad, weight in zip(grads, weights, strict=True):
        for rows, slab in weight.slabs():
            total.addmm_(grad[:, rows].to(total.dtype), slab.dequantize(total.dtype))
    return total.to(grads[0].dtype)


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype)


def describe(weight: PackedWeight, dtype: torch.dtype, rows: int) -> str:
    return "reference"


def _widened(values: Tensor) -> Tensor:
    """A type whose matmul neither autocast nor a global TF32 or bfloat16 setting can narrow."""
    return values.to(torch.float32 if values.device.type == "mps" else torch.float64)

"""Projections to and from the op's flat arguments, with the checks that every Python back end relies on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from quantlinear.kernels import Activation, Projection
from quantlinear.weight import FLOAT_DTYPES, PackedWeight

# A weight takes five slots of the operand list. A projection adds the bias and LoRA's A and B.
WEIGHT_SLOTS = 5
PROJECTION_SLOTS = 8

Operands = Sequence[Tensor | None]


def flatten(projections: Sequence[Projection]) -> tuple[list[Tensor | None], list[int], list[float]]:
    operands = [tensor for p in projections for tensor in (*p.weight.operands, p.bias, p.lora_a, p.lora_b)]
    return operands, [p.weight.format.code for p in projections], [p.lora_scale for p in projections]


def split(operands: Operands, count: int, slots: int) -> list[Sequence[Any]]:
    if count == 0 or len(operands) != count * slots:
        raise ValueError(f"expected {slots} operands for each of {count} formats, got {len(operands)}")
    return [operands[start : start + slots] for start in range(0, len(operands), slots)]


def read_weights(operands: Operands, formats: Sequence[int], slots: int = WEIGHT_SLOTS) -> list[PackedWeight]:
    runs = zip(formats, split(operands, len(formats), slots), strict=True)
    return [PackedWeight.from_operands(code, *run[:WEIGHT_SLOTS]) for code, run in runs]


def read_projections(
    x: Tensor, operands: Operands, formats: Sequence[int], lora_scales: Sequence[float], activation: int
) -> list[Projection]:
    runs = split(operands, len(formats), PROJECTION_SLOTS)
    if len(lora_scales) != len(runs):
        raise ValueError(f"expected {len(runs)} LoRA scales, got {len(lora_scales)}")
    projections = []
    for code, run, lora_scale in zip(formats, runs, lora_scales, strict=True):
        weight = PackedWeight.from_operands(code, *run[:WEIGHT_SLOTS])
        inputs, outputs = weight.format.in_features, weight.format.out_features
        check_activations("x", x, weight, inputs)
        bias, lora_a, lora_b = run[WEIGHT_SLOTS:]
        if (lora_a is None) != (lora_b is None):
            raise ValueError("lora_a and lora_b must be given together")
        if bias is not None:
            bias = _checked_dense("bias", bias, (outputs,), x)
        if lora_a is not None:
            rank = lora_a.shape[0] if lora_a.dim() else 1
            lora_a = _checked_dense("lora_a", lora_a, (max(rank, 1), inputs), x)
            lora_b = _checked_dense("lora_b", lora_b, (outputs, rank), x)
        projections.append(Projection(weight, bias, lora_a, lora_b, lora_scale))
    if activation and Activation(activation):
        widths = [projection.weight.format.out_features for projection in projections]
        if len(widths) != 2 or widths[0] != widths[1]:
            raise ValueError(f"a gated activation needs two weights with equal outputs, got {widths}")
    return projections


def check_activations(name: str, values: Tensor, weight: PackedWeight, features: int) -> None:
    if values.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be float16, bfloat16 or float32, got {values.dtype}")
    check_features(name, values, weight, features)


def check_features(name: str, values: Tensor, weight: PackedWeight, features: int) -> None:
    if values.dim() == 0 or values.shape[-1] != features:
        raise ValueError(f"{name} must have {features} features in its last axis, got {list(values.shape)}")
    if values.device != weight.device:
        raise ValueError(f"{name} is on {values.device} but the weight is on {weight.device}")


def _checked_dense(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> Tensor:
    if tensor.shape != shape or tensor.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{name} must be {list(shape)} in float16, bfloat16 or float32, "
            f"got {list(tensor.shape)} {tensor.dtype}"
        )
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device} but x is on {x.device}")
    return tensor.contiguous()

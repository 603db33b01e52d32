"""A call without its data, and a GPU without its driver: all that the choice of a kernel depends on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from quantlinear.kernels.interface import Activation, Projection
from quantlinear.weight import Offsets, PackedWeight, WeightFormat

Operation = Literal["forward", "backward", "dequantize"]


class Gpu(NamedTuple):
    platform: Literal["cuda", "hip"]
    capability: int  # 90 for sm_90
    processors: int  # streaming multiprocessors or compute units


@cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return Gpu("hip" if torch.version.hip else "cuda", capability, properties.multi_processor_count)


def rounding_adds_up(format: WeightFormat) -> bool:
    """Whether rounding this format's weights to 16 bits can break the error bound of a forward call.

    A group repeats its few values, and so their rounding errors, which inputs of one sign add up. Around a
    whole zero point they cancel in pairs. Otherwise, eight repeats of each use three quarters of the bound.
    """
    mirrored = format.codebook == "int" and format.offsets in (Offsets.SYMMETRIC, Offsets.ZERO_POINT)
    # bfloat16 has so few scales that a table's values repeat across groups too.
    few_scales = format.codebook != "int" and format.scale_dtype == torch.bfloat16
    return few_scales or (not mirrored and format.group_size > 8 << format.bits)


class Extras(NamedTuple):
    """The dtypes of one projection's dense tensors, None where it has none, and its LoRA rank."""

    bias: torch.dtype | None = None
    lora_a: torch.dtype | None = None
    lora_b: torch.dtype | None = None
    rank: int = 0


class Call(NamedTuple):
    operation: Operation  # the method of `Backend`
    formats: tuple[WeightFormat, ...]
    dtype: torch.dtype
    rows: int = 0
    extras: tuple[Extras, ...] = ()  # in a forward call, one for each format
    activation: Activation = Activation.NONE

    @classmethod
    def forward(cls, x: Tensor, projections: Sequence[Projection], activation: Activation) -> Call:
        formats = tuple([projection.weight.format for projection in projections])
        return cls("forward", formats, x.dtype, x.shape[0], tuple(map(_extras, projections)), activation)

    @classmethod
    def plain(cls, format: WeightFormat, dtype: torch.dtype, rows: int) -> Call:
        """The forward call of one weight alone."""
        return cls("forward", (format,), dtype, rows, (_NO_EXTRAS,))

    @classmethod
    def backward(cls, grads: Sequence[Tensor], weights: Sequence[PackedWeight]) -> Call:
        return cls("backward", tuple([weight.format for weight in weights]), grads[0].dtype, len(grads[0]))

    @classmethod
    def dequantize(cls, weight: PackedWeight, dtype: torch.dtype) -> Call:
        return cls("dequantize", (weight.format,), dtype)

    def __str__(self) -> str:
        layers = ", ".join(f"{f.in_features}x{f.out_features} {f}" for f in self.formats)
        rows = f" with {self.rows} rows" if self.rows else ""
        return f"{self.operation} of {layers} in {str(self.dtype).removeprefix('torch.')}{rows}"


_NO_EXTRAS = Extras()


def _extras(projection: Projection) -> Extras:
    _, bias, lora_a, lora_b, _ = projection
    if lora_a is None or lora_b is None:
        return _NO_EXTRAS if bias is None else Extras(bias.dtype)
    return Extras(None if bias is None else bias.dtype, lora_a.dtype, lora_b.dtype, lora_a.shape[0])

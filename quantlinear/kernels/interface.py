"""What a back end is given, and what it must provide."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from quantlinear.weight import PackedWeight


class Activation(IntEnum):
    """With any but NONE, a call has two projections and returns `activation(first) * second`."""

    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3

    def apply(self, gate: Tensor) -> Tensor:
        if self == Activation.SILU:
            return F.silu(gate)
        return F.gelu(gate, approximate="tanh" if self == Activation.GELU_TANH else "none")


class Projection(NamedTuple):
    """`x @ weight.T + bias + lora_scale * (x @ lora_a.T) @ lora_b.T`.

    The bias and each factor may be float16, bfloat16 or float32, whatever x is.
    """

    weight: PackedWeight
    bias: Tensor | None = None
    lora_a: Tensor | None = None  # [rank, in]
    lora_b: Tensor | None = None  # [out, rank]
    lora_scale: float = 1.0


class Backend(Protocol):
    """The op has checked shapes, dtypes and devices. Tensors are contiguous, but may start at any element.

    Activations are float16, bfloat16 or float32 matrices with at least one row. The weights of one call share
    `in_features` and nothing else. Results are new contiguous tensors in the activations' dtype.
    """

    def forward(self, x: Tensor, projections: Sequence[Projection], activation: Activation) -> list[Tensor]:
        """One `[M, out]` result per projection, or the one gated product."""

    def backward(self, grads: Sequence[Tensor], weights: Sequence[PackedWeight]) -> Tensor:
        """dX: the sum of `grad @ weight`, as `[M, in]`."""

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        """`[out, in]`, columns in their original order."""

    def describe(self, weight: PackedWeight, dtype: torch.dtype, rows: int) -> str:
        """The name of the kernel that `forward` runs for this many rows."""

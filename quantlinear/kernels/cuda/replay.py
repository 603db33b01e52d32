"""The short way for a call that has run before: the native extension keeps its plan and launches it."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Those with kept plans. backend.py adds to them.
devices: set[torch.device] = set()


def run(
    x: Tensor,
    operands: Sequence[Tensor | None],
    formats: Sequence[int],
    lora_scales: Sequence[float],
    activation: int,
) -> list[Tensor]:
    """What `linear_forward` returns, or nothing if the call must go the long way."""
    if torch.compiler.is_compiling() or not devices or x.device not in devices or type(x) is not Tensor:
        return []
    # Whatever records ops must see the registered one.
    if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return []
    return torch.ops.quantlinear_cuda.replay.default(x, operands, formats, lora_scales, activation)


def forget() -> None:
    if devices:
        devices.clear()
        torch.ops.quantlinear_cuda.forget()

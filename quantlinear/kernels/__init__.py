"""The back ends, and which one serves a device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quantlinear.kernels import cpu, gpu, reference
from quantlinear.kernels.cuda import replay
from quantlinear.kernels.fallback import FallbackWarning, warn_fallback
from quantlinear.kernels.interface import Activation, Backend, Projection
from quantlinear.weight import PackedWeight

__all__ = [
    "Activation",
    "Backend",
    "FallbackWarning",
    "Projection",
    "backend_for",
    "describe",
    "forced",
    "replay",
]

_forced: Backend | None = None


def backend_for(device: torch.device) -> Backend:
    """The back end for a call that the native CPU kernels have not taken."""
    if _forced is not None:
        return _forced
    if device.type == "cuda":
        return gpu.dispatcher(device)
    if device.type == "cpu" and cpu.missing_reason:
        warn_fallback(cpu.missing_reason)
    return reference


def describe(weight: PackedWeight, dtype: torch.dtype, rows: int = 1) -> str:
    """The name of the kernel that multiplies `rows` rows of this dtype by the weight."""
    if dtype == torch.float64:
        return reference.describe(weight, dtype, rows)
    if _forced is None and weight.device.type == "cpu" and not cpu.missing_reason:
        return cpu.describe(weight, dtype, rows)
    return backend_for(weight.device).describe(weight, dtype, rows)


@contextmanager
def forced(backend: Backend) -> Iterator[None]:
    """Make `backend_for` answer with one back end, in every thread."""
    global _forced
    previous, _forced = _forced, backend
    replay.forget()
    try:
        yield
    finally:
        _forced = previous
        replay.forget()

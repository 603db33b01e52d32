"""Sends each call on a GPU to the best back end that has matched the reference on that device."""

import threading
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import cast

import torch
from torch import Tensor

from quantlinear.kernels import dense, reference
from quantlinear.kernels.call import Call, Gpu, gpu_of
from quantlinear.kernels.choice import BACKENDS, Choice, choose
from quantlinear.kernels.fallback import warn_fallback
from quantlinear.kernels.interface import Activation, Backend, Projection
from quantlinear.kernels.verify import BOUNDS, measure_error
from quantlinear.weight import PackedWeight

# Every new number of rows is a new call, so the memory of them is bounded. Verdicts are kept for good.
_REMEMBERED_CALLS = 4096
# A check allocates inputs and results of its own, so a larger call is checked on this many rows.
_CHECKED_ROWS = 1031


class Dispatcher:
    """The `Backend` of one device. A call that it has seen before costs one dictionary look-up."""

    def __init__(self, device: torch.device, gpu: Gpu) -> None:
        self.device, self.gpu = device, gpu
        self._resolved: dict[tuple[Call, bool], Backend] = {}
        self._verdicts: dict[tuple[Choice, Call], bool] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()  # the dense route's check comes back here to dequantize

    def forward(self, x: Tensor, projections: Sequence[Projection], activation: Activation) -> list[Tensor]:
        return self._backend(Call.forward(x, projections, activation)).forward(x, projections, activation)

    def backward(self, grads: Sequence[Tensor], weights: Sequence[PackedWeight]) -> Tensor:
        return self._backend(Call.backward(grads, weights)).backward(grads, weights)

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        return self._backend(Call.dequantize(weight, dtype)).dequantize(weight, dtype)

    def describe(self, weight: PackedWeight, dtype: torch.dtype, rows: int) -> str:
        return self._backend(Call.plain(weight.format, dtype, max(rows, 1))).describe(weight, dtype, rows)

    def load(self, name: str) -> Backend:
        """One of `choice.BACKENDS`, unchecked."""
        module = import_module(BACKENDS[name].module)
        return dense.Dense(self.dequantize) if module is dense else cast(Backend, module)

    def _backend(self, call: Call) -> Backend:
        key = call, dense.sums_in_fp32(call.dtype)
        return self._resolved.get(key) or self._resolve(key)

    def _resolve(self, key: tuple[Call, bool]) -> Backend:
        call = key[0]
        backend: Backend = reference
        settled = True
        with self._lock:
            for choice in choose(self.gpu, *key):
                verdict = self._verdict(choice, call)
                settled &= verdict is not None
                if verdict:
                    # A back end may offer a faster entrance for calls that have passed their check.
                    backend = self.load(choice.backend)
                    backend = getattr(backend, "checked", backend)
                    break
            if len(self._resolved) >= _REMEMBERED_CALLS:
                self._resolved.clear()
            if settled:
                self._resolved[key] = backend
        return backend

    def _verdict(self, choice: Choice, call: Call) -> bool | None:
        """Whether the choice matches the reference, or None while that cannot be found out."""
        subject = choice, call._replace(rows=0)
        if subject not in self._verdicts:
            if is_capturing(self.device):
                warn_fallback(
                    "A CUDA graph is capturing a quantlinear kernel that has not been checked on this GPU, "
                    "so the graph gets a slower one. Run the same call once before capturing it."
                )
                return None
            smaller = call._replace(rows=min(call.rows, _CHECKED_ROWS))
            same_kernel = BACKENDS[choice.backend].variant(self.gpu, smaller) == choice.variant
            failure = self._failure(choice.backend, smaller if same_kernel else call)
            if failure and choice.backend not in self._warned:
                # The warning comes first: where it is an error, the next call must raise it again.
                warn_fallback(failure)
                self._warned.add(choice.backend)
            self._verdicts[subject] = not failure
        return self._verdicts[subject]

    def _failure(self, name: str, call: Call) -> str | None:
        try:
            error = measure_error(self.load(name), call, self.device)
        except torch.OutOfMemoryError:
            raise  # no fault of the kernel
        except Exception as exception:
            cause, cure = f"failed ({summarize(exception)})", BACKENDS[name].cure
        else:
            if error <= BOUNDS[call.dtype]:
                return None
            cause = f"is off by {error:.1e} where {BOUNDS[call.dtype]:.0e} is allowed"
            cure = "Please report this with the output of `quantlinear check`."
        return (
            f"quantlinear's {name} back end {cause} on {self.device}, in the {call}. "
            f"A slower back end runs wherever it fails. {cure}"
        )


@cache
def dispatcher(device: torch.device) -> Dispatcher:
    return Dispatcher(device, gpu_of(device))


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def summarize(exception: BaseException) -> str:
    """The root cause on one line: compilers wrap theirs in pages of source."""
    while exception.__cause__ is not None:
        exception = exception.__cause__
    return f"{type(exception).__name__}: {' '.join(str(exception).split())[:400]}"

"""The CUDA kernels as a `Backend`: this module itself, or a `Cuda` with a configuration of its own."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor

from quantlinear.kernels import cpu
from quantlinear.kernels.call import Call, Gpu, gpu_of
from quantlinear.kernels.cuda import compiler, plan, replay, variants
from quantlinear.kernels.dense import Dense
from quantlinear.kernels.interface import Activation, Projection
from quantlinear.weight import PackedWeight

_native = torch.ops.quantlinear_cuda


class Runtime:
    """Loads kernels onto devices, each once. The tests replace its driver and compiler with an emulator."""

    driver = "libcuda.so.1"

    def __init__(self) -> None:
        self._loaded: dict[tuple[variants.Kernel, torch.device], int] = {}
        self._lock = threading.Lock()

    def gpu(self, device: torch.device) -> Gpu:
        return gpu_of(device)

    def binary(self, kernel: variants.Kernel, device: torch.device) -> compiler.Binary:
        return compiler.binary(kernel, self.gpu(device).capability)

    def load(self, kernel: variants.Kernel, device: torch.device) -> int:
        if (kernel, device) not in self._loaded:
            if cpu.missing_reason:
                raise RuntimeError("quantlinear's native extension, which launches the kernels, is missing")
            with self._lock:
                if (kernel, device) not in self._loaded:
                    symbol, image = self.binary(kernel, device)
                    data = torch.frombuffer(bytearray(image), dtype=torch.uint8)
                    index = -1 if device.index is None else device.index
                    self._loaded[kernel, device] = _native.load(self.driver, index, data, symbol)
        return self._loaded[kernel, device]


class Cuda:
    """With `config`, every forward call runs in it. With `keeps_plans`, `replay` can repeat the calls."""

    def __init__(
        self,
        config: plan.Config | None = None,
        *,
        keeps_plans: bool = False,
        runtime: Runtime = Runtime(),  # noqa: B008
    ) -> None:
        self.config, self.keeps_plans, self.runtime = config, keeps_plans, runtime

    def forward(self, x: Tensor, projections: Sequence[Projection], activation: Activation) -> list[Tensor]:
        results: list[Tensor] = []
        remaining = iter(projections)
        for call in plan.parts(Call.forward(x, projections, activation)):
            part = list(islice(remaining, len(call.formats)))
            operands = [tensor for p in part for tensor in (*p.weight.operands, p.bias, p.lora_a, p.lora_b)]
            codes, scales = [format.code for format in call.formats], [p.lora_scale for p in part]
            numbers, keep = self._plan(call, x.device), self.keeps_plans and len(part) == len(projections)
            with _typed_errors(x.device):
                results += _native.forward(x, operands, codes, scales, activation, numbers, keep)
            if keep:
                replay.devices.add(x.device)
        return results

    def backward(self, grads: Sequence[Tensor], weights: Sequence[PackedWeight]) -> Tensor:
        return Dense(self.dequantize).backward(grads, weights)

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        variant = variants.dequantize(dtype, weight.format.bits, weight.table is not None)
        kernel = self.runtime.load(variant, weight.device)
        with _typed_errors(weight.device):
            return _native.dequantize(weight.operands, weight.format.code, dtype, kernel)

    def describe(self, weight: PackedWeight, dtype: torch.dtype, rows: int) -> str:
        call = Call.plain(weight.format, dtype, rows)
        return f"cuda {plan.launches(self.runtime.gpu(weight.device), call, self.config)[0].variant}"

    def _plan(self, call: Call, device: torch.device) -> list[int]:
        """The plan as `read_plan` in csrc/cuda/binding.cpp takes it. Loads the kernels that it needs."""
        load, steps = self.runtime.load, plan.launches(self.runtime.gpu(device), call, self.config)
        prepares = any(step.pregathers for step in steps) or any(extras.rank for extras in call.extras)
        numbers = [
            load(variants.prepare(call.dtype), device) if prepares else -1,
            load(variants.finish(call.dtype), device) if any(step.finishes for step in steps) else -1,
            int(self.config is not None and self.config.overlaps),
        ]
        for step in steps:
            numbers += load(step.variant.kernel, device), *map(int, step[1:])
        return numbers


@contextmanager
def _typed_errors(device: torch.device) -> Iterator[None]:
    """Torch's stable interface drops the cause of a failed allocation: a full device, or an earlier fault."""
    try:
        yield
    except RuntimeError as error:
        failed = re.search(r"could not allocate (\d+) bytes", str(error))
        if failed:
            # Asked again, torch raises the cause itself. If this fits, the call's other tensors had the room.
            torch.empty(int(failed[1]), dtype=torch.uint8, device=device)
        if failed or "out of memory" in str(error):  # the driver's own words
            raise torch.OutOfMemoryError(f"CUDA out of memory in quantlinear: {error}") from None
        raise


_default = Cuda()
forward, backward, dequantize, describe = (
    _default.forward,
    _default.backward,
    _default.dequantize,
    _default.describe,
)

# What the dispatcher uses for calls that have passed their first-use check.
checked = Cuda(keeps_plans=True)

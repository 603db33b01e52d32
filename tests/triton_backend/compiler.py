"""Compiles the launches of a call for a GPU that is not there, with the specialisations of a real launch."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from quantlinear.kernels.call import Gpu
from quantlinear.kernels.interface import Projection
from quantlinear.kernels.triton import backend
from quantlinear.weight import PackedWeight
from tests.triton_backend.interpreter import standing_in


class Target(NamedTuple):
    gpu: Gpu
    triton: GPUTarget
    shared_bytes: int  # the most that one block may have

    # Triton's driver interface, as far as compiling needs it. Kernels are cached by device.
    def get_current_device(self):
        return self.triton.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.triton


TARGETS = {
    "sm_80": Target(Gpu("cuda", 80, 108), GPUTarget("cuda", 80, 32), 99 << 10),  # sm_86 and sm_89's limit
    "sm_90": Target(Gpu("cuda", 90, 132), GPUTarget("cuda", 90, 32), 227 << 10),
    "sm_120": Target(Gpu("cuda", 120, 170), GPUTarget("cuda", 120, 32), 99 << 10),
    "gfx942": Target(Gpu("hip", 94, 304), GPUTarget("hip", "gfx942", 64), 64 << 10),
}


@contextmanager
def compiling(target):
    """Launches compile, run nothing, and leave their kernels in the list that this gives."""
    kernels, run = [], JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        kernels.append(run(kernel, *args, warmup=True, **options))

    with (
        standing_in(target.gpu),
        mock.patch.object(triton.runtime.driver, "_active", target),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels


def kernels_of(call, target):
    """The tensors are never touched, so real sizes cost nothing."""

    def empty(dtype, *shape):
        return None if dtype is None else torch.empty(shape, dtype=dtype)

    weights = [
        PackedWeight(f, **{name: empty(dtype, *shape) for name, (shape, dtype) in f.tensor_specs().items()})
        for f in call.formats
    ]
    inputs = call.formats[0].in_features
    with compiling(target) as kernels:
        if call.operation == "dequantize":
            backend.dequantize(weights[0], call.dtype)
        elif call.operation == "backward":
            backend.backward([empty(call.dtype, call.rows, f.out_features) for f in call.formats], weights)
        else:
            projections = []
            for weight, (bias, lora_a, lora_b, rank) in zip(weights, call.extras, strict=True):
                outputs = weight.format.out_features
                dense = empty(bias, outputs), empty(lora_a, rank, inputs), empty(lora_b, outputs, rank)
                projections.append(Projection(weight, *dense))
            backend.forward(empty(call.dtype, call.rows, inputs), projections, call.activation)
    return kernels


def stack_bytes(kernel):
    """An NVIDIA kernel's stack frame, which is where spilled registers go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])

"""Most tests here run twice: on the emulator, and on a GPU if there is one."""

from typing import NamedTuple

import pytest
import torch

from quantlinear import ops
from quantlinear.kernels import Activation
from quantlinear.kernels.call import Call, Gpu, gpu_of
from quantlinear.kernels.cuda import backend, plan
from tests.cuda import emulator, tools


class Target(NamedTuple):
    device: torch.device
    gpu: Gpu
    runtime: backend.Runtime

    def backend(self, config=None, keeps_plans=False):
        return backend.Cuda(config, keeps_plans=keeps_plans, runtime=self.runtime)

    def move(self, projection):
        return projection._make(part.to(self.device) if hasattr(part, "to") else part for part in projection)

    def run(self, x, projections, activation=Activation.NONE, config=None):
        """The real op, on this target's kernels and no others."""
        if config is not None and self.device.type == "cuda":
            try:
                plan.launches(self.gpu, Call.forward(x, projections, activation), config)
            except ValueError as error:
                pytest.skip(str(error))  # a GPU with less shared memory
        with ops.use_backend(self.backend(config)):
            results = ops.fused_linear(x.to(self.device), [*map(self.move, projections)], activation)
        return [y.cpu() for y in results]


@pytest.fixture
def emulated():
    return Target(torch.device("cpu"), emulator.H100, emulator.runtime(emulator.H100))


@pytest.fixture
def gpu():
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an NVIDIA GPU of sm_80 or later")
    tools.native()
    device = torch.device("cuda", torch.cuda.current_device())
    return Target(device, gpu_of(device), backend.checked.runtime)


@pytest.fixture(params=["emulated", "gpu"] if torch.cuda.is_available() else ["emulated"])
def target(request):
    return request.getfixturevalue(request.param)

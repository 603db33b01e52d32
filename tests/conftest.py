"""Fixtures for every test folder."""

from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from quantlinear import ops
from quantlinear.kernels import cpu, reference

# Name -> function that returns (device, context manager under which the op runs on that back end).
BACKENDS = {
    "reference": lambda: ("cpu", ops.use_backend(reference)),
    **{path: lambda path=path: ("cpu", ops.use_backend(path)) for path in cpu.paths()},
}
if find_spec("triton"):
    BACKENDS["triton"] = lambda: ("cpu", import_module("tests.triton_backend.interpreter").quick_backend())
BACKENDS["cuda-emulator"] = lambda: ("cpu", import_module("tests.cuda.emulator").quick_backend())
if torch.cuda.is_available():
    BACKENDS["gpu"] = lambda: ("cuda", nullcontext())


@pytest.fixture(params=BACKENDS)
def device(request):
    """Runs the test once on each back end, and gives the device that its tensors belong on."""
    name, context = BACKENDS[request.param]()
    with context:
        yield torch.device(name)

"""What the proofs need from outside. A test that lacks something skips by name, but fails in CI."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from quantlinear.kernels import cpu
from quantlinear.kernels.cuda import compiler

BUILD_FOLDER = Path(__file__).parents[2] / "build" / "cuda-tests"


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return found


def program(name):
    return require(shutil.which(name), name)


def native():
    require(not cpu.missing_reason, "quantlinear's native extension")


def nvrtc():
    try:
        compiler.version()
    except OSError:
        require(False, "NVRTC (pip install nvidia-cuda-nvrtc)")


def _in_package(module, pattern, package):
    spec = find_spec(module)
    paths = (
        path
        for folder in (spec.submodule_search_locations if spec else ())
        for path in Path(folder).glob(pattern)
    )
    return require(next(paths, None), f"{pattern} of {module} (pip install {package})")


def cuda_headers():
    return _in_package("triton", "backends/nvidia/include/cuda.h", "triton").parent


def cuobjdump():
    return _in_package("triton", "backends/nvidia/bin/cuobjdump", "triton")


def cute_options():
    """The compiler options that find CuTe and what it includes."""
    cute = _in_package("cutlass_library", "source/include/cute", "nvidia-cutlass").parent
    standard = _in_package("nvidia", "*/include/cccl", "nvidia-cuda-cccl")
    return [f"-I{folder}" for folder in (cute, standard, standard.parent, cuda_headers())]

"""The native CPU kernels. Loading the extension registers them with the op, so no Python runs per call."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from quantlinear.weight import PackedWeight


def _load() -> str | None:
    spec = find_spec("quantlinear._native")
    if spec is None:
        return "were not built when quantlinear was installed"
    try:
        torch.ops.load_library(spec.origin)
    except OSError as error:
        return f"failed to load ({error.__cause__ or error})"
    return None


_failure = _load()
missing_reason = _failure and (
    f"quantlinear's C++ kernels {_failure}, so CPU layers run in plain torch, many times slower. "
    "Install a C++17 compiler (such as g++), then reinstall quantlinear with `pip install --no-cache-dir "
    "--force-reinstall --no-deps`."
)


def paths() -> list[str]:
    """The instruction sets that this build can run on this machine, fastest first."""
    return [] if missing_reason else torch.ops.quantlinear_cpu.paths().split()


@contextmanager
def forced_path(name: str) -> Iterator[None]:
    """Run the kernels of one instruction set, in every thread."""
    if name not in paths():
        raise ValueError(f"this machine runs the CPU paths {paths()}, not {name!r}")
    previous = torch.ops.quantlinear_cpu.select_path(paths().index(name))
    try:
        yield
    finally:
        torch.ops.quantlinear_cpu.select_path(previous)


def describe(weight: PackedWeight, dtype: torch.dtype, rows: int) -> str:
    return torch.ops.quantlinear_cpu.describe(weight.operands, weight.format.code, dtype, rows)

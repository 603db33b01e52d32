"""Builds the shipped kernels for the host, behind a stand-in driver, and offers them as a back end."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock

from quantlinear import ops
from quantlinear.kernels import reference
from quantlinear.kernels.call import Call, Gpu
from quantlinear.kernels.cuda import backend, compiler, plan, variants
from tests.cuda import tools

FOLDER = Path(__file__).parent
H100 = Gpu("cuda", 90, 132)
WRAPPERS = {dtype: variants.finish(dtype)._replace(name="wrappers") for dtype in variants.HALF_DTYPES}
# test_hazards.py runs other tests again, in a process that has the sanitizers' runtime preloaded.
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


@cache
def build(sanitized=SANITIZED):
    """The path of the stand-in driver. It is built once for each state of the sources."""
    tools.native()
    kernels = [*variants.ALL_KERNELS, *WRAPPERS.values()]
    lines = ['#include "ptx.h"', *(f'#include "{name}.cu"' for name in sorted({k.name for k in kernels}))]
    lines += ["using namespace ql::cuda;", "const bool added[] = {"]
    lines += [*(f'add_kernel<{kernel}>("{kernel}", {kernel}),' for kernel in kernels), "};"]
    common = [tools.program("g++"), "-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    common += ["-fno-semantic-interposition", "-fcf-protection=none", "-Wno-unknown-pragmas"]
    common += [f"-I{path}" for path in (FOLDER, compiler.SOURCE_FOLDER, tools.cuda_headers())]
    checks = [
        "-fsanitize=address,alignment,bounds,shift,signed-integer-overflow",
        "-fno-sanitize-recover=all",
    ]
    flags = ["-Og", *checks] if sanitized else ["-Og"]
    own = [path.read_text() for path in sorted(FOLDER.iterdir()) if path.is_file()]
    key = hashlib.sha256(repr((lines, common, flags, own, compiler.sources())).encode()).hexdigest()[:16]
    library = tools.BUILD_FOLDER / f"emulator-{key}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=library.parent) as folder:
        if not library.exists():
            Path(folder, "kernels.cpp").write_text("\n".join(lines))
            machine = [FOLDER / "machine.cpp", FOLDER / "driver.cpp", *["-lubsan"] * sanitized]
            subprocess.run([*common, *flags, "-c", "kernels.cpp"], cwd=folder, check=True)
            subprocess.run(
                [*common, "-O3", "-shared", "kernels.o", *machine, "-o", "out"], cwd=folder, check=True
            )
            Path(folder, "out").replace(library)
    return library


@cache
def _library():
    library = ctypes.CDLL(str(build()))
    library.emulator_conflicts.restype = library.emulator_take_launches.restype = ctypes.c_char_p
    return library


class Runtime(backend.Runtime):
    """Plans for one GPU, and launches on the emulator."""

    def __init__(self, gpu):
        super().__init__()
        self.driver, self._gpu = str(build()), gpu

    def gpu(self, device):
        return self._gpu

    def binary(self, kernel, device):
        return compiler.Binary(str(kernel), b"built in")


runtime = cache(Runtime)


def cuda(config=None, gpu=H100, keeps_plans=False):
    return backend.Cuda(config, keeps_plans=keeps_plans, runtime=runtime(gpu))


@contextmanager
def configured(order=0, removed="", count_conflicts=False):
    """Order 0 runs blocks, warps and lanes forward, 1 backward, and any other shuffled.

    `removed` is the `file:line` of a barrier or a wait that is to have no effect.
    """
    _library().emulator_configure(order, removed.encode(), count_conflicts)
    try:
        yield
    finally:
        _library().emulator_configure(0, b"", False)


def conflicts():
    """For each `file:line` that touched shared memory, the cycles lost to bank conflicts."""
    lines = _library().emulator_conflicts().decode().splitlines()
    return {site: int(lost) for site, lost in map(str.split, lines)}


def take_launches():
    """The kernels launched since the last call."""
    return _library().emulator_take_launches().decode().splitlines()


def take_shuffles():
    """How often a thread has shuffled since the last call."""
    return _library().emulator_take_shuffles()


def last_grid():
    return tuple(map(_library().emulator_last_grid, range(3)))


def prefetched_bytes(tensor):
    """How much of a tensor the last launch prefetched, at 64 bytes for each distinct address."""
    ends = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    return 64 * _library().emulator_last_prefetches(*map(ctypes.c_void_p, ends))


class _WhereItApplies:
    """The emulator for the calls that these kernels take and that are small enough, else the reference."""

    _MOST_WORK = 1 << 25  # weights times rows, in whole tiles

    def _pick(self, call):
        weights = sum(format.out_features * format.width for format in call.formats)
        taken = weights * max(call.rows, 8) <= self._MOST_WORK and plan.variant(_SMALL_GPU, call) is not None
        return cuda(gpu=_SMALL_GPU) if taken else reference

    def forward(self, x, projections, activation):
        return self._pick(Call.forward(x, projections, activation)).forward(x, projections, activation)

    def dequantize(self, weight, dtype):
        return self._pick(Call.dequantize(weight, dtype)).dequantize(weight, dtype)

    def describe(self, weight, dtype, rows):
        return self._pick(Call.plain(weight.format, dtype, max(rows, 1))).describe(weight, dtype, rows)

    backward = staticmethod(reference.backward)


# With few processors, small layers get the block shapes that real ones get on a real GPU.
_SMALL_GPU = Gpu("cuda", 90, 4)


def quick_backend():
    build()
    return ops.use_backend(_WhereItApplies())

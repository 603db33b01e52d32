"""The op's tests again, on a build with AddressSanitizer and UBSan. Without AVX-512, SIMDe emulates it."""

import os
import subprocess
import sys
from pathlib import Path

from torch.utils import cpp_extension

from quantlinear.kernels import cpu
from tests.native.toolchain import COMPILER, CSRC, ROOT, require

EMULATED = Path(__file__).parent / "emulated"
FLAGS = (
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-w",
    "-Wno-psabi",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
)
TESTS = (
    "tests/test_op.py",
    "tests/test_op_errors.py",
    "tests/native/test_kernels.py",
    "tests/layer/test_inputs.py",
    "tests/layer/test_values.py",
)

# The package finds its extension by name, so a module of that name can point it to another build.
RUN_ON_LIBRARY = """
import importlib.machinery, sys, types, pytest
spec = importlib.machinery.ModuleSpec("quantlinear._native", None, origin=sys.argv[1])
sys.modules[spec.name] = types.SimpleNamespace(__spec__=spec)
sys.exit(pytest.main(sys.argv[2:]))
"""


def runtime(name):
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def test_kernels_under_sanitizers(tmp_path):
    require(os.path.isabs(runtime("libasan.so")), "the compiler's AddressSanitizer runtime")
    sources = {source.name: (source,) for source in (CSRC / "cpu").glob("*.cpp")}
    paths = cpu.paths()
    if "avx2" in paths and "avx512" not in paths:
        probe = subprocess.run(
            [COMPILER, "-E", "-x", "c++", "-"], input=b"#include <simde/check.h>", capture_output=True
        )
        if require(probe.returncode == 0, "SIMDe (libsimde-dev)", skip=False):
            sources["avx512.cpp"] = (EMULATED / "avx512.cpp", f"-I{EMULATED}", "-mavx2", "-mfma", "-mf16c")
            sources["dispatch.cpp"] = (EMULATED / "dispatch.cpp",)
            paths = ["avx512", *paths]

    includes = [f"-I{folder}" for folder in (CSRC, *cpp_extension.include_paths())]
    objects = [tmp_path / f"{name}.o" for name in sources]
    for target, source in zip(objects, sources.values(), strict=True):
        plain = "-DQL_PLAIN", "-DTORCH_TARGET_VERSION=0x020B000000000000"
        subprocess.run([COMPILER, *FLAGS, *plain, *includes, "-c", *source, "-o", target], check=True)
    library = tmp_path / "sanitized.so"
    libraries = f"-L{cpp_extension.library_paths()[0]}", "-ltorch_cpu"
    subprocess.run([COMPILER, *FLAGS, "-shared", *objects, *libraries, "-o", library], check=True)

    environment = {
        **os.environ,
        # ASan can only intercept C++ exceptions if their runtime is loaded as early as it is.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTEST_ADDOPTS": "",
    }
    selection = f"({' or '.join(paths)}) and not billion"
    command = [
        sys.executable,
        "-c",
        RUN_ON_LIBRARY,
        library,
        "-vxs",
        "-p",
        "no:cacheprovider",
        "-k",
        selection,
        *TESTS,
    ]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]
    assert all(f"test_every_format[{path}-" in result.stdout for path in paths)

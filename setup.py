"""Builds the native extension. pyproject.toml holds the rest of the packaging."""

import os
import sys
from glob import glob

from setuptools import setup
from setuptools.command.build_py import build_py
from torch.utils.cpp_extension import BuildExtension, CppExtension

# One binary serves this torch and every later one.
OLDEST_TORCH = "0x020B000000000000"

native = CppExtension(
    "quantlinear._native",
    sorted(glob("csrc/cpu/*.cpp") + glob("csrc/cuda/*.cpp")),
    depends=[*glob("csrc/**/*.h", recursive=True), "csrc/cuda/arguments.cuh"],
    extra_compile_args={
        "cxx": [
            *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"),
            *("-Wno-psabi", "-Wno-maybe-uninitialized", f"-DTORCH_TARGET_VERSION={OLDEST_TORCH}"),
        ]
    },
    py_limited_api=True,
)
# The stable C interface lives in torch_cpu; nothing may bind to the other libraries' C++ symbols.
native.libraries = ["torch_cpu", "dl"]


class OptionalBuild(BuildExtension):
    """Without a working compiler the package still installs, and warns when it first runs on the CPU."""

    def run(self):
        try:
            super().run()
        except Exception as error:  # torch, ninja and setuptools each raise their own kinds
            if os.environ.get("QUANTLINEAR_REQUIRE_NATIVE"):
                raise
            print(f"warning: quantlinear's C++ kernels were not built: {error}", file=sys.stderr)
            self.extensions = []


class BuildWithCudaSources(build_py):
    """NVRTC compiles the CUDA kernels on the user's machine, so their sources ship in the wheel."""

    def run(self):
        super().run()
        target = os.path.join(self.build_lib, "quantlinear", "kernels", "cuda", "sources")
        self.mkpath(target)
        for source in glob("csrc/cuda/*.cu") + glob("csrc/cuda/*.cuh"):
            self.copy_file(source, target)


setup(
    ext_modules=[native],
    cmdclass={"build_ext": OptionalBuild, "build_py": BuildWithCudaSources},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

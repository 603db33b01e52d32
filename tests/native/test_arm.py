"""The portable kernels, built for aarch64 and run under QEMU."""

import itertools
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from quantlinear.weight import FLOAT_DTYPES
from tests.native.toolchain import CSRC, require
from tests.oracle import Recipe, assert_matches, random_input, random_weight

CROSS_COMPILER = "aarch64-linux-gnu-g++"


@pytest.mark.skipif(platform.machine() == "aarch64", reason="the other tests run it natively")
def test_portable_kernels_on_aarch64(tmp_path):
    require(
        shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64"), f"{CROSS_COMPILER} and qemu-aarch64"
    )
    program, source = tmp_path / "standalone", Path(__file__).with_name("standalone.cpp")
    subprocess.run(
        [CROSS_COMPILER, "-std=c++17", "-O2", "-static", f"-I{CSRC}", source, "-o", program], check=True
    )
    recipes = [
        *(Recipe(bits, 8 * 2 ** (bits % 5), "symmetric") for bits in (2, 3, 4, 8)),
        Recipe(4, 8, "nf4"),
    ]
    for recipe, dtype, rows in itertools.product(recipes, FLOAT_DTYPES, (1, 25)):
        weight, dense = random_weight(recipe, 259, 384)
        x = random_input(rows, 384, dtype=dtype)
        sizes = (
            recipe.bits,
            recipe.group_size,
            recipe.kind == "nf4",
            FLOAT_DTYPES.index(dtype),
            rows,
            384,
            259,
        )
        data = b"".join(
            tensor.view(torch.uint8).numpy().tobytes() for tensor in (x, *weight.tensors().values())
        )
        output = subprocess.check_output(
            ["qemu-aarch64", program, *(str(int(size)) for size in sizes)], input=data
        )
        assert_matches(torch.frombuffer(bytearray(output), dtype=dtype).view(rows, 259), x.double() @ dense.T)

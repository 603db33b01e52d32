"""What NVRTC makes of every kernel, for every architecture."""

from itertools import takewhile

import pytest
import torch

from quantlinear.kernels.cuda import compiler, variants
from tests.cuda import sass, tools

EVERY_GPU = pytest.mark.parametrize("capability", sass.CAPABILITIES)
# Instructions for a 16x16 tile of weights, with up to 8 rows of x: copies, barrier and loop included.
BUDGETS = {4: 15, 2: 12}


@pytest.fixture(autouse=True)
def cached_nvrtc(monkeypatch):
    tools.nvrtc()
    monkeypatch.setenv("QUANTLINEAR_CACHE", str(tools.BUILD_FOLDER))


@EVERY_GPU
@pytest.mark.parametrize("kernel", variants.ALL_KERNELS, ids=str)
def test_compiles_without_spills(kernel, capability):
    used = sass.resources(compiler.binary(kernel, capability))
    assert used["STACK"] == used["LOCAL"] == 0
    # The plans leave room for none but the KiB that the system reserves, which sm_90 and later count here.
    assert used["SHARED"] <= (1024 if capability >= 90 else 0)


@EVERY_GPU
@pytest.mark.parametrize("bits", BUDGETS)
@pytest.mark.parametrize("dtype", variants.HALF_DTYPES, ids=str)
def test_the_decode_loop_keeps_to_its_budget(dtype, bits, capability):
    variant = variants.Matmul(dtype, bits, False, "raw", 128, 1)
    loop = sass.steady_loop(compiler.binary(variant.kernel, capability))
    tiles = 2 * variant.slice // 16
    # One trip is one whole stage: no inner loop hides work from the count.
    assert sass.count(loop, "HMMA") == tiles + tiles // 2
    assert sass.count(loop, "LDGSTS") == 4 + 2 * variant.slice // 64
    assert sass.count(loop, "LDG") == sass.count(loop, "LD") == 0
    assert len(loop) <= BUDGETS[bits] * tiles


@pytest.mark.parametrize(("capability", "expected"), [(89, False), (90, True)])
def test_dependent_launch_is_compiled_where_it_exists(capability, expected):
    for kernel in (
        variants.ALL_MATMULS[0].kernel,
        variants.prepare(torch.float16),
        variants.finish(torch.float16),
    ):
        code = sass.instructions(compiler.binary(kernel, capability)).values()
        assert bool(sass.count(code, "ACQBULK") and sass.count(code, "PREEXIT")) == expected


@pytest.mark.parametrize("capability", [90, 120])
def test_nothing_touches_global_memory_before_the_wait_for_the_previous_kernel(capability):
    """The assembler may move a load across that wait if it takes the memory to be constant."""
    for kernel in variants.ALL_KERNELS:
        if kernel.name != "dequantize":
            code = list(sass.instructions(compiler.binary(kernel, capability)).values())
            before = list(takewhile(lambda text: "ACQBULK" not in text, code))
            assert not sass.count(before, "(LDG|LDGSTS|LD|STG|ST)"), kernel
            assert not any(".CONSTANT" in text for text in code), kernel


def test_only_one_file_holds_assembly():
    assert [name for name, text in compiler.sources().items() if "asm" in text] == ["ptx.cuh"]

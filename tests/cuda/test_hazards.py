"""Memory errors, missing synchronisation and bank conflicts, on the emulator."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quantlinear.kernels.cuda import compiler, variants
from quantlinear.kernels.cuda.plan import Config
from tests.cuda import emulator, tools
from tests.cuda.cases import case, check
from tests.oracle import Recipe, assert_matches, random_input, random_weight

SYNCHRONISATIONS = [
    f"{name}:{number}"
    for name, text in compiler.sources().items()
    for number, line in enumerate(text.splitlines(), 1)
    if re.search(r"__syncthreads\(\);|wait_copies<\w+>\(\);", line)
]


def exercise(target):
    """Passes every barrier and wait, over several epochs and several turns of the ring."""
    layer = case(Recipe(4, 32, act_order=True), 64, 4096, rank=2)
    for gathers in (False, True):
        check(
            target, random_input(4, 4096, dtype=torch.float16), [layer], config=Config(2, 2, 2, 3, 1, gathers)
        )
    weight, dense = random_weight(Recipe(4, 32, act_order=True), 2, 4096)
    assert_matches(target.backend().dequantize(weight, torch.float32), dense)


@pytest.mark.parametrize("order", range(3))
def test_the_exercise_passes_with_nothing_removed(emulated, order):
    assert len(SYNCHRONISATIONS) >= 6
    with emulator.configured(order):
        exercise(emulated)


@pytest.mark.parametrize("site", SYNCHRONISATIONS)
def test_removing_a_barrier_or_a_wait_is_noticed(emulated, site):
    with pytest.raises((AssertionError, RuntimeError)):
        for order in range(2):
            with emulator.configured(order, removed=site):
                exercise(emulated)


@pytest.mark.parametrize("rows", [1, 5, 8, 16])
@pytest.mark.parametrize("recipe", [Recipe(4, 128), Recipe(2, 128), Recipe(4, 64, "nf4")], ids=str)
@pytest.mark.parametrize("dtype", variants.HALF_DTYPES, ids=str)
def test_decoding_has_no_bank_conflicts(emulated, dtype, recipe, rows):
    with emulator.configured(count_conflicts=True):
        config = Config(-(-rows // 8), 1, 8, 3)
        check(emulated, random_input(rows, 4096, dtype=dtype), [case(recipe, 32, 4096)], config=config)
        lost = emulator.conflicts()
    assert len(lost) >= 7 and not any(lost.values()), lost


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_dequantizing_in_order_has_no_bank_conflicts(emulated, dtype):
    weight, _ = random_weight(Recipe(4, 32), 1, 4096)
    with emulator.configured(count_conflicts=True):
        emulated.backend().dequantize(weight, dtype)
        lost = emulator.conflicts()
    assert len(lost) == 2 and not any(lost.values()), lost


def test_the_counter_sees_the_conflicts_of_a_random_scatter(emulated):
    weight, _ = random_weight(Recipe(4, 32, act_order=True), 1, 4096)
    with emulator.configured(count_conflicts=True):
        emulated.backend().dequantize(weight, torch.float32)
        assert sum(emulator.conflicts().values()) > 4096 // 32


def test_the_kernels_are_clean_under_the_sanitizers():
    """AddressSanitizer must come first in a process, and then also guards the ends of torch's tensors."""
    emulator.build(sanitized=True)
    gxx = tools.program("g++")
    names = "libasan.so", "libstdc++.so"
    preload = [
        subprocess.check_output([gxx, f"-print-file-name={name}"], text=True).strip() for name in names
    ]
    tools.require(all(map(os.path.isabs, preload)), "g++'s AddressSanitizer runtime")
    options = "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0:malloc_context_size=0"
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": options,
        "CUDA_VISIBLE_DEVICES": "",
    }
    tests = Path(__file__).with_name("test_kernels.py")
    command = [sys.executable, "-m", "pytest", "-xqs", "-p", "no:cacheprovider", tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tests.parents[2])
    assert result.returncode == 0 and "skipped" not in result.stdout, (
        result.stdout[-3000:] + result.stderr[:5000]
    )

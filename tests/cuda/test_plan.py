"""The choice of launches, for real layers and GPUs. Nothing runs."""

import pytest
import torch

from quantlinear import QuantConfig
from quantlinear.kernels import Activation, choice
from quantlinear.kernels.call import Call, Extras, Gpu
from quantlinear.kernels.cuda import plan, variants
from tests.cuda.emulator import H100
from tests.cuda.test_kernels import MATMUL_RECIPES
from tests.oracle import random_weight

# KiB of shared memory for a block, from the CUDA C++ Programming Guide's table of compute capabilities.
LIMITS = {
    Gpu("cuda", 80, 108): 163,
    Gpu("cuda", 89, 128): 99,
    H100: 227,
    Gpu("cuda", 100, 148): 227,
    Gpu("cuda", 120, 170): 99,
}
# Inputs, outputs and activation of Llama-8B's four calls.
LLAMA = (
    (4096, (4096, 1024, 1024), Activation.NONE),
    (4096, (4096,), Activation.NONE),
    (4096, (14336, 14336), Activation.SILU),
    (14336, (4096,), Activation.NONE),
)


def forward(formats, rows, activation=Activation.NONE):
    return Call("forward", tuple(formats), torch.float16, rows, (Extras(),) * len(formats), activation)


@pytest.mark.parametrize("gpu", LIMITS, ids=lambda gpu: f"sm_{gpu.capability}")
def test_every_format_has_a_plan_within_shared_memory(gpu):
    assert plan.shared_limit(gpu) == LIMITS[gpu] << 10
    for recipe in MATMUL_RECIPES:
        format = random_weight(recipe, 32, 8192)[0].format
        for rows in (1, 8, 16, 32, 128):
            (step,) = plan.launches(gpu, forward([format] * 2, rows, Activation.SILU))
            assert step.shared_bytes <= LIMITS[gpu] << 10 and step.variant in variants.ALL_MATMULS


@pytest.mark.parametrize(
    "config", [QuantConfig(4, 128), QuantConfig(2, 128), QuantConfig(4, 64, "nf4")], ids=str
)
@pytest.mark.parametrize(("inputs", "outputs", "activation"), LLAMA)
def test_decoding_on_an_h100_is_one_launch_with_weights_deep_in_flight(config, inputs, outputs, activation):
    (step,) = plan.launches(H100, forward([config.weight_format(inputs, n) for n in outputs], 1, activation))
    assert not step.finishes and not step.pregathers
    blocks = sum(outputs) / (32 * step.row_warps)
    resident = min(blocks / H100.processors, (228 << 10) // step.shared_bytes)
    stage_bytes = step.row_warps * step.k_warps * 32 * step.variant.slice * config.bits // 8
    assert blocks >= 0.9 * H100.processors
    assert resident * min(step.stages - 1, step.split_stages) * stage_bytes >= 30 << 10


def test_a_model_compiles_a_handful_of_kernels():
    calls = (
        forward([QuantConfig().weight_format(k, n) for n in ns], rows, a)
        for k, ns, a in LLAMA
        for rows in range(1, 129, 7)
    )
    assert len({step.variant for call in calls for step in plan.launches(H100, call)}) == 4


@pytest.mark.parametrize(
    ("gpu", "config", "dtype", "rows", "place"),
    [
        (H100, QuantConfig(4), torch.float16, 128, 0),
        (H100, QuantConfig(2, 8), torch.bfloat16, 1, 0),
        (H100, QuantConfig(4), torch.float16, 129, 2),
        (H100, QuantConfig(4), torch.float16, plan.MOST_ROWS + 1, None),
        (H100, QuantConfig(4), torch.float32, 1, None),
        (H100, QuantConfig(3), torch.float16, 1, None),
        (Gpu("cuda", 75, 40), QuantConfig(4), torch.float16, 1, None),
        (Gpu("hip", 94, 304), QuantConfig(4), torch.float16, 1, None),
    ],
)
def test_the_place_among_the_back_ends(gpu, config, dtype, rows, place):
    names = [
        option.backend
        for option in choice.choose(gpu, Call.plain(config.weight_format(512, 512), dtype, rows))
    ]
    assert (names.index("cuda") if "cuda" in names else None) == place


def test_dependent_launch_is_never_chosen():
    assert not any(
        c.overlaps for c in plan.configurations(H100, forward([QuantConfig().weight_format(512, 512)], 1))
    )


@pytest.mark.parametrize(
    "config",
    [
        plan.Config(3, 1, 8, 4),
        plan.Config(1, 3, 2, 4),
        plan.Config(8, 4, 4, 3),
        plan.Config(1, 1, 8, 2),
        plan.Config(1, 1, 8, 4, 0),
        plan.Config(8, 1, 8, 4),
    ],
)
def test_a_configuration_that_cannot_run_is_refused(config):
    with pytest.raises(ValueError, match="cannot run the forward of 4096x64"):
        plan.launches(H100, forward([QuantConfig().weight_format(4096, 64)], 64), config)

"""The shipped kernels through the real op and launcher. test_hazards.py runs this file again, sanitized."""

import random

import pytest
import torch

from quantlinear import ops
from quantlinear.kernels import Activation, Projection
from quantlinear.kernels.call import Call
from quantlinear.kernels.cuda import plan, variants
from quantlinear.kernels.cuda.plan import Config
from tests.cuda import emulator
from tests.cuda.cases import case, check
from tests.oracle import DTYPES, RECIPES, Recipe, assert_matches, random_input, random_weight

HALVES = pytest.mark.parametrize("dtype", variants.HALF_DTYPES, ids=str)
MATMUL_RECIPES = (
    *(recipe for recipe in RECIPES if recipe.bits in (2, 4)),
    Recipe(2, 64, "offset", act_order=True),
    Recipe(2, 256, "coded", scale_dtype=torch.bfloat16),
    Recipe(2, 192),
    Recipe(2, -1),
    Recipe(4, 128, "fp4"),
    Recipe(4, 32, "nf4", act_order=True, scale_dtype=torch.float32),
)


@pytest.mark.parametrize("variant", variants.ALL_MATMULS, ids=lambda variant: str(variant.kernel))
def test_every_variant_is_exact_in_every_order(emulated, variant):
    """Small integers and scales that are powers of two make every sum exact, so any fault shows."""
    group_size = {"scaled": 8, "centered": 320, "raw": variant.fold}[variant.operand]
    recipe = Recipe(variant.bits, group_size, "fp4" if variant.table else "zero_point")
    weight, _ = random_weight(recipe, 40, 2624)
    scales = 2.0 ** (random_input(*weight.scales.shape).sign() - 5) * (3 if variant.table else 1)
    weight = weight._replace(scales=scales.half().view(torch.int16))
    x = random_input(8 * variant.tiles - 1, 2624).round().to(variant.dtype)
    expected = (x.double() @ weight.dequantize().bfloat16().double().T).to(variant.dtype)
    for order in range(3):
        config = Config(
            variant.tiles, 1 + order % 2, 2 - variant.tiles // 8, 3 + order % 2, splits=1 + order // 2
        )
        emulator.take_launches()
        with emulator.configured(order):
            (y,) = emulated.run(x, [Projection(weight)], config=config)
        assert emulator.take_launches()[0] == str(variant.kernel)
        assert torch.equal(y, expected)


@HALVES
@pytest.mark.parametrize("recipe", MATMUL_RECIPES, ids=str)
def test_every_format(target, recipe, dtype):
    for rows, outputs, inputs in ((1, 288, 576), (13, 100, 1000), (40, 33, 100)):
        layer = case(recipe, outputs, inputs, bias=dtype, scale_spread=100.0)
        check(target, random_input(rows, inputs, dtype=dtype), [layer])


@pytest.mark.parametrize("rows", [1, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129])
@pytest.mark.parametrize("recipe", [Recipe(4, 128), Recipe(2, 32, act_order=True)], ids=str)
def test_both_sides_of_every_threshold(target, recipe, rows):
    x = random_input(rows, 384, dtype=torch.float16)
    x[:, ::97] *= 300
    check(target, x, [case(recipe, 68, 384, rank=5)])


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (1, 7392), (32, 10944), (100, 100), (257, 36)])
@pytest.mark.parametrize("recipe", [Recipe(4, 128), Recipe(2, 128), Recipe(4, -1, "nf4")], ids=str)
def test_ragged_shapes(target, recipe, outputs, inputs):
    check(target, random_input(3, inputs, dtype=torch.bfloat16), [case(recipe, outputs, inputs)])


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_in_random_configurations(target, seed):
    rng = random.Random(seed)
    dtype, inputs = rng.choice(variants.HALF_DTYPES), rng.choice([72, 250, 1024, 1544, 2304])
    x = random_input(rng.choice([1, 2, 3, 7, 8, 11, 16, 20, 35, 70]), inputs, dtype=dtype)
    activation = rng.choice([Activation.NONE, Activation.NONE, *Activation])
    recipe, outputs, cases = rng.choice(MATMUL_RECIPES), 0, []
    for index in range(2 if activation else rng.choice([1, 1, 3])):
        outputs = outputs if activation and outputs else rng.choice([32, 45, 96, 130])
        extras = {
            "bias": rng.choice([None, *DTYPES]),
            "rank": rng.choice([0, 0, 1, 19]),
            "lora": rng.choice(DTYPES),
        }
        cases.append(case(recipe, outputs, inputs, seed=index, **extras))
    call = Call.forward(x, [projection for projection, _ in cases], activation)
    config = rng.choice(plan.configurations(target.gpu, call))
    config = config._replace(overlaps=target.gpu.capability >= 90 and rng.random() < 0.3)
    with emulator.configured(order=seed % 4):
        check(target, x, cases, activation, config)


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize(
    "recipe", [Recipe(2, 128, act_order=True), Recipe(4, 64, "nf4", act_order=True)], ids=str
)
def test_gate_and_up_with_orders_and_tables_of_their_own(target, recipe, gathers):
    gate, (up, apply) = (case(recipe, 70, 4352, seed) for seed in (0, 1))
    if recipe.kind == "nf4":
        halved = (up.weight.table.view(torch.float32) / 2).view(torch.int32)
        up, apply = up._replace(weight=up.weight._replace(table=halved)), lambda x, whole=apply: whole(x) / 2
    x = random_input(7, 4352, dtype=torch.float16)
    check(target, x, [gate, (up, apply)], Activation.SILU, Config(1, 4, 1, 3, gathers=gathers))


@pytest.mark.parametrize("rows", [2, 20])
def test_weights_of_one_call_share_only_their_inputs(target, rows):
    recipes = Recipe(4, 128), Recipe(4, 256, "symmetric", True), Recipe(2, 16, "coded"), Recipe(4, 64, "nf4")
    cases = [case(r, 40 + 8 * i, 520, i, rank=3 * (i % 3)) for i, r in enumerate((*recipes, *recipes[:2]))]
    x = random_input(rows, 520, dtype=torch.float16)
    check(target, x, cases)
    check(target, x, [case(r, 150, 520, bias=torch.float32) for r in recipes[1:3]], Activation.GELU)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize(
    "recipe", [Recipe(4, 64, act_order=True), Recipe(2, 16, "coded"), Recipe(4, 64, "nf4")], ids=str
)
def test_tensors_may_start_at_any_element(target, recipe, rows):
    def shifted(tensor):
        flat = tensor.flatten().to(target.device)
        return torch.cat((flat[:1], flat))[1:].view(tensor.shape)

    projection, _ = layer = case(recipe, 36, 512, bias=torch.float16, rank=3, lora=torch.bfloat16)
    x = random_input(rows, 512, dtype=torch.float16)
    weight = projection.weight._replace(
        **{name: shifted(t) for name, t in projection.weight.tensors().items()}
    )
    moved = Projection(weight, *map(shifted, projection[1:4]), projection.lora_scale)
    assert torch.equal(target.run(shifted(x), [moved])[0], check(target, x, [layer])[0])
    assert torch.equal(
        target.backend().dequantize(weight, x.dtype).cpu(), projection.weight.dequantize(x.dtype)
    )


@pytest.mark.parametrize("gathers", [False, True])
def test_columns_out_of_range_count_as_padding(target, gathers):
    weight, dense = random_weight(Recipe(4, 64, act_order=True), 96, 256)
    columns = weight.columns.clone()
    lost = columns[:3].tolist()
    columns[:3] = torch.tensor([256, -(2**31), 2**31 - 1])
    damaged = weight._replace(columns=columns)
    dense[:, lost] = 0
    x = random_input(3, 256, dtype=torch.float16)
    (y,) = target.run(x, [Projection(damaged)], config=Config(1, 1, 2, 3, gathers=gathers))
    assert_matches(y, x.double() @ dense.T)
    matrix = target.backend().dequantize(damaged.to(target.device), torch.float32).cpu()
    matrix[:, lost] = 0
    assert_matches(matrix, dense)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_dequantize_gives_the_definition_bit_for_bit(target, recipe, dtype):
    for outputs, inputs in ((4, 100), (3, 2312), (1, 25000)):
        weight, _ = random_weight(recipe, outputs, inputs)
        with ops.use_backend(target.backend()):
            assert torch.equal(
                ops.dequantize(weight.to(target.device), dtype).cpu(), weight.dequantize(dtype)
            )

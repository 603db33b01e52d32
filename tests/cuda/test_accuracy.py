"""Inputs that break the shortcuts of fast kernels. The emulator's tensor cores truncate, as real ones do."""

import pytest
import torch
from torch.nn import functional as F

import quantlinear as ql
from quantlinear.kernels import Projection
from quantlinear.kernels.cuda import variants
from quantlinear.kernels.cuda.plan import Config
from quantlinear.weight import TABLES, from_codes
from tests.cuda import emulator
from tests.cuda.cases import case, check
from tests.oracle import Recipe, assert_matches, generator, random_input, random_weight

HALVES = pytest.mark.parametrize("dtype", variants.HALF_DTYPES, ids=str)
# One of each operand form and code: (recipe, rows).
FORMS = pytest.mark.parametrize(
    ("recipe", "rows"),
    [
        (Recipe(4, 128), 4),
        (Recipe(2, 128), 4),
        (Recipe(4, 128), 20),
        (Recipe(2, 16), 4),
        (Recipe(4, 32, "offset"), 4),
        (Recipe(4, 64, "nf4"), 4),
    ],
    ids=str,
)


@HALVES
@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize(
    ("bits", "group_size", "codebook"),
    [
        (4, 128, "int"),
        (2, 128, "int"),
        (4, -1, "int"),
        (2, 32, "int"),
        (4, 64, "nf4"),
        (4, 32, "nf4"),
        (4, 64, "fp4"),
    ],
)
def test_inputs_of_one_sign_against_weights_of_zero_mean(target, bits, group_size, codebook, rows, dtype):
    """The true sums are small here, so an error that every weight shares stands out."""
    linear = torch.nn.Linear(4096, 256 if rows == 1 else 32, bias=False)
    linear.weight.data = random_input(*linear.weight.shape, seed=2) * 0.02
    weight = ql.QuantLinear.from_linear(linear, ql.QuantConfig(bits, group_size, codebook)).packed
    x = random_input(rows, 4096).abs().to(dtype)
    assert_matches(target.run(x, [Projection(weight)])[0], x.double() @ weight.dequantize(torch.float64).T)


@HALVES
@pytest.mark.parametrize("group_size", [128, 256, 512, 14336])
@pytest.mark.parametrize("bits", [2, 4])
def test_inputs_of_one_sign_against_groups_of_one_outlier(target, bits, group_size, dtype):
    """All other codes equal the zero point, so whatever the kernel fails to cancel adds up along the row."""
    zero = (1 << bits - 1) - 1
    codes, groups = torch.full((64, 14336), zero), (64, 14336 // group_size)
    codes[:, 5::group_size] += (2 * torch.randint(2, groups, generator=generator(0)) - 1) * zero
    statistics = {"scales": torch.full(groups, 0.01).half(), "zero_points": torch.full(groups, zero)}
    weight = from_codes(codes, bits=bits, group_size=group_size, **statistics)
    x = torch.rand(4, 14336, generator=generator(1)).to(dtype)
    assert_matches(target.run(x, [Projection(weight)])[0], x.double() @ weight.dequantize(torch.float64).T)


def inputs_of_one_sign(inputs):
    """Even ones, ones of many sizes, and an outlier in every 128 beside ones that it nearly cuts off."""
    x = torch.rand(6, inputs, generator=generator(1))
    x[1] **= 8
    x[2] = -(random_input(inputs) * 2).exp() / 100
    x[3] = x[3] ** 3 * (torch.arange(inputs) % 16 < 8)
    x[4:] *= torch.tensor([[1e-4], [1e-3]])
    x[4:, 8::128] = 1
    return x


@HALVES
@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize(("group_size", "float_offsets"), [(128, False), (1024, True), (14336, True)])
@pytest.mark.parametrize("share", [1 / 4, 1 / 100])
def test_inputs_of_one_sign_against_weights_that_are_mostly_zero(
    target, share, group_size, float_offsets, bits, dtype
):
    """With both shares of weights that are not zero, some rows of x are summed again and some are not."""
    zero, steps = (1 << bits) - 2, random_input(32, 14336, seed=2).sign().long()
    codes = zero + steps * (torch.rand(steps.shape, generator=generator(3)) < share)
    scales = 0.01 + 0.001 * torch.rand(32, 14336 // group_size, generator=generator(4))
    zeros = {"offsets": zero * scales} if float_offsets else {"zero_points": torch.full(scales.shape, zero)}
    weight = from_codes(codes, scales, bits=bits, group_size=group_size, **zeros)
    x = inputs_of_one_sign(14336).to(dtype)
    (y,) = target.run(x, [Projection(weight)])
    for row, wanted in zip(y, x.double() @ weight.dequantize(torch.float64).T, strict=True):
        assert_matches(row, wanted)


@HALVES
@pytest.mark.parametrize("bits", [2, 4])
def test_the_inputs_of_real_models_are_summed_once(emulated, bits, dtype):
    """Summing again is many times slower. It shows in the lanes' shuffles, and zeros never cause it."""
    linear = torch.nn.Linear(14336, 64, bias=False)
    linear.weight.data = random_input(64, 14336, seed=2) * 0.02
    weight = ql.QuantLinear.from_linear(linear, ql.QuantConfig(bits, 128)).packed
    plain, up = random_input(2, 14336)
    with_outliers = torch.where(torch.arange(14336) % 1000 == 0, 1000 * up, plain)
    x = torch.stack([plain, with_outliers, F.silu(plain) * up, F.gelu(plain - 0.5), F.relu(plain - 1) ** 2])
    counts = []
    for values in (0 * x, x):
        emulator.take_shuffles()
        emulated.run(values.to(dtype), [Projection(weight)])
        counts.append(emulator.take_shuffles())
    assert counts[0] == counts[1]


@HALVES
@pytest.mark.parametrize(
    ("tails", "group_size", "inputs"),
    [("student", 64, 14336), ("student", 32, 14336), ("laplace", 64, 14336), ("normal", 128, 28672)],
)
def test_inputs_of_one_sign_against_nf4_of_any_histogram(target, tails, group_size, inputs, dtype):
    """Long rows add up the levels' mean rounding error, which depends on how often each level occurs."""
    values = random_input(256, inputs, seed=2)
    if tails == "student":
        values /= random_input(5, 256, inputs, seed=3).square().mean(0).sqrt()
    elif tails == "laplace":
        values = values.sign() * torch.empty_like(values).exponential_(generator=generator(3))
    groups = 0.02 * values.view(256, -1, group_size)
    scales, levels = groups.abs().amax(2), torch.tensor(TABLES["nf4"])
    codes = torch.bucketize(groups / scales[..., None], (levels[1:] + levels[:-1]) / 2).flatten(1)
    weight = from_codes(codes, scales, bits=4, group_size=group_size, codebook="nf4")
    x = random_input(1, inputs).abs().to(dtype)
    assert_matches(target.run(x, [Projection(weight)])[0], x.double() @ weight.dequantize(torch.float64).T)


@HALVES
@pytest.mark.parametrize(("group_size", "rows"), [(16, 1), (32, 17), (128, 1), (128, 17)])
def test_inputs_of_one_sign_against_float_offsets(target, group_size, rows, dtype):
    codes = torch.randint(16, (256, 1024), generator=generator(0))
    scales = 0.01 + 0.01 * torch.rand(256, 1024 // group_size, generator=generator(1))
    weight = from_codes(codes, scales, bits=4, group_size=group_size, offsets=7.5 * scales)
    x = random_input(rows, 1024).abs().to(dtype)
    assert_matches(target.run(x, [Projection(weight)])[0], x.double() @ weight.dequantize(torch.float64).T)


@FORMS
@pytest.mark.parametrize(("input_size", "weight_size"), [(1e-6, 1e7), (1e-4, 1e2), (1e3, 1e-6)])
def test_values_at_the_edges_of_float16(target, recipe, rows, input_size, weight_size):
    recipe = Recipe(recipe.bits, recipe.group_size, recipe.kind, scale_dtype=torch.float32)
    weight, _ = random_weight(recipe, 64, 512)
    names = ("scales", "qzeros") if recipe.kind == "offset" else ("scales",)
    scaled = {
        name: (getattr(weight, name).view(torch.float32) * weight_size).view(torch.int32) for name in names
    }
    weight = weight._replace(**scaled)
    x = (random_input(rows, 512) * input_size).half()
    assert_matches(target.run(x, [Projection(weight)])[0], x.double() @ weight.dequantize(torch.float64).T)


@pytest.mark.parametrize(("bits", "codebook"), [(4, "nf4"), (4, "fp4"), (4, "int"), (2, "int")])
@pytest.mark.parametrize(("input_size", "scale_size"), [(1e3, 1e-5), (1e3, 2e-6), (1e-3, 1e4), (1e-3, 4e4)])
def test_float16_scales_whose_weights_leave_float16(target, bits, codebook, input_size, scale_size):
    codes = torch.randint(1 << bits, (256, 256), generator=generator(0))
    scales = ((0.5 + torch.rand(256, 8, generator=generator(2))) * scale_size).half()
    weight = from_codes(codes, scales, bits=bits, group_size=32, codebook=codebook)
    x = (random_input(1, 256) * input_size).half()
    assert_matches(target.run(x, [Projection(weight)])[0], x.double() @ weight.dequantize(torch.float64).T)


@FORMS
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_value_shows_in_its_row_alone(target, recipe, rows, bad):
    projection, apply = case(recipe, 96, 200, rank=2)
    x = random_input(rows, 200, dtype=torch.float16)
    x[-2, 0] = bad
    (y,) = target.run(x, [projection])
    others = torch.arange(rows) != rows - 2
    assert not y[-2].isfinite().any()
    assert_matches(y[others], apply(x[others]))


def weight_with_zero_columns(bits, group_size, inputs, columns, float_offsets=False, act_order=False):
    middle, groups = 1 << bits - 1, torch.arange(inputs) // group_size
    codes = (middle + random_input(256, inputs, seed=2) * middle / 3).round().clamp(0, 2 * middle - 1).long()
    codes[:, columns] = middle
    scales = (0.01 + 0.01 * torch.rand(256, int(groups[-1]) + 1, generator=generator(3))).half()
    if act_order:
        groups = groups[torch.randperm(inputs, generator=generator(4))]
    offsets = {"offsets": middle * scales} if float_offsets else {}
    return from_codes(codes, scales, bits=bits, g_idx=groups, **offsets)


@HALVES
@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize(("group_size", "float_offsets"), [(128, False), (4096, True)])
def test_outliers_against_zero_weights_leave_small_inputs_whole(
    target, group_size, float_offsets, bits, dtype
):
    """Each row has outliers of another size, on both sides of where the kernel starts to sum it again."""
    weight = weight_with_zero_columns(bits, group_size, 4096, [5, 2000, 2001], float_offsets)
    x = 0.02 * random_input(16, 4096)
    x[:, [5, 2000, 2001]] = 2 ** torch.arange(16.0)[:, None] * torch.tensor([1, 0.7, -0.7])
    x = x.to(dtype)
    expected = x.double() @ weight.dequantize(torch.float64).T
    for rows in (slice(16), slice(8), slice(10, 11), slice(8, 11)):
        for y, wanted in zip(target.run(x[rows], [Projection(weight)])[0], expected[rows], strict=True):
            assert_matches(y, wanted)


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize(
    ("rows", "options", "config"),
    [
        (2, {}, Config(1, 2, 2, 3, splits=2)),
        (7, {"act_order": True}, Config(1, 2, 2, 3, gathers=True)),
        (1, {"act_order": True}, Config(1, 1, 4, 4)),
        (20, {"float_offsets": True}, Config(1, 2, 1, 3)),
    ],
)
def test_a_token_that_is_summed_again_keeps_its_bias_and_lora(target, bits, rows, options, config):
    weight = weight_with_zero_columns(bits, 64, 1000, [3, 999], **options)
    a, b, bias = random_input(3, 1000) / 32, random_input(256, 3), random_input(256) / 100
    a[:, [3, 999]] = 0
    x = (0.02 * random_input(rows, 1000, seed=5)).half()
    x[-1, [3, 999]] = 30000
    (y,) = target.run(x, [Projection(weight, bias, a, b, 0.5)], config=config)
    dense = weight.dequantize(torch.float64) + 0.5 * b.double() @ a.double()
    assert_matches(y, x.double() @ dense.T + bias)


@pytest.mark.parametrize("splits", [1, 2])
def test_halves_that_overflow_float16_cancel(target, splits):
    codes = torch.full((32, 16384), 15)
    codes[:, 8192:] = 1
    weight = from_codes(codes, torch.full((32, 128), 0.25).half(), bits=4, group_size=128)
    (y,) = target.run(
        torch.full((1, 16384), 7.0).half(), [Projection(weight)], config=Config(1, 1, 4, 4, splits)
    )
    assert not y.any()


@HALVES
@pytest.mark.parametrize(("bits", "group_size"), [(2, 8), (2, 64), (2, 128), (4, 8), (4, 64), (4, 128)])
def test_an_identity_input_returns_the_weights(target, bits, group_size, dtype):
    """Every code meets every zero point at every position of a word."""
    levels = 1 << bits
    rows = torch.arange(levels * (levels + 1))[:, None]
    codes, zero_points = (rows + torch.arange(128)) % levels, (rows // levels).expand(-1, 128 // group_size)
    scales = torch.full(zero_points.shape, 0.0391, dtype=torch.float16)
    weight = from_codes(codes, scales, bits=bits, group_size=group_size, zero_points=zero_points)
    for count in (8, 16, 64):
        (y,) = target.run(torch.eye(128, dtype=dtype)[:count], [Projection(weight)])
        assert torch.equal(y, weight.dequantize(dtype).T[:count])


def test_the_same_call_gives_the_same_bits(target):
    layer, x = case(Recipe(4, 64), 70, 2048, rank=9), random_input(5, 2048, dtype=torch.float16)
    first, *others = (check(target, x, [layer], config=Config(1, 2, 2, 4, 3))[0] for _ in range(3))
    assert all(torch.equal(first, other) for other in others)

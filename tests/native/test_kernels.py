"""What is particular to the C++ kernels, on each instruction set that the machine runs."""

import pytest
import torch

from quantlinear import ops
from quantlinear.kernels import cpu, describe
from quantlinear.weight import from_codes
from tests.oracle import (
    BOUNDS,
    DTYPES,
    RECIPES,
    Recipe,
    assert_matches,
    generator,
    random_input,
    random_weight,
)


@pytest.fixture(params=cpu.paths(), autouse=True)
def path(request):
    with ops.use_backend(request.param):
        yield request.param


def test_the_forced_path_runs(path):
    weight, _ = random_weight(Recipe(), 8, 128)
    assert describe(weight, torch.bfloat16, 1) == f"{path} row int16"
    assert describe(weight, torch.bfloat16, 64) == f"{path} tile int16"
    assert describe(weight, torch.float32, 64) == f"{path} tile float32"
    small_groups, _ = random_weight(Recipe(2, 16), 8, 128)
    assert describe(small_groups, torch.bfloat16, 64) == f"{path} tile int16 folded"
    assert describe(small_groups, torch.float16, 64) == f"{path} tile int16"


@pytest.mark.parametrize("recipe", [*RECIPES, Recipe(3, 128, "offset"), Recipe(8, 8)], ids=str)
def test_every_kernel_on_hard_inputs(recipe):
    """The token counts reach each size of the row kernel's passes, the tile kernel's tiles, and folding."""
    weight, dense = random_weight(recipe, 288, 400, scale_spread=20)
    normal = random_input(53, 400)
    outliers = normal * torch.where(torch.arange(400) % 61 == 0, 60.0, 1.0)
    mixed = torch.stack((normal, outliers, normal.abs(), 0 * normal))[torch.arange(53) % 4, torch.arange(53)]
    for dtype in DTYPES:
        for rows in (2, 3, 4, 7, 11, 17, 21, 53):
            x = mixed[:rows].to(dtype)
            for y, expected in zip(ops.linear(x, weight), x.double() @ dense.T, strict=True):
                assert_matches(y, expected)


@pytest.mark.parametrize("recipe", [Recipe(8, 64), Recipe(4, 64, "nf4"), Recipe(2, 8, "coded")], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_winograds_identity_changes_no_bit(recipe, dtype):
    """Inputs at the edge of their integer range would overflow when a weight is added to them."""
    weight, dense = random_weight(recipe, 256, 328)
    x = random_input(41, 328)
    x[:, ::64] = torch.linspace(-128, 128, 41 * 6).view(41, 6)
    x[:4, ::64] = torch.tensor([[127], [-127], [112], [-112]])
    x, grad = x.to(dtype), x[:, :256].to(dtype).contiguous()
    assume, results = torch.ops.quantlinear_cpu.assume_spare_adders, []
    detected = assume(False)
    try:
        for value in (False, True):
            assume(value)
            results.append((ops.linear(x, weight), transposed(grad, weight)))
    finally:
        assume(detected)
    assert all(map(torch.equal, *results))
    assert_matches(results[1][0], x.double() @ dense.T)


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("inputs", [128, 1024, 8192])
@pytest.mark.parametrize("kind", ["zero_points", "offsets"])
def test_folding_repeated_weights_under_constant_inputs(bits, inputs, kind):
    """Equal weights would round alike, and equal inputs add their errors up."""
    codes = torch.randint(1, 2**bits, (256, inputs), generator=generator(0))
    scales = torch.tensor([0.37, 1.0, 0.0113, 0.61]).repeat(256, inputs // 128)
    middle = torch.full(scales.shape, 2 ** (bits - 1))
    offsets = {kind: middle if kind == "zero_points" else middle * scales * 1.001}
    weight = from_codes(codes, scales, bits=bits, group_size=32, **offsets)
    x = torch.ones(48, inputs, dtype=torch.bfloat16)
    assert_matches(ops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T)


def assert_each_token_matches(x, weight):
    for y, expected in zip(
        ops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T, strict=True
    ):
        assert_matches(y, expected)


def test_folding_under_periodic_inputs():
    """A rounding pattern with the same period would add up."""
    codes = torch.randint(1, 16, (256, 8192), generator=generator(0))
    weight = from_codes(codes, 1 + random_input(256, 256).abs(), bits=4, group_size=32)
    x = torch.cos(
        torch.arange(8192) * torch.pi / 2 ** (torch.arange(48)[:, None] % 12) + torch.arange(48)[:, None]
    )
    assert_each_token_matches(x.bfloat16(), weight)


def test_folding_small_scales_that_repeat():
    """Their rounding would err the same way for a whole group, and for every block."""
    scales = torch.tensor([0.075, 0.001, 0.001, 0.001]).repeat(256, 8)
    codes = torch.randint(16, (256, 1024), generator=generator(0))
    weight = from_codes(codes, scales, bits=4, group_size=32, zero_points=torch.zeros(256, 32).long())
    assert_each_token_matches(
        (random_input(48, 1024).abs() * (torch.arange(1024) % 128 >= 32)).bfloat16(), weight
    )


def test_groups_with_a_large_mean_beside_an_outlier():
    """The sum of x's rounding errors is shared by all outputs, and does not average out."""
    weight, dense = random_weight(Recipe(4, 64), 256, 128, scale_spread=8)
    x = random_input(4000, 128)
    x[:, 3] = torch.linspace(10, 140, 4000)
    expected = x.half().double() @ dense.T
    errors = (ops.linear(x.half(), weight) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() <= BOUNDS[torch.float16]


@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("share", [1, 0.1, 0.01])
def test_constant_float32_inputs_on_codes_near_their_zero_point(bits, share):
    """Products and offsets nearly cancel, and round alike in every lane."""
    steps = torch.randint(-1, 2, (256, 4096), generator=generator(0))
    codes = 2 ** (bits - 1) + steps * (torch.rand(256, 4096, generator=generator(1)) < share)
    weight = from_codes(codes, 1 + random_input(256, 32).abs(), bits=bits, group_size=128)
    assert_each_token_matches(torch.tensor([[0.9], [-0.3337]]).repeat(1, 4096), weight)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_few_large_rows_that_the_estimate_does_not_sample(dtype):
    codes = torch.randint(16, (1024, 256), generator=generator(0))
    codes[:, 3] = 8
    scales = torch.full((1024, 2), 0.001)
    scales[5::64] *= 1000
    x = random_input(4, 256)
    x[:, 3] = torch.tensor([100, 300, 1000, 3000])
    assert_each_token_matches(x.to(dtype), from_codes(codes, scales, bits=4, group_size=128))


@pytest.mark.parametrize("ratio", [30, 1000, 1e6])
def test_folding_large_inputs_that_make_up_for_small_scales(ratio):
    """A unit set by the largest group would leave nothing of the groups that count."""
    sizes = torch.where(torch.arange(16) % 2 == 0, 1, 1 / ratio)
    codes = torch.randint(4, (256, 256), generator=generator(0))
    weight = from_codes(codes, sizes * (2 + random_input(256, 16).abs()), bits=2, group_size=16)
    x = (random_input(48, 256) / sizes.repeat_interleave(16)).bfloat16()
    assert_matches(ops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("codebook", ["int", "nf4"])
@pytest.mark.parametrize("rows", [1, 2, 40])
def test_outliers_that_meet_zero_weights_cost_no_accuracy(dtype, codebook, rows):
    """Rounding x to a step set by the outlier would leave nothing of the inputs that count."""
    codes = torch.randint(16, (256, 256), generator=generator(0))
    codes[:, 3] = 8 if codebook == "int" else 7
    weight = from_codes(codes, torch.full((256, 2), 0.01), bits=4, group_size=128, codebook=codebook)
    for outlier in (30, 300, 3000, 60000, 1e9):
        x = random_input(rows, 256)
        x[::2, 3] = min(outlier, torch.finfo(dtype).max)
        x = x.to(dtype)
        for y, expected in zip(
            ops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T, strict=True
        ):
            assert_matches(y, expected)


@pytest.mark.parametrize(("bits", "codebook"), [(2, "int"), (3, "int"), (4, "int"), (8, "int"), (4, "nf4")])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_integer_sums_do_not_overflow(bits, codebook, dtype):
    codes = torch.full((256, 512), 2**bits - 1)
    zeros = {"zero_points": torch.zeros(256, 1, dtype=torch.int32)} if codebook == "int" else {}
    weight = from_codes(codes, torch.full((256, 1), 2.0**-bits), bits=bits, codebook=codebook, **zeros)
    for value in (127 / 128, 255 / 256, -1.0, 253 / 256):
        for rows in (1, 3, 20):
            x = torch.full((rows, 512), value, dtype=dtype)
            assert_matches(ops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T)


def test_a_table_that_integers_cannot_hold():
    table = torch.cat((torch.tensor([1e4]), random_input(15)))
    codes = torch.randint(1, 16, (256, 128), generator=generator(0))
    weight = from_codes(codes, torch.ones(256, 1), bits=4, codebook="nf4", table=table)
    for rows in (1, 3, 20):
        x = random_input(rows, 128, dtype=torch.float16)
        assert_matches(ops.linear(x, weight), x.double() @ table.double()[codes].T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_agree_with_torch(dtype):
    """The bias passes through a layer of zeros, so it is only converted."""
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    finite = every[every.isfinite()].double().unique()
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    wide = torch.cat(
        (ties, ties.nextafter(0 * ties), ties.nextafter(2 * ties), torch.tensor([65520, 3.4e38, 1e-10]))
    )
    for bias, result in ((every, torch.float32), (torch.cat((wide, every.float())), dtype)):
        weight = from_codes(torch.zeros(len(bias), 8).byte(), torch.zeros(len(bias), 1), bits=4)
        y = ops.linear(torch.zeros(8, dtype=result), weight, bias)
        torch.testing.assert_close(y, bias.to(result), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", list(ops.Activation)[1:], ids=str)
def test_activations_over_their_whole_range(activation):
    gate = torch.cat((torch.linspace(-100, 100, 2001), torch.tensor([-1e30, 1e30, 1e-30, torch.nan])))
    zeros = from_codes(torch.zeros(len(gate), 8).byte(), torch.zeros(len(gate), 1), bits=4)
    projections = [ops.Projection(zeros, gate), ops.Projection(zeros, torch.ones_like(gate))]
    (y,) = ops.fused_linear(torch.zeros(8), projections, activation)
    torch.testing.assert_close(
        y.double(), activation.apply(gate.double()), rtol=1e-6, atol=1e-7, equal_nan=True
    )


def test_results_do_not_depend_on_the_thread_count():
    weight, _ = random_weight(Recipe(4, 32), 1000, 512)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            inputs = [random_input(rows, 512).requires_grad_() for rows in (1, 50, 1300)]
            outputs = [ops.linear(x, weight) for x in inputs]
            results.append([*outputs, *torch.autograd.grad(outputs, inputs, outputs)])
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_the_tokens_that_run_again_do_not_depend_on_the_thread_count():
    codes = torch.randint(16, (2048, 512), generator=generator(0))
    codes[:, 3] = 8
    weight = from_codes(codes, random_input(2048, 4).exp() / 100, bits=4, group_size=128)
    x = random_input(200, 512)
    x[:, 3] = torch.logspace(1, 2.7, 200)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 8):
            torch.set_num_threads(count)
            results.append(ops.linear(x.half(), weight))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize("column", [128, -2, 2**31 - 1])
def test_a_column_out_of_range_is_named(column):
    weight, _ = random_weight(Recipe(4, 32, act_order=True), 8, 128)
    weight.columns[5] = column
    for call in (lambda: ops.linear(random_input(128), weight), lambda: ops.dequantize(weight)):
        with pytest.raises(ValueError, match=f"columns must be from -1 to 127, found {column}"):
            call()


def test_a_missing_column_is_named():
    weight, _ = random_weight(Recipe(4, 32, act_order=True), 8, 128)
    weight.columns[weight.columns == 9] = -1
    with pytest.raises(ValueError, match="columns lacks input 9"):
        ops.dequantize(weight)


def test_a_freed_storage_is_named():
    weight, _ = random_weight(Recipe(), 8, 128)
    weight.qweight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        ops.linear(random_input(128), weight)


def transposed(grad, weight):
    return torch.ops.quantlinear.linear_backward([grad], weight.operands, [weight.format.code])


@pytest.mark.parametrize("ratio", [1, 30, 1000, 1e6])
def test_large_gradients_that_make_up_for_small_scales(ratio):
    """Rounding a column to a step set by its largest weight would leave nothing of the rows that count."""
    sizes = torch.where(torch.arange(256) % 2 == 0, 1, 1 / ratio)
    codes = torch.randint(16, (256, 128), generator=generator(0))
    weight = from_codes(codes, (sizes * (2 + random_input(256).abs()))[:, None], bits=4)
    grad = (random_input(16, 256) / sizes).bfloat16()
    assert_matches(transposed(grad, weight), grad.double() @ weight.dequantize(torch.float64))


def test_a_gradient_that_is_constant_or_not_finite():
    codes = torch.randint(16, (30000, 32), generator=generator(0))
    weight = from_codes(codes, torch.ones(30000, 1), bits=4, codebook="nf4")
    grad = torch.ones(16, 30000, dtype=torch.bfloat16)
    expected = grad.double() @ weight.dequantize(torch.float64)
    assert_matches(transposed(grad, weight), expected)
    grad[0, 7] = torch.nan
    assert transposed(grad, weight)[0].isnan().all()
    assert_matches(transposed(grad, weight)[1:], expected[1:])


@pytest.mark.parametrize("rows", [1, 2, 5, 1300])
def test_adapters_whose_factors_are_shared_out_between_threads(rows):
    """A rank above 256 spans two blocks of the products with A."""
    x, layers, expected = random_input(rows, 200), [], []
    for seed, rank in enumerate((3, 0, 290)):
        weight, dense = random_weight(Recipe(4, 32), 700, 200, seed)
        a, b = random_input(rank, 200, seed=seed + 5) / 9, random_input(700, rank, seed=seed + 9) / 9
        layers.append(ops.Projection(weight, None, a, b, 0.5) if rank else ops.Projection(weight))
        expected.append(x.double() @ (dense + 0.5 * b.double() @ a.double()).T)
    for y, exact in zip(ops.fused_linear(x, layers), expected, strict=True):
        assert_matches(y, exact)

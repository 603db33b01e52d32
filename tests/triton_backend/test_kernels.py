"""The shipped tiles in the interpreter, through the op, against float64.

The tests that every back end shares run these kernels too, but with tiles as large as the call.
"""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from quantlinear import ops
from quantlinear.kernels import Activation, Projection
from quantlinear.kernels.call import Call, Gpu
from quantlinear.kernels.triton import plan
from quantlinear.weight import from_codes
from tests.oracle import DTYPES, RECIPES, Recipe, assert_matches, random_input, random_weight

pytest.importorskip("triton")
from quantlinear.kernels.triton import backend
from tests.triton_backend import interpreter

ONE_PROCESSOR, H100 = Gpu("cuda", 90, 1), Gpu("cuda", 90, 132)


@contextmanager
def running(split=False):
    """Gives the names of the kernels launched. With `split`, even small sums come in several parts."""
    names, run = [], interpreter._run

    def recorded(kernel, *args, **options):
        names.append(kernel.fn.__name__.removesuffix("_kernel"))
        run(kernel, *args, **options)

    with (
        mock.patch.multiple(plan, SHORTEST_PART=64 if split else 1 << 30, HIDDEN_ROWS=48),
        mock.patch.object(interpreter, "_run", recorded),
        interpreter.interpreting(H100),
        ops.use_backend(backend),
    ):
        yield names


def backward(grads, weights):
    operands = [tensor for weight in weights for tensor in weight.operands]
    return torch.ops.quantlinear.linear_backward(grads, operands, [weight.format.code for weight in weights])


def adapted(recipe, outputs, x, rank, seed, factor_dtype=torch.float32, bias_dtype=None):
    """A projection and its float64 result."""
    weight, matrix = random_weight(recipe, outputs, x.shape[1], seed)
    expected, bias, a, b = x.double() @ matrix.T, None, None, None
    if bias_dtype:
        bias = random_input(outputs, dtype=bias_dtype, seed=seed + 10)
        expected += bias.double()
    if rank:
        a = (random_input(rank, x.shape[1], seed=seed + 20) / 16).to(factor_dtype)
        b = (random_input(outputs, rank, seed=seed + 30) / rank**0.5).to(factor_dtype)
        expected += 0.5 * (seed + 1) * x.double() @ a.double().T @ b.double().T
    return Projection(weight, bias, a, b, 0.5 * (seed + 1)), expected


@pytest.mark.parametrize("index", range(len(RECIPES)), ids=lambda index: str(RECIPES[index]))
def test_every_format_on_each_tile(index):
    dtype = DTYPES[index % 3]
    weight, matrix = random_weight(RECIPES[index], 68, 150, scale_spread=100.0)
    with running(split=index % 2):
        for tile in plan.TILES["forward", dtype.itemsize]:
            x = random_input(tile.rows - 3, 150, dtype=dtype)
            assert_matches(ops.linear(x, weight), x.double() @ matrix.T)
        tiles = plan.TILES["backward", dtype.itemsize]
        grad = random_input(tiles[index // 3 % len(tiles)].rows - 3, 68, dtype=dtype)
        assert_matches(backward([grad], [weight]), grad.double() @ matrix)
        assert torch.equal(ops.dequantize(weight, dtype), weight.dequantize(dtype))


@pytest.mark.parametrize("split", [False, True])
def test_several_blocks_along_every_axis(split):
    weight, matrix = random_weight(Recipe(4, 32, act_order=True), 135, 270)
    x, grad = random_input(131, 270, dtype=torch.float16), random_input(131, 135, dtype=torch.float16)
    with running(split) as names:
        assert_matches(ops.linear(x, weight), x.double() @ matrix.T)
        assert_matches(backward([grad], [weight]), grad.double() @ matrix)
        assert torch.equal(ops.dequantize(weight), weight.dequantize())
    finish = ["finish"] * split
    assert names == ["gather", "forward", *finish, "backward", *finish, "dequantize"]


@pytest.mark.parametrize(("rows", "split"), [(2, False), (2, True), (20, False)])
def test_three_weights_and_their_adapters_take_one_launch_each(rows, split):
    """The ranks straddle the blocks of both LoRA kernels, and each weight has its own column order."""
    x, recipe = random_input(rows, 200, dtype=torch.bfloat16), Recipe(4, 64, act_order=True)
    projections, expected = zip(
        adapted(recipe, 100, x, 50, 0),
        adapted(recipe, 1, x, 0, 1, bias_dtype=torch.float32),
        adapted(recipe, 70, x, 19, 2, torch.float16, torch.bfloat16),
        strict=True,
    )
    with running(split) as names:
        outputs = ops.fused_linear(x, projections)
    assert names == ["hidden", *["gather"] * (rows > 16), "forward", *["finish"] * split]
    assert_matches(torch.cat(outputs, 1), torch.cat(expected, 1))


@pytest.mark.parametrize(
    ("dtype", "rows", "activation", "up_recipe", "split", "launches"),
    [
        (torch.float16, 5, Activation.SILU, Recipe(4, 32), False, "hidden forward"),
        (torch.bfloat16, 40, Activation.GELU, Recipe(4, 32), False, "hidden forward"),
        (torch.float32, 5, Activation.GELU_TANH, Recipe(4, 32), False, "hidden forward"),
        (torch.float32, 20, Activation.GELU, Recipe(4, 32), True, "hidden forward finish"),
        (torch.float16, 5, Activation.GELU_TANH, Recipe(2, 64), False, "hidden forward forward finish"),
    ],
)
def test_gated(dtype, rows, activation, up_recipe, split, launches):
    x = random_input(rows, 140, dtype=dtype)
    gate, gate_sums = adapted(Recipe(4, 32), 130, x, 1, 0, bias_dtype=dtype)
    up, up_sums = adapted(up_recipe, 130, x, 16, 1)
    with running(split) as names:
        (y,) = ops.fused_linear(x, [gate, up], activation)
    assert names == launches.split()
    assert_matches(y, activation.apply(gate_sums) * up_sums)


@pytest.mark.parametrize("split", [False, True])
def test_input_gradient_of_several_weights(split):
    shapes = (Recipe(4, 32), 130), (Recipe(2, 16, "coded", True), 160), (Recipe(4, 32), 200)
    weights, matrices = zip(*(random_weight(recipe, n, 100, n) for recipe, n in shapes), strict=True)
    grads = [random_input(7, n, dtype=torch.float16, seed=n) for _, n in shapes]
    with running(split) as names:
        grad_x = backward(grads, weights)
    assert names == ["backward", "backward", "finish"]
    assert_matches(grad_x, torch.cat(grads, 1).double() @ torch.cat(matrices))


@pytest.mark.parametrize(("scale", "size"), [(1e-8, 3e3), (1e5, 2e-4)])
@pytest.mark.parametrize("description", [{}, {"codebook": "nf4"}])
def test_weights_beyond_the_range_of_float16(scale, size, description):
    codes = torch.randint(16, (32, 64), generator=torch.Generator().manual_seed(0))
    weight = from_codes(codes, torch.full((32, 2), scale), bits=4, group_size=32, **description)
    matrix = weight.dequantize(torch.float64)
    x, grad = (random_input(16, 64) * size).half(), (random_input(16, 32) * size).half()
    with running():
        assert_matches(ops.linear(x, weight), x.double() @ matrix.T)
        assert_matches(backward([grad], [weight]), grad.double() @ matrix)


@pytest.mark.parametrize("rows", [3, 20])
def test_columns_out_of_range_count_as_padding(rows):
    weight, matrix = random_weight(Recipe(4, 32, act_order=True), 40, 96)
    lost = weight.columns[[5, 70]].long()
    weight.columns[[5, 70]] = torch.tensor([96, -(1 << 31)], dtype=torch.int32)
    matrix[:, lost] = 0
    kept = torch.ones(96, dtype=torch.bool).index_fill(0, lost, False)
    x, grad = random_input(rows, 96), random_input(rows, 40)
    with running():
        assert_matches(ops.linear(x, weight), x.double() @ matrix.T)
        assert_matches(backward([grad], [weight])[:, kept], grad.double() @ matrix[:, kept])
        assert_matches(ops.dequantize(weight)[:, kept], matrix[:, kept])


def test_offsets_past_two_to_the_31():
    """Only each launch's last program runs, so this result of 4 GB stays almost wholly untouched."""
    rows, outputs = (1 << 16) + 128, 1 << 15
    small, matrix = random_weight(Recipe(4, 32), 128, 32)
    tiled = {name: tensor.repeat(outputs // 128, 1) for name, tensor in small.tensors().items()}
    weight = small._replace(format=replace(small.format, out_features=outputs), **tiled)
    x = random_input(rows, 32, dtype=torch.float16)
    with running(), interpreter.last_program_only():
        y = ops.linear(x, weight)
    assert_matches(y[-128:, -128:], x[-128:].double() @ matrix.T)


def test_the_interpreter_notices_an_overrun():
    weight, _ = random_weight(Recipe(4, 32), 8, 64)
    with running(), pytest.raises(IndexError, match="outside its tensors"):
        backend.dequantize(weight._replace(scales=weight.scales[:-1]), torch.float32)


def test_only_calls_too_small_to_fill_the_gpu_are_split():
    format = random_weight(Recipe(), 1024, 4096)[0].format
    assert plan.plan(H100, Call.plain(format, torch.float16, 1)).parts == 4096 // plan.SHORTEST_PART
    assert plan.plan(H100, Call.plain(format, torch.float16, 4096)).direct
    assert plan.plan(ONE_PROCESSOR, Call.plain(format, torch.float16, 1)).direct


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    ("bits", "group_size", "codebook"), [(4, 2048, "nf4"), (4, 2048, "int"), (2, 256, "int")]
)
def test_inputs_of_one_sign_against_long_groups(bits, group_size, codebook, dtype):
    """Each row's weights sum to about zero, and repeat a few values that 16 bits cannot hold."""
    codes = random_input(128, 2048).argsort(1) % (1 << bits)
    scales = 0.01 + 0.002 * random_input(128, 2048 // group_size, seed=2).abs()
    offsets = {"offsets": scales * ((1 << bits) / 2 - 0.499)} if codebook == "int" else {}
    if codebook == "nf4":
        codes = codes.where(codes != 11, 7)  # the table leans to the positive side by about this level
    weight = from_codes(codes, scales, bits=bits, group_size=group_size, codebook=codebook, **offsets)
    x = (1 + random_input(2, 2048, seed=3) / 4).to(dtype)
    with running():
        assert_matches(ops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T)

"""The op against float64, on every back end."""

import random

import pytest
import torch
from torch.nn import functional as F

from quantlinear import ops
from quantlinear.ops import Activation, Projection
from tests.oracle import DTYPES, RECIPES, Recipe, assert_matches, random_input, random_weight

ACTIVATIONS = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: lambda gate: F.gelu(gate, approximate="tanh"),
}


def projection(recipe, outputs, inputs, device, seed=0, bias=None, rank=0, lora_dtype=torch.float32):
    """A projection, and the float64 function that it stands for."""
    weight, dense = random_weight(recipe, outputs, inputs, seed)
    parts = [None if bias is None else random_input(outputs, dtype=bias, seed=seed + 10), None, None]
    if rank:
        parts[1] = (0.1 * random_input(rank, inputs, seed=seed + 20)).to(lora_dtype)
        parts[2] = (0.1 * random_input(outputs, rank, seed=seed + 30)).to(lora_dtype)
        dense = dense + 1.5 * parts[2].double() @ parts[1].double()
    on_device = [None if part is None else part.to(device) for part in parts]
    exact_bias = None if bias is None else parts[0].double()
    return Projection(weight.to(device), *on_device, 1.5), lambda x: F.linear(x.double(), dense, exact_bias)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_every_format(recipe, device):
    weight, dense = random_weight(recipe, 260, 328)
    weight = weight.to(device)
    for index, dtype in enumerate(DTYPES):
        assert_matches(ops.dequantize(weight, dtype), dense)
        for rows in (1, 5 + index):
            x = random_input(rows, 328, dtype=dtype)
            assert_matches(ops.linear(x.to(device), weight), x.double() @ dense.T)
        x = x.to(device).requires_grad_()
        grad = random_input(rows, 260, dtype=dtype)
        ops.linear(x, weight).backward(grad.to(device))
        assert_matches(x.grad, grad.double() @ dense)


@pytest.mark.parametrize("seed", range(24))
def test_random_formats_and_shapes(seed, device):
    choose = random.Random(seed)
    kind = choose.choice(["zero_point", "symmetric", "offset", "coded", "nf4", "fp4"])
    recipe = Recipe(
        bits=4 if kind in ("nf4", "fp4") else choose.choice([2, 2, 3, 4, 4, 8]),
        group_size=choose.choice([8, 12, 16, 32, 40, 64, 96, 128, 256, 384, -1]),
        kind=kind,
        act_order=choose.random() < 0.3,
        scale_dtype=choose.choice(DTYPES),
    )
    rows, inputs = choose.choice([1, 2, 3, 7, 13, 30]), choose.randint(1, 700)
    outputs, dtype = choose.randint(1, 40) + 256 // rows, choose.choice(DTYPES)
    layer, exact = projection(recipe, outputs, inputs, device, seed, bias=choose.choice([None, *DTYPES]))
    x = random_input(rows, inputs, dtype=dtype, seed=seed)
    assert_matches(ops.fused_linear(x.to(device), [layer])[0], exact(x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "recipe", [Recipe(4), Recipe(2, 32), Recipe(4, 64, "nf4"), Recipe(2, 8, "coded")], ids=str
)
@pytest.mark.parametrize("rows", [1, 4])
def test_hard_inputs(recipe, dtype, rows, device):
    weight, dense = random_weight(recipe, 256, 512)
    normal = random_input(rows, 512)
    outliers = normal * torch.where(torch.arange(512) % 61 == 0, 60.0, 1.0)
    tiny = normal * (2e-4 if dtype == torch.float16 else 1e-30)
    huge = normal * (1e3 if dtype == torch.float16 else 1e30)
    for x in (outliers, normal.abs(), tiny, huge, 0 * normal):
        x = x.to(dtype)
        assert_matches(ops.linear(x.to(device), weight.to(device)), x.double() @ dense.T)


@pytest.mark.parametrize("rows", [1, 6, 40])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_several_weights_with_bias_and_lora(rows, dtype, device):
    x = random_input(rows, 192, dtype=dtype)
    layers = [
        projection(Recipe(4, 64), 290, 192, device, 1, bias=dtype, rank=16),
        projection(Recipe(4, 64), 256, 192, device, 2),
        projection(Recipe(4, 64), 270, 192, device, 3, bias=torch.float32, rank=3, lora_dtype=dtype),
    ]
    outputs = ops.fused_linear(x.to(device), [layer for layer, _ in layers])
    for y, (_, exact) in zip(outputs, layers, strict=True):
        assert y.is_contiguous()
        assert_matches(y, exact(x))


@pytest.mark.parametrize("rows", [1, 6])
def test_weights_of_one_call_may_differ_in_format(rows, device):
    x = random_input(rows, 128, dtype=torch.bfloat16)
    recipes = [
        Recipe(4, 32, act_order=True),
        Recipe(4, 32, act_order=True),
        Recipe(2, 32),
        Recipe(4, 32, "nf4"),
    ]
    layers = [
        projection(recipe, 256, 128, device, seed, rank=70 * (seed == 1))
        for seed, recipe in enumerate(recipes)
    ]
    for y, (_, exact) in zip(
        ops.fused_linear(x.to(device), [layer for layer, _ in layers]), layers, strict=True
    ):
        assert_matches(y, exact(x))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("activation", "dtype"),
    [
        *zip(ACTIVATIONS, DTYPES, strict=True),
        (Activation.SILU, torch.bfloat16),
        (Activation.GELU_TANH, torch.float32),
    ],
    ids=str,
)
def test_gated_activation_follows_bias_and_lora(rows, activation, dtype, device):
    x = 3 * random_input(rows, 128, dtype=dtype)
    gate, exact_gate = projection(Recipe(4, 32), 300, 128, device, 1, bias=dtype, rank=8)
    up, exact_up = projection(Recipe(4, 32), 300, 128, device, 2, rank=5)
    (y,) = ops.fused_linear(x.to(device), [gate, up], activation)
    assert_matches(y, ACTIVATIONS[activation](exact_gate(x)) * exact_up(x))


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SILU], ids=str)
def test_gradients_of_input_bias_and_factors(activation, device):
    recipes = [Recipe(4, 32, act_order=True), Recipe(2, 16)]
    weights = [random_weight(recipe, 70, 96, seed) for seed, recipe in enumerate(recipes)]
    shapes = [(2, 3, 96), *[(70,), (4, 96), (70, 4)] * 2]
    leaves = [(0.3 * random_input(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    ours = [leaf.clone().to(device).requires_grad_() for leaf in leaves]
    exact = [leaf.double().requires_grad_() for leaf in leaves]

    layers = [
        Projection(weight.to(device), *ours[1 + 3 * i : 4 + 3 * i], 0.5)
        for i, (weight, _) in enumerate(weights)
    ]
    outputs = ops.fused_linear(ours[0], layers, activation)
    expected = [
        F.linear(exact[0], dense + 0.5 * exact[3 + 3 * i] @ exact[2 + 3 * i], exact[1 + 3 * i])
        for i, (_, dense) in enumerate(weights)
    ]
    if activation != Activation.NONE:
        expected = [F.silu(expected[0]) * expected[1]]
    for results in (outputs, expected):
        sum(y.square().sum() for y in results).backward()
    for leaf, exact_leaf in zip(ours, exact, strict=True):
        assert_matches(leaf.grad, exact_leaf.grad)


def test_second_derivatives(device):
    weight, dense = random_weight(Recipe(4, 32), 48, 64)
    x = random_input(4, 64).to(device).requires_grad_()
    (grad,) = torch.autograd.grad(ops.linear(x, weight.to(device)).square().sum(), x, create_graph=True)
    grad.sum().backward()
    assert_matches(x.grad, (2 * dense.T @ dense).sum(0).expand(4, 64))


def test_float64_is_exact_and_differentiable():
    layer, exact = projection(Recipe(3, 16, act_order=True), 9, 40, "cpu", bias=torch.float32, rank=2)
    x = random_input(3, 40, dtype=torch.float64).requires_grad_()
    torch.testing.assert_close(ops.fused_linear(x, [layer])[0], exact(x), rtol=1e-12, atol=1e-12)
    assert torch.autograd.gradcheck(lambda x: ops.fused_linear(x, [layer])[0], x)


@pytest.mark.parametrize("recipe", [Recipe(4, 64, "nf4"), Recipe(2, 16, "coded", act_order=True)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_input_gradient_of_many_rows(recipe, dtype, device):
    pairs = [random_weight(recipe, outputs, 200, seed) for seed, outputs in enumerate((300, 37))]
    x = torch.zeros(20, 200, dtype=dtype, device=device, requires_grad=True)
    outputs = ops.fused_linear(x, [Projection(weight.to(device)) for weight, _ in pairs])
    normal = random_input(20, 337)
    outliers = normal * torch.where(torch.arange(337) % 61 == 0, 100.0, 1.0)
    for grad in (normal, outliers, normal.abs(), normal * (1e-3 if dtype == torch.float16 else 1e-30)):
        grad = grad.to(dtype)
        (actual,) = torch.autograd.grad(outputs, x, grad.to(device).split([300, 37], 1), retain_graph=True)
        assert_matches(actual, grad.double() @ torch.cat([dense for _, dense in pairs]))

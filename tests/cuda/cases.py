"""Projections with their float64 results."""

import torch
from torch.nn import functional as F

from quantlinear.kernels import Activation, Projection
from tests.oracle import assert_matches, random_input, random_weight

ACTIVATIONS = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: lambda gate: F.gelu(gate, approximate="tanh"),
}


def case(recipe, outputs, inputs, seed=0, bias=None, rank=0, lora=torch.float32, **options):
    """A projection, and the function that applies it in float64. `bias` and `lora` are dtypes."""
    weight, dense = random_weight(recipe, outputs, inputs, seed, **options)
    projection = Projection(weight, bias and random_input(outputs, dtype=bias, seed=seed + 100))
    if rank:
        a = (random_input(rank, inputs, seed=seed + 200) / inputs**0.5).to(lora)
        b = (random_input(outputs, rank, seed=seed + 300) / rank**0.5).to(lora)
        projection = projection._replace(lora_a=a, lora_b=b, lora_scale=0.75)
        dense = dense + 0.75 * b.double() @ a.double()
    return projection, lambda x: F.linear(x.double(), dense, bias and projection.bias.double())


def check(target, x, cases, activation=Activation.NONE, config=None):
    results = target.run(x, [projection for projection, _ in cases], activation, config)
    expected = [apply(x) for _, apply in cases]
    if activation:
        expected = [ACTIVATIONS[activation](expected[0]) * expected[1]]
    for y, wanted in zip(results, expected, strict=True):
        assert y.dtype == x.dtype
        assert_matches(y, wanted)
    return results

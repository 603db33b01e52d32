"""Layers with a known float64 matrix, and GPTQ tensors packed apart from the package."""

import torch

from quantlinear import QuantLinear
from tests.oracle import Recipe, random_input, random_weight

PLAIN = Recipe(4, 64)


def known_layer(device, recipe=PLAIN, outputs=256, inputs=128, seed=0, bias=False, **options):
    """A layer, and the float64 matrix of its weight."""
    weight, dense = random_weight(recipe, outputs, inputs, seed, **options)
    bias = random_input(outputs, seed=seed + 5).requires_grad_() if bias else None
    return QuantLinear.from_packed(weight, bias).to(device), dense


def stream(items, bits, minus=0):
    """Each row of `items` as int32 words, lowest bit first, with `minus` taken from each whole word."""
    rows = []
    for row in items.tolist():
        number = sum(item << bits * index for index, item in enumerate(row))
        rows.append([((number >> at) - minus) % 2**32 for at in range(0, len(row) * bits, 32)])
    return torch.tensor(rows).to(torch.int32)


def gptq_tensors(codes, zeros, bits, version):
    """`qweight` and `qzeros` as gptqmodel writes them, from codes `[K, N]` and zero points `[G, N]`."""
    if version == 2:
        qzeros = stream(zeros, bits)
    elif bits == 3:
        qzeros = stream((zeros - 1) % 8, bits)
    else:
        qzeros = stream(zeros, bits, minus={2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    return stream(codes.T, bits).T.contiguous(), qzeros

"""Compare a back end with the reference, on seeded data of a call's own shapes.

The caller's data would not do: a fresh layer and a fresh adapter hold zeros, and activations may hold NaN.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from quantlinear.kernels import reference
from quantlinear.kernels.call import Call, Extras
from quantlinear.kernels.interface import Backend, Projection
from quantlinear.weight import TABLES, Offsets, PackedWeight, WeightFormat

# The relative L2 error that every back end promises to stay within.
BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}

# The back end computes every row; the reference, which works in float64, this many from first to last.
_COMPARED_ROWS = 32
# The bounds hold over this many outputs. Fewer could all be small by chance.
_FEWEST_OUTPUTS = 256
# One element may be this many times further off than the bound allows the norm.
_ELEMENT_SLACK = 8


def measure_error(
    backend: Backend, call: Call, device: torch.device, weights: Sequence[PackedWeight] = ()
) -> float:
    """The back end's error, to be held against `BOUNDS[call.dtype]`; infinite if a result is not finite.

    Without `weights`, random ones of the call's formats are used.
    """
    sampler = _Sampler(device)
    formats = call.formats
    # Weights of this size give every result a size of about one.
    terms = {"forward": formats[0].in_features, "backward": sum(f.out_features for f in formats)}
    weights = weights or [sampler.weight(format, terms.get(call.operation, 1) ** -0.5) for format in formats]
    if call.operation == "dequantize":
        matrix = backend.dequantize(weights[0], call.dtype)
        return max(_error(matrix[rows], slab.dequantize()) for rows, slab in weights[0].slabs())
    count = min(call.rows, _COMPARED_ROWS)
    rows = torch.arange(count, device=device) * (call.rows - 1) // max(count - 1, 1)
    if call.operation == "backward":
        grads = [sampler.normal((call.rows, format.out_features), call.dtype) for format in formats]
        expected = reference.backward([grad[rows].float() for grad in grads], weights)
        return _error(backend.backward(grads, weights)[rows], expected)
    x = sampler.normal((call.rows, formats[0].in_features), call.dtype)
    projections = [sampler.projection(*pair) for pair in zip(weights, call.extras, strict=True)]
    wanted = reference.forward(x[rows].float(), projections, call.activation)
    outputs = backend.forward(x, projections, call.activation)
    return max(_error(y[rows], expected) for y, expected in zip(outputs, wanted, strict=True))


def _error(actual: Tensor, expected: Tensor) -> float:
    difference = actual.float() - expected
    size = expected.square().mean().sqrt().clamp(min=1e-30)  # a weight may be all zeros
    if expected.numel() < _FEWEST_OUTPUTS:
        size = size.clamp(min=1.0)
    overall = difference.norm() / (size * max(expected.numel(), _FEWEST_OUTPUTS) ** 0.5)
    worst = (difference.abs() / (expected.abs() + size)).max()
    error = float(torch.maximum(overall, worst / _ELEMENT_SLACK))
    return math.inf if math.isnan(error) else error


class _Sampler:
    """Draws from a generator of its own, so that a check leaves the user's random numbers as they were."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype, size: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(0, size, generator=self.generator)

    def around(self, shape: tuple[int, ...], dtype: torch.dtype, centre: float) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device=self.device)
        return (values.uniform_(0.5, 1.5, generator=self.generator) * centre).to(dtype)

    def integers(self, shape: tuple[int, ...], dtype: torch.dtype, low: int, high: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype, device=self.device)

    def projection(self, weight: PackedWeight, extras: Extras) -> Projection:
        inputs, outputs, rank = weight.format.in_features, weight.format.out_features, extras.rank
        bias = None if extras.bias is None else self.normal((outputs,), extras.bias, 0.5)
        if extras.lora_a is None or extras.lora_b is None:
            return Projection(weight, bias)
        lora_a = self.normal((rank, inputs), extras.lora_a, inputs**-0.5)
        return Projection(weight, bias, lora_a, self.normal((outputs, rank), extras.lora_b, rank**-0.5), 0.75)

    def weight(self, format: WeightFormat, size: float) -> PackedWeight:
        """Random codes and statistics that make weights of about this size."""
        specs, floats, levels = format.tensor_specs(), format.scale_dtype, 1 << format.bits
        shape = format.out_features, format.groups
        step = 2 * size if format.codebook != "int" else 3 * size / levels
        tensors = {"qweight": self.integers(*specs["qweight"], -(1 << 31), 1 << 31)}
        if format.offsets == Offsets.CODED:
            tensors["scales"] = self.integers(shape, torch.uint8, 0, 256)
            shared = format.out_features // format.shared_rows, format.groups
            parts = [self.around(shared, floats, c) for c in (-8.0, step / 16, -8.0, step * levels / 32)]
            tensors["qzeros"] = torch.stack(parts, -1).flatten(1)
        else:
            tensors["scales"] = self.around(shape, floats, step)
        if format.offsets == Offsets.ZERO_POINT:
            tensors["qzeros"] = self.integers(shape, torch.uint8, 0, min(levels + 1, 256))
        elif format.offsets == Offsets.FLOAT:
            tensors["qzeros"] = self.around(shape, floats, step * levels / 2)
        if format.codebook != "int":
            tensors["table"] = torch.tensor(TABLES[format.codebook], dtype=torch.float32, device=self.device)
        if format.permuted:
            columns = torch.randperm(format.width, generator=self.generator, device=self.device).int()
            tensors["columns"] = columns.masked_fill(columns >= format.in_features, -1)
        return PackedWeight(format, **{name: t.view(specs[name][1]) for name, t in tensors.items()})

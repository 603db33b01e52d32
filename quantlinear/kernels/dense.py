"""Dequantize, then let the vendor's matmul work: the route for many rows on a GPU.

A 16-bit `torch.matmul` may add partial sums in 16 bits, and only a global flag forbids that. So a product
here goes to cuBLAS itself, or else asks torch for a float32 result, which costs another pass over it but lets
any bias, LoRA and activation land before the one rounding.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantlinear.kernels import cublas
from quantlinear.kernels.call import Call, Gpu, rounding_adds_up
from quantlinear.kernels.interface import Activation, Projection
from quantlinear.weight import Offsets, PackedWeight
from quantlinear.weight.format import round_up

# Rows whose float32 sums are held at a time: enough to fill a large GPU with tiles.
CHUNK_ROWS = 2048


def variant(gpu: Gpu, call: Call) -> str | None:
    if call.operation == "dequantize":
        return None
    if call.dtype == torch.float32:
        return "matmul"
    if call.operation == "forward" and any(map(rounding_adds_up, call.formats)):
        return None
    return "matmul" if has_float32_results(gpu) else None


def has_float32_results(gpu: Gpu) -> bool:
    """Whether `product` takes 16-bit matrices."""
    return gpu.platform == "cuda" and gpu.capability >= 80


def sums_in_fp32(dtype: torch.dtype) -> bool:
    """Whether the user's global settings let a GPU matmul of this dtype keep float32 throughout."""
    if dtype == torch.float32:
        return torch.backends.cuda.matmul.fp32_precision in ("none", "ieee")
    return dtype == torch.bfloat16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


class Dense:
    """A back end around another's `dequantize`. It holds one weight's worth of dense values at a time."""

    def __init__(self, dequantize: Callable[[PackedWeight, torch.dtype], Tensor]) -> None:
        self.dequantize = dequantize

    def forward(self, x: Tensor, projections: Sequence[Projection], activation: Activation) -> list[Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            if activation != Activation.NONE:
                return [self._gated(x, *projections, activation=activation)]
            return [self._linear(x, projection) for projection in projections]

    def backward(self, grads: Sequence[Tensor], weights: Sequence[PackedWeight]) -> Tensor:
        first = grads[0]
        # Several terms may cancel, so their total stays in float32 until the last is in.
        dtype = first.dtype if len(grads) == 1 else torch.float32
        total = first.new_empty(len(first), weights[0].format.in_features, dtype=dtype)
        with torch.autocast(first.device.type, enabled=False):
            for index, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
                matrix, unit = self._matrix(weight, grad.dtype)
                if cublas.takes(grad, *matrix.shape):
                    cublas.multiply(grad, matrix, total, 1.0 if unit is None else unit, add=index > 0)
                else:
                    for rows in _chunks(len(grad)):
                        part = total[rows]
                        _finish(product(grad[rows], matrix), unit, part if index else None, part)
                del matrix
        return total.to(first.dtype)

    def describe(self, weight: PackedWeight, dtype: torch.dtype, rows: int) -> str:
        return "dequantize + matmul"

    def _linear(self, x: Tensor, projection: Projection) -> Tensor:
        y = x.new_empty(len(x), projection.weight.format.out_features)
        matrix, unit = self._matrix(projection.weight, x.dtype)
        if cublas.takes(x, len(matrix)) and _addends_fit(projection, x.dtype):
            add = _write_addends(x, projection, y)
            cublas.multiply(x, matrix.T, y, 1.0 if unit is None else unit, add)
        else:
            for rows in _chunks(len(x)):
                _project(x[rows], matrix, unit, projection, y[rows])
        return y

    def _gated(self, x: Tensor, *pair: Projection, activation: Activation) -> Tensor:
        outputs = pair[0].weight.format.out_features
        y = x.new_empty(len(x), outputs)
        half = round_up(-(-outputs // 2), math.lcm(64, *(p.weight.format.shared_rows for p in pair)))
        for start in range(0, outputs, half):
            stop = min(start + half, outputs)
            parts = [_outputs(projection, start, stop) for projection in pair]
            matrices = [self._matrix(part.weight, x.dtype) for part in parts]
            for rows in _chunks(len(x)):
                gate, up = [_project(x[rows], *m, part) for m, part in zip(matrices, parts, strict=True)]
                torch.mul(activation.apply(gate), up, out=y[rows, start:stop])
            del matrices
        return y

    def _matrix(self, weight: PackedWeight, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The dense weight, and for float16 the unit that it is counted in."""
        unit = None
        if dtype == torch.float16:
            weight, unit = _normalized(weight)
        return self.dequantize(weight, dtype), unit


def _chunks(rows: int) -> Iterator[slice]:
    size = -(-rows // -(-rows // CHUNK_ROWS))
    return (slice(start, start + size) for start in range(0, rows, size))


def product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right if left.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


def _addends_fit(projection: Projection, dtype: torch.dtype) -> bool:
    """Whether bias and LoRA can wait in the result for the product. Float16 lacks the range for LoRA."""
    _, bias, lora_a, lora_b, _ = projection
    if lora_a is not None and dtype == torch.float16:
        return False
    return all(tensor is None or tensor.dtype == dtype for tensor in (bias, lora_a, lora_b))


def _write_addends(x: Tensor, projection: Projection, out: Tensor) -> bool:
    """Put the sum of bias and LoRA into `out`. False if there is neither."""
    _, bias, lora_a, lora_b, lora_scale = projection
    if bias is not None:
        out.copy_(bias)
    if lora_a is None or lora_b is None:
        return bias is not None
    hidden = x.new_empty(len(x), len(lora_a))
    cublas.multiply(x, lora_a.T, hidden)
    cublas.multiply(hidden, lora_b.T, out, lora_scale, add=bias is not None)
    return True


def _project(
    x: Tensor, matrix: Tensor, unit: Tensor | None, projection: Projection, out: Tensor | None = None
) -> Tensor:
    """One projection of x: into `out`, or as float32."""
    sums = product(x, matrix.T)
    _, bias, lora_a, lora_b, lora_scale = projection
    if lora_a is not None and lora_b is not None:
        hidden = product(x, lora_a.T) if lora_a.dtype == x.dtype else x.float() @ lora_a.float().T
        sums.addmm_(hidden if unit is None else hidden / unit, lora_b.float().T, alpha=lora_scale)
    return _finish(sums, unit, bias, sums if out is None else out)


def _finish(sums: Tensor, unit: Tensor | None, addend: Tensor | None, out: Tensor) -> Tensor:
    """`out = sums * unit + addend` in one pass."""
    if addend is None:
        return out.copy_(sums) if unit is None else torch.mul(sums, unit, out=out)
    return torch.add(sums, addend, out=out) if unit is None else torch.addcmul(addend, sums, unit, out=out)


def _outputs(projection: Projection, start: int, stop: int) -> Projection:
    weight, bias, _, lora_b, _ = projection
    return projection._replace(
        weight=weight.rows(start, stop),
        bias=None if bias is None else bias[start:stop],
        lora_b=None if lora_b is None else lora_b[start:stop],
    )


def _normalized(weight: PackedWeight) -> tuple[PackedWeight, Tensor]:
    """The weight divided by a unit that brings its largest statistic to 64, and that unit.

    Float16 holds neither very small weights nor very large ones. Levels reach 256, so these stay under 2^15.
    """
    format = weight.format
    scale, _, offset = weight.statistics()
    peak = _peak(scale)
    if isinstance(offset, Tensor):
        peak = torch.maximum(peak, _peak(offset))
        format = replace(format, offsets=Offsets.FLOAT, shared_rows=1)
    if weight.table is not None:
        peak = peak * _peak(weight.table.view(torch.float32))
    unit = (peak / 64).clamp_(min=1e-30)
    return weight._replace(
        format=replace(format, scale_dtype=torch.float32),
        scales=(scale / unit).view(torch.int32),
        qzeros=(offset / unit).view(torch.int32) if isinstance(offset, Tensor) else weight.qzeros,
    ), unit


def _peak(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, math.inf)

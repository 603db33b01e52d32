"""`Backend` on the Triton kernels: allocates what a call needs and launches its plan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantlinear.kernels.call import Call, gpu_of
from quantlinear.kernels.interface import Activation, Projection
from quantlinear.kernels.triton import plan as table
from quantlinear.kernels.triton.arguments import Addends, Factor, Hidden, Weight
from quantlinear.kernels.triton.epilogue import finish_kernel, hidden_kernel
from quantlinear.kernels.triton.matmul import (
    backward_kernel,
    dequantize_kernel,
    forward_kernel,
    gather_kernel,
)
from quantlinear.kernels.triton.plan import Launch, Tile, ceil_div
from quantlinear.weight import PackedWeight


def forward(x: Tensor, projections: Sequence[Projection], activation: Activation) -> list[Tensor]:
    plan = table.plan(gpu_of(x.device), Call.forward(x, projections, activation))
    x, rows = _aligned(x), x.shape[0]
    sizes = [projection.weight.format.out_features for projection in projections]
    results = [x.new_empty(rows, size) for size in (sizes[:1] if activation else sizes)]
    with torch.cuda.device(x.get_device()):
        addends, hidden = _prepare_addends(x, projections, plan.hidden_parts)
        if plan.direct:
            for launch in plan.launches:
                own_addends = tuple([addends[i] for i in launch.members])
                _multiply(x, projections, launch, results, 1, own_addends, hidden, activation)
        else:
            parts = [x.new_empty(plan.parts, rows, size, dtype=torch.float32) for size in sizes]
            for launch in plan.launches:
                _multiply(x, projections, launch, parts, plan.parts)
            _finish(parts, results, addends, hidden, activation)
    return results


def backward(grads: Sequence[Tensor], weights: Sequence[PackedWeight]) -> Tensor:
    first = grads[0]
    plan = table.plan(gpu_of(first.device), Call.backward(grads, weights))
    rows, features = first.shape[0], weights[0].format.in_features
    result = parts = first.new_empty(rows, features)
    if not plan.direct:
        parts = first.new_empty(len(weights) * plan.parts, rows, features, dtype=torch.float32)
    with torch.cuda.device(first.get_device()):
        filled = 0
        for members, layout, tile, _, blocks in plan.launches:
            grid = ceil_div(rows, tile.rows) * blocks // len(members), plan.parts, len(members)
            backward_kernel[grid](
                tuple([_aligned(grads[i]) for i in members]),
                tuple([_weight(weights[i]) for i in members]),
                *(parts[filled:] if filled else parts, rows, features, weights[members[0]].format.width),
                *(layout, tile.rows, tile.outputs, tile.inputs),
                **_options(tile),
            )
            filled += len(members) * plan.parts
        if not plan.direct:
            _finish([parts], [result], [Addends()])
    return result


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    format, tile = weight.format, table.DEQUANTIZE_TILE
    result = weight.qweight.new_empty(format.out_features, format.in_features, dtype=dtype)
    grid = (ceil_div(format.out_features, tile.outputs) * ceil_div(format.width, tile.inputs),)
    with torch.cuda.device(result.get_device()):
        dequantize_kernel[grid](
            *(_weight(weight), result, format.in_features, format.width),
            *(table.layout_of(format), tile.outputs, tile.inputs),
            # A fused multiply-add would differ from the format's definition in the last bit.
            **_options(tile, fused_multiply_add=False),
        )
    return result


def describe(weight: PackedWeight, dtype: torch.dtype, rows: int) -> str:
    plan = table.plan(gpu_of(weight.device), Call.plain(weight.format, dtype, max(rows, 1)))
    tile = plan.launches[0].tile
    return f"triton {tile.rows}x{tile.outputs}x{tile.inputs}" + (" split-K" if plan.parts > 1 else "")


def _prepare_addends(
    x: Tensor, projections: Sequence[Projection], count: int
) -> tuple[list[Addends], Hidden | None]:
    """Each projection's addends, and x times all of LoRA's A factors."""
    addends, factors, ranks = [], [], 0
    for _, bias, lora_a, lora_b, lora_scale in projections:
        if lora_a is None:
            addends.append(Addends(bias))
            continue
        rank = lora_a.shape[0]
        addends.append(Addends(bias, lora_b, float(lora_scale), ranks, rank))
        factors.append(Factor(lora_a, ranks, rank))
        ranks += rank
    if not factors:
        return addends, None
    (rows, features), tile = x.shape, table.hidden_tile(len(factors))
    parts = x.new_empty(count, rows, ranks, dtype=torch.float32)
    grid = ceil_div(rows, tile.rows) * ceil_div(ranks, tile.outputs), count
    # Left alone, NVIDIA's assembler spills here to fit in more programs than this small grid has.
    options = _options(tile) | ({"maxnreg": 255} if gpu_of(x.device).platform == "cuda" else {})
    hidden_kernel[grid](x, tuple(factors), parts, rows, features, ranks, *tile[:3], **options)
    return addends, Hidden(parts, count, ranks)


def _multiply(
    x: Tensor,
    projections: Sequence[Projection],
    launch: Launch,
    targets: Sequence[Tensor],
    parts: int,
    addends: tuple[Addends, ...] | None = None,
    hidden: Hidden | None = None,
    activation: Activation = Activation.NONE,
) -> None:
    members, layout, tile, scale_after, blocks = launch
    weights = tuple([_weight(projections[i].weight) for i in members])
    rows, width = x.shape[0], projections[members[0]].weight.format.width
    gather = layout.permuted and tile.rows <= table.GATHER_IN_TILE_ROWS
    xs = _gathered(x, weights, width) if layout.permuted and not gather else (x,) * len(members)
    if activation:  # gate and up share their programs and their result
        members, blocks = members[:1], blocks // 2
    results = tuple([targets[i] for i in members])
    sizes = tuple([result.shape[-1] for result in results])
    data = xs, weights, results, sizes, addends, hidden, rows, xs[0].shape[1], width
    forward_kernel[ceil_div(rows, tile.rows) * blocks, parts](
        *data, layout, gather, scale_after, addends is not None, int(activation), *tile[:3], **_options(tile)
    )


def _finish(
    parts: Sequence[Tensor],
    results: Sequence[Tensor],
    addends: Sequence[Addends],
    hidden: Hidden | None = None,
    activation: Activation = Activation.NONE,
) -> None:
    (count, rows, _), tile = parts[0].shape, table.FINISH_TILE
    sizes = tuple([result.shape[1] for result in results])
    grid = (ceil_div(rows, tile.rows) * sum(ceil_div(size, tile.outputs) for size in sizes),)
    data = tuple(parts), tuple(results), sizes, tuple(addends), hidden, rows, count
    finish_kernel[grid](*data, int(activation), tile.rows, tile.outputs, **_options(tile))


def _gathered(x: Tensor, weights: tuple[Weight, ...], width: int) -> tuple[Tensor, ...]:
    (rows, features), tile = x.shape, table.GATHER_TILE
    results = tuple([x.new_empty(rows, width) for _ in weights])
    grid = ceil_div(rows, tile.rows) * ceil_div(width, tile.inputs), 1, len(weights)
    gather_kernel[grid](x, weights, results, rows, features, width, tile.rows, tile.inputs, **_options(tile))
    return results


def _weight(weight: PackedWeight) -> Weight:
    format, qweight, scales, qzeros, levels, columns = weight
    qzeros, levels, columns = [qweight if tensor is None else tensor for tensor in (qzeros, levels, columns)]
    return Weight(qweight, scales, qzeros, levels, columns, format.out_features)


def _aligned(values: Tensor) -> Tensor:
    """Triton would compile a slower kernel of its own for a view that starts off a 16-byte boundary."""
    return values.clone() if values.data_ptr() % 16 else values


def _options(tile: Tile, fused_multiply_add: bool = True) -> dict[str, Any]:
    return {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": fused_multiply_add}

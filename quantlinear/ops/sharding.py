"""Parts of a packed weight as weights of their own. No value changes, wherever the edges fall.

Only the part that is asked for is indexed, so a weight's three matrices may be lazy slices of a file.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from quantlinear import weight as packing
from quantlinear.weight import Offsets, PackedWeight
from quantlinear.weight.format import padded_width, round_up

# Codes that make whole stored units at every bit width.
_UNIT = 64


def share(size: int, rank: int, world_size: int) -> tuple[int, int]:
    """The start and stop of one rank's part of `size` items. Parts differ by one item at most."""
    if not 0 <= rank < world_size <= size:
        raise ValueError(f"cannot give rank {rank} of {world_size} ranks a part of {size} features")
    return size * rank // world_size, size * (rank + 1) // world_size


def shard_rows(weight: PackedWeight, rank: int, world_size: int) -> PackedWeight:
    """One rank's outputs. The ranks' results are concatenated."""
    return slice_rows(weight, *share(weight.format.out_features, rank, world_size))


def shard_columns(weight: PackedWeight, rank: int, world_size: int) -> PackedWeight:
    """One rank's inputs. The ranks' results are summed, and one of them adds the bias."""
    return slice_columns(weight, *share(weight.format.in_features, rank, world_size))


def slice_rows(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    """Outputs `start..stop`, in memory of their own."""
    format = weight.format
    if not 0 <= start < stop <= format.out_features:
        raise ValueError(f"rows {start}..{stop} are outside the {format.out_features} outputs")
    shared = format.shared_rows
    first, last = start // shared * shared, round_up(stop, shared)
    rows = weight.rows(first, last)
    if (first, last) != (start, stop) and rows.qzeros is not None:
        # An edge cuts coded statistics, which are then shared by fewer outputs.
        fewer = math.gcd(shared, start, stop)
        qzeros = rows.qzeros.repeat_interleave(shared // fewer, 0)
        rows = rows._replace(format=replace(rows.format, shared_rows=fewer), qzeros=qzeros)
        rows = rows.rows(start - first, stop - first)
    return _compact(rows)


def slice_columns(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    """Inputs `start..stop`, in memory of their own."""
    format = weight.format
    if not 0 <= start < stop <= format.in_features:
        raise ValueError(f"columns {start}..{stop} are outside the {format.in_features} inputs")
    if format.permuted:  # the inputs lie all over the row
        whole = PackedWeight(format, **{name: tensor[...] for name, tensor in weight.tensors().items()})
        return _compact(packing.slice_columns(whole, start, stop))
    step = _UNIT if format.groups == 1 else math.lcm(_UNIT, format.group_size)
    first, last = start // step * step, min(round_up(stop, step), format.in_features)
    window = _window(weight, first, last)
    if (first, last) != (start, stop):
        window = packing.slice_columns(window, start - first, stop - first)
    return _compact(window)


def _window(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    """Inputs from an edge of both a unit and a group, which need no repacking."""
    old = weight.format
    width = padded_width(stop - start, old.bits)
    format = replace(old, in_features=stop - start, width=width, group_size=min(old.group_size, width))
    first = start // old.group_size
    last, per_group = first + format.groups, 4 if old.offsets == Offsets.CODED else 1
    return PackedWeight(
        format,
        weight.qweight[:, start * old.bits // 32 : (start + width) * old.bits // 32],
        weight.scales[:, first:last],
        None if weight.qzeros is None else weight.qzeros[:, first * per_group : last * per_group],
        weight.table,
    )


def _compact(weight: PackedWeight) -> PackedWeight:
    """A view would keep the whole weight alive."""

    def own(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    return PackedWeight(weight.format, **{name: own(tensor) for name, tensor in weight.tensors().items()})

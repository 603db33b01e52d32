"""Where each input column is stored, so that every stored group is one run of equal length."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantlinear.weight.format import GROUP_MULTIPLE, padded_width, round_up

# What a group's statistics cost, when weighing more groups against more padding.
_STATISTICS_BITS = 24


class Arrangement(NamedTuple):
    width: int
    group_size: int
    source_groups: Tensor  # for each stored group, the caller's group whose statistics it takes
    columns: Tensor | None  # None when position p simply holds column p


def contiguous_groups(in_features: int, group_size: int) -> Tensor:
    """The `g_idx` of groups in their natural order; a group size of -1 means one group."""
    return torch.arange(in_features, device="cpu") // (in_features if group_size == -1 else group_size)


def arrange(g_idx: Tensor, bits: int) -> Arrangement:
    """Sort the columns by group. Groups of uneven or unaligned size are split and padded."""
    g_idx = g_idx.cpu().long()
    sorted_groups, order = g_idx.sort(stable=True)
    groups, counts = sorted_groups.unique_consecutive(return_counts=True)
    group_size = _stored_group_size(counts, bits)

    pieces = -(-counts // group_size)
    padding = pieces * group_size - counts
    natural = torch.arange(len(g_idx), device="cpu")
    positions = natural + (padding.cumsum(0) - padding).repeat_interleave(counts)
    width = padded_width(int(positions[-1]) + 1, bits)

    source_groups = groups.repeat_interleave(pieces)
    spare_groups = -(-width // group_size) - len(source_groups)
    source_groups = torch.cat((source_groups, source_groups[-1:].expand(spare_groups)))
    if torch.equal(order, natural) and torch.equal(positions, natural):
        return Arrangement(width, group_size, source_groups, None)
    columns = torch.full((width,), -1, dtype=torch.int32, device="cpu")
    columns[positions] = order.int()
    return Arrangement(width, group_size, source_groups, columns)


def _stored_group_size(counts: Tensor, bits: int) -> int:
    largest = int(counts.max())
    if len(counts) == 1:
        return padded_width(largest, bits)
    if largest % GROUP_MULTIPLE == 0 and (counts[:-1] == largest).all():
        return largest

    def row_bits(size: int) -> int:
        return int((-(-counts // size)).sum()) * (size * bits + _STATISTICS_BITS)

    whole = round_up(largest, GROUP_MULTIPLE)
    return min((size for size in (whole, 128, 64, 32, 16, 8) if size <= whole), key=row_bits)

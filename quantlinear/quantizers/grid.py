"""The levels that a group's weights can take, the ranges worth trying for it, and packing the result.

Groups lie along the first axis throughout, so that sums over a group run down contiguous rows.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from quantlinear.config import QuantConfig
from quantlinear.weight import TABLES, PackedWeight, from_words, pack_codes
from quantlinear.weight.format import check_features
from quantlinear.weight.packed import check_finite, row_slabs
from quantlinear.weight.scales import narrowed

_HALF = torch.finfo(torch.float16)
TINY = torch.finfo(torch.float32).tiny
# A scale's rounding is small beside that of the codes, so it may lie a little below float16's normal range.
_SCALE_BITS = 8
# A table's nearest level is looked up in this many cells per unit, many times faster than a binary search.
_CELLS = 2048

Bounds = tuple[Tensor, Tensor] | tuple[int, int]


class Grid:
    """A weight is `scale * level`. An integer level is its code minus the zero point."""

    def __init__(self, config: QuantConfig, in_features: int, device: torch.device) -> None:
        self.config, self.top = config, (1 << config.bits) - 1
        self.group_size = in_features if config.group_size == -1 else min(config.group_size, in_features)
        self.has_table = config.codebook != "int"
        self.has_zero_points = not (self.has_table or config.symmetric)
        if self.has_table:
            levels, codes = torch.tensor(TABLES[config.codebook], dtype=torch.float32).sort(stable=True)
            centres = torch.arange(-_CELLS, _CELLS + 1, dtype=torch.float32) / _CELLS
            nearest = torch.bucketize(centres, (levels[1:] + levels[:-1]) / 2)
            self._levels, self._codes = levels[nearest].to(device), codes[nearest].to(device, torch.uint8)

    def trials(self, groups: Tensor, factors: Tensor, nudges: Tensor | float = 0) -> tuple[Tensor, Tensor]:
        """Scales and zero points `[trials, groups]` for `factors` `[trials, 1]` of each group's full range.

        A zero point centres the levels on that range, and is moved by `nudges` before it is rounded.
        """
        low, high = groups.amin(0).clamp_(max=0), groups.amax(0).clamp_(min=0)
        if self.has_zero_points:
            scales = (high / self.top - low / self.top) * factors
            middle = (high / 2 + low / 2) / divisor(scales)
            return scales, (self.top / 2 + nudges - middle).round_().clamp_(0, self.top)
        if self.has_table:
            scales = torch.maximum(high, -low) * factors
            return scales, torch.zeros_like(scales)
        # There is one more level below zero than above. The scale's sign gives it to the largest weight.
        zero = (self.top + 1) // 2
        scales = torch.where(high >= -low, high, low) / -zero * factors
        return scales, torch.full_like(scales, zero)

    def bounds(self, zeros: Tensor) -> Bounds:
        return (-zeros, self.top - zeros) if self.has_zero_points else (-(self.top + 1) // 2, self.top // 2)

    def snap(self, steps: Tensor, bounds: Bounds, out: Tensor) -> Tensor:
        """Write the nearest levels for weights that have been divided by their scale."""
        if self.has_table:
            torch.index_select(self._levels, 0, self._cells(steps, out), out=out.view(-1))
            return out
        # On the CPU, one clamp between two tensors is slower than two.
        return torch.round(steps, out=out).clamp_min_(bounds[0]).clamp_max_(bounds[1])

    def words(self, levels: Tensor, zeros: Tensor) -> Tensor:
        """Packed codes for levels `[out, in]` and zero points `[out, groups]`."""
        if self.has_table:
            codes = self._codes.index_select(0, self._cells(levels)).view(levels.shape)
        else:
            codes = (self.grouped(levels) + zeros[..., None]).to(torch.uint8).flatten(1)
        return pack_codes(codes[:, : levels.shape[1]], self.config.bits)

    def grouped(self, rows: Tensor) -> Tensor:
        """float32 `[out, groups, group_size]`. Zero is a level of every group, so padding moves no range."""
        padding = -rows.shape[1] % self.group_size
        return (F.pad(rows, (0, padding)) if padding else rows).float().unflatten(1, (-1, self.group_size))

    def pack(
        self, weight: Tensor, scales: Tensor, zeros: Tensor, levels: Tensor | None = None
    ) -> PackedWeight:
        """Store `levels` for the weight or, without them, those nearest to it under the scales as stored."""
        scales = scales.nan_to_num(nan=torch.nan)  # a refit may pass float32's end
        scales, words = narrowed(scales, _SCALE_BITS), []
        largest = max(-float(weight.min()), float(weight.max()))
        limit = _HALF.max if largest <= _HALF.max else torch.finfo(torch.bfloat16).max
        for start, stop in row_slabs(*weight.shape):
            rows = slice(start, stop)
            if levels is None:
                steps = (self.grouped(weight[rows]) / divisor(scales[rows].float())[..., None]).contiguous()
                slab = self.snap(steps, self.bounds(zeros[rows, :, None]), steps)
                slab = slab.flatten(1)[:, : weight.shape[1]]
            else:
                slab = levels[rows]
            if float(scales[rows].abs().max()) * self.top > limit:
                # The nearest level can lie beyond a weight, and so beyond the end of its dtype.
                ceiling = limit * (1 - _HALF.eps) / self.grouped(slab).abs().amax(-1).clamp_(min=1)
                scales[rows] = scales[rows].float().clamp(-ceiling, ceiling)
            words.append(self.words(slab, zeros[rows]))
        return from_words(
            torch.cat(words),
            scales,
            bits=self.config.bits,
            in_features=weight.shape[1],
            group_size=self.group_size,
            zero_points=zeros.to(torch.uint8) if self.has_zero_points else None,
            codebook=self.config.codebook,
        )

    @staticmethod
    def _cells(steps: Tensor, scratch: Tensor | None = None) -> Tensor:
        cells = torch.mul(steps, _CELLS, out=scratch).add_(_CELLS + 0.5)
        return cells.clamp_(0, 2 * _CELLS).int().flatten()


def check_weight(weight: Tensor) -> None:
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(f"the weight must be a float matrix, got {list(weight.shape)} {weight.dtype}")
    if weight.is_meta:
        raise ValueError("the weight is on the meta device and has no values to quantize")
    check_features(weight.shape[1], weight.shape[0])
    check_finite("the weight", weight)


def divisor(scales: Tensor) -> Tensor:
    """A group of zeros has a scale of zero, and dividing by this leaves it zeros."""
    return scales.masked_fill(scales.abs() < TINY, 1)

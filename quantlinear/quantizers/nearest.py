"""Quantization without data: each weight goes to the nearest level of its group."""

import torch
from torch import Tensor
from torch.nn import functional as F

from quantlinear.config import QuantConfig
from quantlinear.weight import TABLES, PackedWeight, from_words, pack_codes
from quantlinear.weight.format import check_features
from quantlinear.weight.packed import check_finite, row_slabs

_HALF = torch.finfo(torch.float16)


@torch.no_grad()
def quantize_weight(weight: Tensor, config: QuantConfig) -> PackedWeight:
    """Quantize a float `[out, in]` matrix on its own device."""
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(f"the weight must be a float matrix, got {list(weight.shape)} {weight.dtype}")
    if weight.is_meta:
        raise ValueError("the weight is on the meta device and has no values to quantize")
    out_features, in_features = weight.shape
    check_features(in_features, out_features)
    check_finite("the weight", weight)
    group_size = in_features if config.group_size == -1 else min(config.group_size, in_features)
    slabs = [weight[start:stop] for start, stop in row_slabs(out_features, in_features)]

    def grouped(slab: Tensor) -> Tensor:
        # Zero is a level of every group, so padding with it moves no range.
        return F.pad(slab.float(), (0, -in_features % group_size)).unflatten(1, (-1, group_size))

    scales = _narrowed(torch.cat([_scales(grouped(slab), config) for slab in slabs]))
    words, zero_points = [], []
    for slab, slab_scales in zip(slabs, scales.split(len(slabs[0])), strict=True):
        divisor = slab_scales.float().masked_fill(slab_scales == 0, 1)
        codes, zeros = _round(grouped(slab) / divisor[..., None], config)
        words.append(pack_codes(codes.flatten(1)[:, :in_features], config.bits))
        if zeros is not None:
            zero_points.append(zeros)
    return from_words(
        torch.cat(words),
        scales,
        bits=config.bits,
        in_features=in_features,
        group_size=group_size,
        zero_points=torch.cat(zero_points) if zero_points else None,
        codebook=config.codebook,
    )


def _scales(groups: Tensor, config: QuantConfig) -> Tensor:
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if config.codebook != "int":
        return torch.maximum(-low, high)
    steps = (1 << config.bits) - 1
    if config.symmetric:
        return torch.maximum(-low, high) / (steps / 2)
    return high / steps - low / steps


def _narrowed(scales: Tensor) -> Tensor:
    """float16 where every output channel's largest scale keeps at least 8 bits in it, else float32."""
    largest = scales.amax(1)
    fits = (largest <= _HALF.max) & ((largest >= _HALF.smallest_normal / 8) | (largest == 0))
    return scales.half() if fits.all() else scales


def _round(steps: Tensor, config: QuantConfig) -> tuple[Tensor, Tensor | None]:
    """Codes and zero points for weights that have been divided by their scale."""
    if config.codebook != "int":
        levels, order = torch.tensor(TABLES[config.codebook], device=steps.device).sort(stable=True)
        nearest = torch.bucketize(steps, (levels[1:] + levels[:-1]) / 2, out_int32=True)
        return order.to(torch.uint8)[nearest], None
    highest = (1 << config.bits) - 1
    if config.symmetric:
        return steps.round_().add_(1 << config.bits - 1).clamp_(0, highest).to(torch.uint8), None
    zeros = steps.amin(-1, keepdim=True).neg_().round_().clamp_(0, highest)
    return steps.round_().add_(zeros).clamp_(0, highest).to(torch.uint8), zeros.squeeze(-1).to(torch.uint8)

"""Quantization without data: search each group's range, refit its scale, and round to the nearest level."""

import torch
from torch import Tensor

from quantlinear.config import QuantConfig
from quantlinear.quantizers.grid import TINY, Grid, check_weight, divisor
from quantlinear.weight import PackedWeight
from quantlinear.weight.packed import row_slabs

# By bits, fractions of a group's full range. The fewer the levels, the more it pays to clip the extremes.
# At 4 bits, narrower ranges than these lower the weights' error but raise the model's divergence.
_FACTORS = {
    2: (1.0, 0.92, 0.84, 0.76, 0.68, 0.6),
    3: (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.76, 0.72),
    4: (1.0, 1.015, 0.985, 0.97, 0.955, 0.94),
    8: (1.0, 1.008),
}
# NF4's outer levels are sparse. A search lowers the weights' error, but hardly the model's divergence.
_NF4_FACTORS = (1.0,)
_LARGEST_REFIT = 1.25  # of the full range


@torch.no_grad()
def quantize_weight(weight: Tensor, config: QuantConfig) -> PackedWeight:
    """Quantize a float `[out, in]` matrix on its own device. Each row's result depends on it alone."""
    check_weight(weight)
    grid = Grid(config, weight.shape[1], weight.device)
    fractions = _NF4_FACTORS if config.codebook == "nf4" else _FACTORS[config.bits]
    factors = torch.tensor(fractions, dtype=torch.float32, device=weight.device)[:, None]
    found = [
        search(grid.grouped(weight[start:stop]).flatten(0, 1).T.contiguous(), grid, factors)
        for start, stop in row_slabs(*weight.shape)
    ]
    scales, zeros = (torch.cat(part).view(len(weight), -1) for part in zip(*found, strict=True))
    return grid.pack(weight, scales, zeros)


def search(groups: Tensor, grid: Grid, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Scale and zero point for each column of `groups`: the trial whose levels fit it best when rescaled."""
    scales, zeros = grid.trials(groups, factors)
    unit = divisor(scales[0])
    steps = groups / unit  # whatever the weights' size, the squares of these stay in range
    levels, scratch = torch.empty_like(steps), torch.empty_like(steps)
    products, norms = torch.empty_like(scales), torch.empty_like(scales)
    for trial, stretch in enumerate((factors[0] / factors).flatten().tolist()):
        grid.snap(torch.mul(steps, stretch, out=scratch), grid.bounds(zeros[trial]), levels)
        torch.sum(torch.mul(steps, levels, out=scratch), 0, out=products[trial])
        torch.sum(levels.square_(), 0, out=norms[trial])
    best = products.square().div_(norms.clamp_(min=TINY)).max(0, keepdim=True).indices
    # Least squares would shrink every group a little, and that adds up from layer to layer. This scale
    # leaves the error orthogonal to the weights instead.
    refitted = steps.square_().sum(0) / products.gather(0, best)[0].clamp_(min=TINY)
    # Where one outlier leaves the rest at zero, that scale would be so large that it rounded to zero too.
    return unit * refitted.clamp_(max=_LARGEST_REFIT), zeros.gather(0, best)[0]

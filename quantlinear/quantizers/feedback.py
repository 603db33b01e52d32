"""Quantization against a Hessian: each column's rounding error is made up for by the columns after it.

That is GPTQ (Frantar et al., 2022). Here each group is rounded so under several trial ranges at once, and the
best outcome is kept. Sweeps of coordinate descent follow. Tensors are `[in, out]`: a column is contiguous.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantlinear.quantizers.grid import TINY, Bounds, Grid, divisor
from quantlinear.quantizers.moments import cholesky

# By bits, the narrowest trial range as a fraction of the group's full range.
_NARROWEST = {2: 0.5, 3: 0.65, 4: 0.78, 8: 0.99}
_WIDEST = 1.03
_TRIALS = 16
_SWEEPS = 2
# Columns that exchange errors one by one. Between such runs, errors move in matrix products.
_RUN = 16
# Trying a range with feedback costs the square of the group's size. Larger groups pick theirs without it.
_LARGEST_TRIED_GROUP = 256
# Rows are independent, and go in slabs that keep the temporaries below this many values.
_SLAB_VALUES = 1 << 26


class Solution(NamedTuple):
    """The last arguments of `Grid.pack`."""

    scales: Tensor
    zeros: Tensor
    levels: Tensor


def solve(target: Tensor, hessian: Tensor, grid: Grid) -> Solution:
    """Levels near `target` `[out, in]` in the metric of `hessian`, whose diagonal averages about one."""
    columns, group_order, spans = _order(hessian.diagonal(), grid.group_size)
    hessian = hessian[columns][:, columns]
    # With hessian = unit.T @ diag(costs) @ unit, column i's error costs `costs[i]` once it is made up for.
    factor = cholesky(hessian.flip(0, 1)).flip(0, 1)
    costs, unit = factor.diagonal().square(), (factor / factor.diagonal()).T.contiguous()
    slabs = []
    for rows in target.split(max(1, _SLAB_VALUES // max(len(columns), _TRIALS * grid.group_size))):
        size = divisor(rows.abs().amax(1, keepdim=True))  # so that squares stay in range
        weight = (rows / size).T[columns].contiguous()
        scales, zeros, levels, errors = _first_pass(weight, unit, costs, spans, grid)
        for _ in range(_SWEEPS):
            for span, scale, zero in zip(spans, scales, zeros, strict=True):
                _descend(hessian, span, weight, errors, levels[span], scale, grid.bounds(zero), grid)
        groups = group_order.argsort()
        slabs.append((scales[groups].T * size, zeros[groups].T, levels[columns.argsort()].T))
    return Solution(*(torch.cat(part).contiguous() for part in zip(*slabs, strict=True)))


def _order(energy: Tensor, group_size: int) -> tuple[Tensor, Tensor, list[slice]]:
    """Groups, and columns inside each, with the strongest inputs first, as most is left to make up for them.

    Groups stay whole, so the stored weight needs no permutation.
    """
    groups = energy.cpu().split(group_size)
    order = torch.stack([group.mean() for group in groups]).argsort(descending=True, stable=True)
    columns, spans, start = [], [], 0
    for index in order.tolist():
        columns.append(index * group_size + groups[index].argsort(descending=True, stable=True))
        spans.append(slice(start, start := start + len(groups[index])))
    return torch.cat(columns).to(energy.device), order.to(energy.device), spans


def _first_pass(
    weight: Tensor, unit: Tensor, costs: Tensor, spans: list[slice], grid: Grid
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Scales and zero points `[groups, out]`; levels and errors `[in, out]`."""
    factors, nudges = _trial_ranges(grid, weight.device)
    scales, zeros = weight.new_empty(2, len(spans), weight.shape[1])
    levels, errors = torch.empty_like(weight), torch.empty_like(weight)
    for group, span in enumerate(spans):
        block, cost = unit[span, span], costs[span]
        identity = torch.eye(len(block), dtype=block.dtype, device=block.device)
        inverse = torch.linalg.solve_triangular(block, identity, upper=False)
        # The group's best values in floating point, given the errors of the groups before it.
        ideal = weight[span].addmm(inverse, unit[span, : span.start] @ errors[: span.start])
        scale, zero = grid.trials(ideal, factors, nudges)
        if len(block) > _LARGEST_TRIED_GROUP:
            scale, zero = _best_without_feedback(ideal, cost, scale, zero, grid)
        misses = ideal[:, None] / divisor(scale)
        tried = _round_in_turn(misses, misses, -inverse, grid.bounds(zero), grid)

        # Refit each trial's scale. `block @ tried` follows from the misses without a matrix product.
        basis = ((block @ ideal)[:, None] / divisor(scale)).sub_(misses)
        slope = torch.tensordot(cost, basis * misses, 1)
        step = slope / torch.tensordot(cost, basis.square_(), 1).clamp_(min=TINY)
        loss = (torch.tensordot(cost, misses.square_(), 1) - step * slope) * scale.square()
        best = loss.min(0, keepdim=True).indices
        scales[group], zeros[group] = (scale * (1 + step)).gather(0, best), zero.gather(0, best)
        levels[span] = tried.gather(1, best.expand(len(block), -1, -1))[:, 0]
        torch.addcmul(weight[span], levels[span], scales[group], value=-1, out=errors[span])
    return scales, zeros, levels, errors


def _trial_ranges(grid: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    narrowest = _NARROWEST[grid.config.bits]
    factors = torch.linspace(_WIDEST, narrowest, _TRIALS, dtype=torch.float32, device=device)[:, None]
    nudges = torch.zeros_like(factors)
    if grid.config.bits < 4:  # with so few levels, the zero point on the other side of the centre often wins
        nudges[::2], nudges[1::2] = -0.5, 0.5
    return factors, nudges


def _best_without_feedback(
    ideal: Tensor, cost: Tensor, scales: Tensor, zeros: Tensor, grid: Grid
) -> tuple[Tensor, Tensor]:
    losses = torch.empty_like(scales)
    for loss, scale, zero in zip(losses, scales, zeros, strict=True):
        steps = ideal / divisor(scale)
        loss.copy_(cost @ grid.snap(steps, grid.bounds(zero), steps).mul_(scale).sub_(ideal).square_())
    best = losses.min(0, keepdim=True).indices
    return scales.gather(0, best), zeros.gather(0, best)


def _descend(
    hessian: Tensor,
    span: slice,
    weight: Tensor,
    errors: Tensor,
    levels: Tensor,
    scale: Tensor,
    bounds: Bounds,
    grid: Grid,
) -> None:
    """In place, refit one group's scale, and then each of its levels, given all else. No step loses."""
    block = hessian[span, span]
    pull, stiffness = hessian[span] @ errors, block @ levels
    step = (pull * levels).sum(0) / (stiffness * levels).sum(0).clamp_(min=TINY)
    scale += step
    energy = block.diagonal()[:, None]
    steps = levels + pull.addcmul_(stiffness, step, value=-1).div_(energy).div_(divisor(scale))
    levels.copy_(_round_in_turn(steps, levels, block / energy, bounds, grid))
    torch.addcmul(weight[span], levels, scale, value=-1, out=errors[span])


def _round_in_turn(steps: Tensor, carries: Tensor, coupling: Tensor, bounds: Bounds, grid: Grid) -> Tensor:
    """Level i is nearest to `steps[i] + coupling[i, :i] @ carries[:i]`, and is taken off `carries[i]`.

    Both tensors are overwritten. They may be the same one, which then ends as each rounding's miss.
    """
    levels = torch.empty_like(steps)
    flat_steps, flat_carries = steps.flatten(1), carries.flatten(1)
    for start in range(0, len(steps), _RUN):
        run = slice(start, start + _RUN)
        if start:
            flat_steps[run].addmm_(coupling[run, :start], flat_carries[:start])
        views = zip(steps[run], flat_steps[run], carries[run], levels[run], strict=True)
        for column, (step, flat_step, carry, level) in enumerate(views, start):
            if column > start:
                flat_step.addmv_(flat_carries[start:column].T, coupling[column, start:column])
            carry.sub_(grid.snap(step, bounds, level))
    return levels

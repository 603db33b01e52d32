"""How much of an adapter's update survives the type that the merged model is written in."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quantlinear.weight.packed import SLAB_WEIGHTS

# Up to this relative error, an update counts as having survived.
SURVIVES = 0.05


@dataclass
class MergeReport:
    """Errors are `|written - merged| / |merged - base|` in L2, where `merged` is the float32 merge.

    At 1, rounding has changed the weights by as much as the fine-tune did.
    """

    written_as: str
    _squares: dict[str, tuple[float, float]] = field(default_factory=dict, repr=False)

    def add(self, key: str, base: Tensor, merged: Tensor, written: Tensor | torch.dtype) -> None:
        """`written` is the tensor, or the type that `merged` is rounded to."""
        base, merged = base.flatten(), merged.flatten()
        error = update = 0.0
        for start in range(0, len(merged), SLAB_WEIGHTS):
            slab = slice(start, start + SLAB_WEIGHTS)
            rounded = written.flatten()[slab] if isinstance(written, Tensor) else merged[slab].to(written)
            update += float(torch.dist(merged[slab], base[slab])) ** 2
            error += float(torch.dist(rounded.float(), merged[slab])) ** 2
        if update:
            self._squares[key] = error, update

    @property
    def relative_error(self) -> float:
        """Over all tensors that the adapter changes."""
        errors, updates = zip(*self._squares.values(), strict=True) if self._squares else ((0,), (1,))
        return math.sqrt(sum(errors) / sum(updates))

    @property
    def tensors(self) -> dict[str, float]:
        """For each of those tensors."""
        return {key: math.sqrt(error / update) for key, (error, update) in self._squares.items()}

    @property
    def survived(self) -> bool:
        return self.relative_error <= SURVIVES

    def __str__(self) -> str:
        if not self._squares:
            return f"written as {self.written_as}; no active adapter changes any weight"
        key, worst = max(self.tensors.items(), key=lambda item: item[1])
        summary = f"merged as {self.written_as}: the update's relative error is {self.relative_error:.3g}"
        return f"{summary}, and at worst {worst:.3g} in {key}" if worst else summary

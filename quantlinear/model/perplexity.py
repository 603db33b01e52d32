"""Perplexity, and KL divergence from a reference model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# Log-probabilities are taken this many at a time, so that they stay in cache.
_SLAB_VALUES = 1 << 21


class Score(NamedTuple):
    """Means over every token but each window's first. `kl` is KL(reference || model), in nats."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None

    def __str__(self) -> str:
        lines = [f"perplexity: {self.perplexity:.2f} over {self.tokens} tokens"]
        if self.kl is not None:
            lines.append(f"reference perplexity: {self.reference_perplexity:.2f}")
            lines.append(f"KL from the reference: {self.kl:.4f} nats per token")
        return "\n".join(lines)


@torch.no_grad()
def logits_of(model: Any, windows: Iterable[Tensor]) -> Iterator[Tensor]:
    """`[length, vocabulary]` for each window of a transformers model, computed as they are asked for."""
    for window in windows:
        yield model(window[None].to(model.device), use_cache=False).logits[0]


def score(
    windows: Sequence[Tensor], logits: Iterable[Tensor], reference: Iterable[Tensor] | None = None
) -> Score:
    """Score each window's logits against its own next tokens."""
    sums = torch.zeros(3, dtype=torch.float64)
    references = repeat(None, len(windows)) if reference is None else reference
    for number, (window, ours, theirs) in enumerate(zip(windows, logits, references, strict=True), 1):
        if theirs is not None and theirs.shape != ours.shape:
            raise ValueError(
                f"the model has a vocabulary of {ours.shape[1]} and the reference one of {theirs.shape[1]}: "
                "KL needs the same tokens in both"
            )
        targets, step = window[1:].to(ours.device), max(1, _SLAB_VALUES // ours.shape[1])
        for start in range(0, len(targets), step):
            rows = slice(start, min(start + step, len(targets)))
            sums += _sums(targets[rows], ours[rows], None if theirs is None else theirs[rows]).cpu()
        if sums.isnan().any():
            raise ValueError(f"the logits for window {number} are not finite: try another dtype")
    tokens = sum(len(window) - 1 for window in windows)
    perplexity, reference_perplexity = (sums[:2] / tokens).exp().tolist()
    if reference is None:
        return Score(tokens, perplexity)
    return Score(tokens, perplexity, reference_perplexity, max(0.0, float(sums[2]) / tokens))


def _sums(targets: Tensor, logits: Tensor, reference: Tensor | None) -> Tensor:
    """The model's loss, the reference's, and the divergence."""
    ours = logits.log_softmax(1, torch.float32)
    loss = F.nll_loss(ours, targets, reduction="sum")
    if reference is None:
        return F.pad(loss[None], (0, 2))
    theirs = reference.to(logits.device).log_softmax(1, torch.float32)
    # A token that the reference rules out adds nothing, whatever the model says of it.
    terms = ours.neg_().add_(theirs).mul_(theirs.exp()).masked_fill_(theirs == -math.inf, 0)
    return torch.stack((loss, F.nll_loss(theirs, targets, reduction="sum"), terms.sum()))

"""transformers' loss for causal language models, a few rows at a time.

Its own makes three float32 tensors of the logits' size, which at 2048 tokens outweigh a small packed model
and all its activations, and on a CPU take a sixth of a step.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

# Logits in float32 at a time: few enough for a CPU's cache, and enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 25


def use_lean_loss(model: Any) -> None:
    """A model with any other loss keeps it."""
    if hasattr(model, "generate") and getattr(model, "loss_function", None) is ForCausalLMLoss:
        model.loss_function = causal_loss


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)  # type: ignore[arg-type]
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(logits.device)
    rows = logits.reshape(-1, vocab_size)
    if len(rows) != len(targets):
        raise ValueError(f"the logits are of {len(rows)} tokens, and the labels of {len(targets)}")
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    total = _SummedCrossEntropy.apply(rows, targets, ignore_index)
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


class _SummedCrossEntropy(torch.autograd.Function):
    """Keeps only the logits, which the model's output holds anyway."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.ignored = ignored
        sums = [
            F.cross_entropy(logits[rows].float(), targets[rows], ignore_index=ignored, reduction="sum")
            for rows in _chunks(logits)
        ]
        return torch.stack(sums).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = ctx.saved_tensors
        counts = (targets != ctx.ignored)[:, None]
        weights, columns = torch.where(counts, grad, 0), torch.where(counts, targets[:, None], 0)
        result = torch.empty_like(logits)
        for rows in _chunks(logits):
            weighted = logits[rows].softmax(-1, torch.float32) * weights[rows]
            result[rows] = weighted.scatter_add_(1, columns[rows], -weights[rows])
        return result, None, None


def _chunks(logits: Tensor) -> Iterator[slice]:
    step = max(1, (_CPU_CHUNK if logits.is_cpu else _GPU_CHUNK) // logits.shape[1])
    step = max(step, torch.get_num_threads())  # which share out rows
    return (slice(start, start + step) for start in range(0, len(logits), step))

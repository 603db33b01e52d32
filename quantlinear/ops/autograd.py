"""`torch.ops.quantlinear.linear`: the differentiable op, made of the kernel ops.

Calls that need no gradient go straight to `linear_forward`, which keeps Python out of the dispatcher.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantlinear.kernels import Activation
from quantlinear.ops.operands import PROJECTION_SLOTS, WEIGHT_SLOTS, Operands, split
from quantlinear.ops.registry import LINEAR_SCHEMA, library

_ops = torch.ops.quantlinear


class _Linear(torch.autograd.Function):
    """Keeps the packed tensors for backward, and x only where a LoRA factor needs it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, formats: Sequence[int], lora_scales: Sequence[float], *operands: Tensor | None
    ) -> tuple[Tensor, ...]:
        runs = split(operands, len(formats), PROJECTION_SLOTS)
        trains_lora = any(factor is not None and factor.requires_grad for run in runs for factor in run[-2:])
        ctx.save_for_backward(x if trains_lora else None, *operands)
        ctx.formats, ctx.lora_scales = formats, lora_scales
        return tuple(_ops.linear_forward.default(x, operands, formats, lora_scales, Activation.NONE))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *operands = ctx.saved_tensors
        runs = split(operands, len(grads), PROJECTION_SLOTS)
        needs = split(ctx.needs_input_grad[3:], len(grads), PROJECTION_SLOTS)
        grad_x = None
        if ctx.needs_input_grad[0]:
            weights = [tensor for run in runs for tensor in run[:WEIGHT_SLOTS]]
            grad_x = _Transposed.apply(ctx.formats, weights, *grads)
        grad_operands: list[Tensor | None] = []
        for grad, run, need, scale in zip(grads, runs, needs, ctx.lora_scales, strict=True):
            bias, lora_a, lora_b = run[WEIGHT_SLOTS:]
            needs_bias, needs_a, needs_b = need[WEIGHT_SLOTS:]
            rows = grad.reshape(-1, grad.shape[-1])
            grad_bias = rows.sum(0, dtype=torch.float32).to(bias.dtype) if needs_bias else None
            grad_a = grad_b = None
            if lora_a is not None:
                rows = rows.to(lora_a.dtype)
                grad_hidden = rows @ lora_b.to(rows.dtype) * scale
                if grad_x is not None:
                    grad_x = (grad_x + (grad_hidden @ lora_a).view(grad_x.shape)).to(grad.dtype)
                if needs_a or needs_b:
                    inputs = x.reshape(-1, x.shape[-1]).to(rows.dtype)
                    grad_a = grad_hidden.T @ inputs if needs_a else None
                    grad_b = rows.T @ (inputs @ lora_a.T * scale) if needs_b else None
            grad_operands += [*[None] * WEIGHT_SLOTS, grad_bias, grad_a, grad_b]
        return grad_x, None, None, *grad_operands


class _Transposed(torch.autograd.Function):
    """dX as a function of dY. Its own derivative is the forward op, so gradients of any order work."""

    @staticmethod
    def forward(ctx: Any, formats: Sequence[int], weights: Operands, *grads: Tensor) -> Tensor:
        ctx.formats, ctx.weights = formats, weights
        return _ops.linear_backward.default(grads, weights, formats)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        runs = split(ctx.weights, len(ctx.formats), WEIGHT_SLOTS)
        operands = [tensor for run in runs for tensor in (*run, None, None, None)]
        return None, None, *_Linear.apply(grad, ctx.formats, [1.0] * len(runs), *operands)


def needs_gradient(x: Tensor, operands: Operands) -> bool:
    if not torch.is_grad_enabled():
        return False
    return x.requires_grad or any(tensor is not None and tensor.requires_grad for tensor in operands)


def _linear(
    x: Tensor, operands: Operands, formats: Sequence[int], lora_scales: Sequence[float], activation: int
) -> list[Tensor]:
    if not needs_gradient(x, operands):
        return _ops.linear_forward.default(x, operands, formats, lora_scales, activation)
    outputs = _Linear.apply(x, formats, lora_scales, *operands)
    if activation == Activation.NONE:
        return list(outputs)
    # The activation's derivative needs gate and up themselves, so it stays outside the kernel.
    gate, up = outputs
    return [Activation(activation).apply(gate) * up]


library.define("linear" + LINEAR_SCHEMA, tags=torch.Tag.pt2_compliant_tag)
library.impl("linear", _linear, "CompositeImplicitAutograd")

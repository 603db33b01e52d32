"""`torch.ops.quantlinear.linear`: the differentiable op, made of the kernel ops.

Calls that need no gradient go straight to `linear_forward`, which keeps Python out of the dispatcher.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlinear.kernels import Activation
from quantlinear.kernels.call import gpu_of
from quantlinear.kernels.dense import has_float32_results, product
from quantlinear.ops.operands import PROJECTION_SLOTS, WEIGHT_SLOTS, Operands, split
from quantlinear.ops.registry import LINEAR_SCHEMA, library

_ops = torch.ops.quantlinear
_BIAS, _A, _B = range(WEIGHT_SLOTS, PROJECTION_SLOTS)
_CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


class _Linear(torch.autograd.Function):
    """Keeps the packed tensors for backward, and x only where a LoRA factor needs it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, formats: Sequence[int], lora_scales: Sequence[float], defer: bool, *operands: Any
    ) -> tuple[Tensor, ...]:
        runs = split(operands, len(formats), PROJECTION_SLOTS)
        trains_lora = any(factor is not None and factor.requires_grad for run in runs for factor in run[_A:])
        ctx.save_for_backward(x if trains_lora else None, *operands)
        ctx.formats, ctx.lora_scales, ctx.cpu_bfloat16 = formats, lora_scales, _autocasts_natively(x)
        if defer:  # a result with the right shape and no memory, for `_Deferred` to replace
            return (x.new_empty_strided((*x.shape[:-1], len(operands[0])), (0,) * x.dim()),)
        return tuple(_ops.linear_forward.default(x, operands, formats, lora_scales, Activation.NONE))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *operands = ctx.saved_tensors
        runs = split(operands, len(grads), PROJECTION_SLOTS)
        needs = split(ctx.needs_input_grad[4:], len(grads), PROJECTION_SLOTS)
        grad_x = None
        if ctx.needs_input_grad[0]:
            weights = [tensor for run in runs for tensor in run[:WEIGHT_SLOTS]]
            grad_x = _Transposed.apply(ctx.formats, weights, *grads)
        grad_operands: list[Tensor | None] = [None] * len(operands)
        rows = [grad.reshape(-1, grad.shape[-1]) for grad in grads]
        for index, (run, need) in enumerate(zip(runs, needs, strict=True)):
            if need[_BIAS]:
                total = rows[index].sum(0, dtype=torch.float32)
                grad_operands[index * PROJECTION_SLOTS + _BIAS] = total.to(run[_BIAS].dtype)
        if adapted := [index for index, run in enumerate(runs) if run[_A] is not None]:
            loras = [_Lora(rows[i], runs[i][_A], runs[i][_B], ctx.lora_scales[i]) for i in adapted]
            with torch._C._DisableAutocast():
                grad_x, grad_factors = _lora_backward(x, grad_x, loras, ctx.cpu_bfloat16)
            for index, pair in zip(adapted, grad_factors, strict=False):
                grad_operands[index * PROJECTION_SLOTS + _A : (index + 1) * PROJECTION_SLOTS] = pair
        return grad_x, None, None, None, *grad_operands


class _Deferred(torch.autograd.Function):
    """Computes the result of a `_Linear` that has only saved its tensors.

    Checkpointing stops recomputing a block at the last tensor that is saved, and a Function saves after it
    has run. Saving first spares the block's last layer, the MLP's down projection, its second run.
    """

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        return _ops.linear_forward.default(*arguments)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Lora(NamedTuple):
    grad: Tensor  # of the projection's result, as a matrix
    a: Tensor
    b: Tensor
    scale: float


def _lora_backward(
    x: Tensor | None, grad_x: Tensor | None, loras: Sequence[_Lora], cpu_bfloat16: bool
) -> tuple[Tensor | None, list[tuple[Tensor, Tensor]]]:
    """dX with the adapters' share added and, if x was kept, the gradient of each A and B.

    The A factors are stacked, so that x and dX are each passed over once for a whole group.
    """
    dtype = loras[0].grad.dtype
    factors = [factor for lora in loras for factor in (lora.a, lora.b)]
    # A product with a float32 result has no derivative of its own, and CPUs have none: there the sums are
    # float32 and the results are rounded, as PEFT's are under autocast.
    multiply = torch.mm if cpu_bfloat16 else product
    on_tensor_cores = _has_tensor_cores(factors[0]) and all(factor.dtype == dtype for factor in factors)
    if not cpu_bfloat16 and (torch.is_grad_enabled() or not on_tensor_cores):
        dtype = torch.float32
    ranks = [len(lora.a) for lora in loras]
    stacked = _joined([lora.a.to(dtype) for lora in loras], 0)
    inputs = None if x is None else x.reshape(-1, x.shape[-1]).to(dtype)
    hidden = None if inputs is None else multiply(inputs, stacked.T).to(dtype).split(ranks, 1)
    grads_hidden, grads_b = [], []
    for index, (grad, _, b, scale) in enumerate(loras):
        grad = grad.to(dtype)
        grads_hidden.append(multiply(grad, b.to(dtype)) * scale)
        if hidden is not None:
            grads_b.append(multiply(grad.T, hidden[index]) * scale)
    grad_hidden = _joined(grads_hidden, 1).to(dtype)
    if grad_x is not None:
        total = grad_x.reshape(-1, grad_x.shape[-1]).to(dtype).addmm_(grad_hidden, stacked)
        grad_x = total.to(grad_x.dtype).view(grad_x.shape)
    if inputs is None:
        return grad_x, []
    # Autograd rounds these to the factors' dtypes.
    return grad_x, list(zip(multiply(grad_hidden.T, inputs).split(ranks), grads_b, strict=True))


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _autocasts_natively(x: Tensor) -> bool:
    """Whether autocast has asked for bfloat16 on a CPU that multiplies it faster than float32."""
    return _CPU_HAS_BFLOAT16 and x.is_cpu and x.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")


def _has_tensor_cores(tensor: Tensor) -> bool:
    return tensor.is_cuda and has_float32_results(gpu_of(tensor.device))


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
        return None, None, *_Linear.apply(grad, ctx.formats, [1.0] * len(runs), False, *operands)


def _may_be_checkpointed() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def needs_gradient(x: Tensor, operands: Operands) -> bool:
    if not torch.is_grad_enabled():
        return False
    return x.requires_grad or any(tensor is not None and tensor.requires_grad for tensor in operands)


def _linear(
    x: Tensor, operands: Operands, formats: Sequence[int], lora_scales: Sequence[float], activation: int
) -> list[Tensor]:
    if not needs_gradient(x, operands):
        return _ops.linear_forward.default(x, operands, formats, lora_scales, activation)
    if _has_tensor_cores(x) and torch.is_autocast_enabled("cuda"):
        # As autocast does to PEFT's factors. In float32, they would cost more than the packed product.
        operands = [
            tensor.to(x.dtype) if tensor is not None and slot % PROJECTION_SLOTS >= _A else tensor
            for slot, tensor in enumerate(operands)
        ]
    defer = len(formats) == 1 and not activation and _may_be_checkpointed()
    outputs = _Linear.apply(x, formats, lora_scales, defer, *operands)
    if defer:
        return [_Deferred.apply(outputs[0], (x, operands, formats, lora_scales, activation))]
    if activation == Activation.NONE:
        return list(outputs)
    # The activation's derivative needs gate and up themselves, so it stays outside the kernel.
    gate, up = outputs
    return [Activation(activation).apply(gate) * up]


library.define("linear" + LINEAR_SCHEMA, tags=torch.Tag.pt2_compliant_tag)
library.impl("linear", _linear, "CompositeImplicitAutograd")

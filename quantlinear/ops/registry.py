"""The kernel ops: their schemas, their shapes, and the way from each to a Python back end.

The native extension registers its own CPU implementations of these, with the same checks.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from quantlinear import kernels
from quantlinear.kernels import Activation, Backend, cpu
from quantlinear.ops.operands import Operands, check_activations, read_projections, read_weights
from quantlinear.weight import FLOAT_DTYPES

LINEAR_SCHEMA = (
    "(Tensor x, Tensor?[] operands, int[] formats, float[] lora_scales, int activation) -> Tensor[]"
)

library = torch.library.Library("quantlinear", "DEF")
_unsafe_view = torch.ops.aten._unsafe_view.default


def _is_abstract(tensor: Tensor) -> bool:
    """Whether only the result's shape is wanted: on the meta device, or while tracing."""
    return tensor.untyped_storage().device.type == "meta"


def _forward(
    x: Tensor, operands: Operands, formats: Sequence[int], lora_scales: Sequence[float], activation: int
) -> list[Tensor]:
    if results := kernels.replay.run(x, operands, formats, lora_scales, activation):
        return results
    projections = read_projections(x, operands, formats, lora_scales, activation)
    leading = x.shape[:-1]
    shapes = [(*leading, p.weight.format.out_features) for p in projections[: 1 if activation else None]]
    if _is_abstract(x) or x.numel() == 0:
        return [x.new_empty(shape) for shape in shapes]
    outputs = kernels.backend_for(x.device).forward(_as_matrix(x), projections, Activation(activation))
    return [_reshaped(y, shape) for y, shape in zip(outputs, shapes, strict=True)]


def _single(x: Tensor, *arguments: Any) -> Tensor:
    *operands, format = arguments
    return _forward(x, (*operands, None, None), (format,), (1.0,), Activation.NONE)[0]


def _backward(grads: Sequence[Tensor], operands: Operands, formats: Sequence[int]) -> Tensor:
    weights = read_weights(operands, formats)
    if len(grads) != len(weights):
        raise ValueError(f"expected {len(weights)} gradients, got {len(grads)}")
    first, in_features = grads[0], weights[0].format.in_features
    for grad, weight in zip(grads, weights, strict=True):
        check_activations("grad", grad, weight, weight.format.out_features)
        if (grad.shape[:-1], grad.dtype, grad.device) != (first.shape[:-1], first.dtype, first.device):
            raise ValueError(
                f"gradients must agree in all but their last axis, got {list(first.shape)} {first.dtype} on "
                f"{first.device} and {list(grad.shape)} {grad.dtype} on {grad.device}"
            )
        if weight.format.in_features != in_features:
            raise ValueError(
                f"weights must share their inputs, got {in_features} and {weight.format.in_features}"
            )
    shape = (*first.shape[:-1], in_features)
    if _is_abstract(first) or first.numel() == 0:
        return first.new_empty(shape)
    return _reshaped(kernels.backend_for(first.device).backward([*map(_as_matrix, grads)], weights), shape)


def _dequantize(operands: Operands, format: int, dtype: torch.dtype) -> Tensor:
    (weight,) = read_weights(operands, [format])
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be float16, bfloat16 or float32, got {dtype}")
    if _is_abstract(weight.qweight):
        return weight.qweight.new_empty(weight.format.out_features, weight.format.in_features, dtype=dtype)
    return kernels.backend_for(weight.device).dequantize(weight, dtype)


def _as_matrix(values: Tensor) -> Tensor:
    return (values if values.dim() == 2 else values.reshape(-1, values.shape[-1])).contiguous()


def _reshaped(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    # Autograd forbids in-place changes to an op's output if that is a view.
    return matrix if matrix.shape == shape else _unsafe_view(matrix, shape)


_KERNEL_OPS: dict[str, tuple[str, Callable[..., object]]] = {
    "linear_forward": (LINEAR_SCHEMA, _forward),
    # The same for one weight. torch takes longer to pass lists than a small layer takes to run.
    "linear_single": (
        "(Tensor x, Tensor qweight, Tensor scales, Tensor? qzeros, Tensor? table, Tensor? columns, "
        "Tensor? bias, int format) -> Tensor",
        _single,
    ),
    "linear_backward": ("(Tensor[] grads, Tensor?[] operands, int[] formats) -> Tensor", _backward),
    "dequantize": ("(Tensor?[] operands, int format, ScalarType dtype) -> Tensor", _dequantize),
}
for _name, (_schema, _function) in _KERNEL_OPS.items():
    library.define(_name + _schema, tags=torch.Tag.pt2_compliant_tag)
    library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"quantlinear::{_name}", _function, lib=library)


@contextmanager
def use_backend(backend: Backend | str) -> Iterator[None]:
    """Send every call in the process to one back end, or to one of `kernels.cpu.paths()`.

    This is for checks and benchmarks. Do not enter or leave it while another thread is in a call.
    """
    if isinstance(backend, str):
        with cpu.forced_path(backend):
            yield
        return
    with kernels.forced(backend), torch.library._scoped_library("quantlinear", "IMPL") as override:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any kernel that replaces another
            for name, (_, function) in _KERNEL_OPS.items():
                override.impl(name, function, "CPU", allow_override=True)
        yield

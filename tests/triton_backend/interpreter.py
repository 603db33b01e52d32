"""Runs the shipped Triton kernels on CPU tensors, in Triton's interpreter with its gaps closed.

The interpreter computes on bfloat16's raw bits, truncates when it converts to it, and checks no bounds. It is
switched on for a block of code rather than by `TRITON_INTERPRET`, so that one process can also compile.
"""

import inspect
import itertools
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from quantlinear import ops
from quantlinear.kernels.call import Gpu
from quantlinear.kernels.triton import backend, plan

_builder = interpreter.interpreter_builder
_one_launch = threading.Lock()  # the interpreter keeps the program's index in a global


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(handle):
    rounded = torch.from_numpy(handle.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _cast(source, dtype, rounding=None):
    if dtype.scalar == tl.bfloat16:
        return _round_to_bfloat16(_widen(source))
    return InterpreterBuilder.cast_impl(_builder, _widen(source), dtype)


def _binary_op(left, right, op):
    result = InterpreterBuilder.binary_op(_builder, _widen(left), _widen(right), op)
    is_bfloat16 = left.dtype.scalar == tl.bfloat16 and result.data.dtype != np.bool_
    return _round_to_bfloat16(result) if is_bfloat16 else result


def _dot(a, b, sums, *_):
    a, b = (_widen(operand).data.astype(np.float32, order="C") for operand in (a, b))
    return TensorHandle(a @ b + sums.data, tl.float32)


class _Memory:
    """The tensors of the running launch. Each access must lie within a single one of them."""

    def __init__(self):
        self.spans = []

    def check(self, pointers, mask):
        used = (
            pointers.data
            if mask.data.all()
            else pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        )
        if used.size:
            low, high = int(used.min()), int(used.max()) + pointers.get_element_ty().primitive_bitwidth // 8
            if not any(start <= low and high <= stop for start, stop in self.spans):
                raise IndexError("a kernel reached outside its tensors")

    def load(self, pointers, mask, *rest):
        self.check(pointers, mask)
        return InterpreterBuilder.create_masked_load(_builder, pointers, mask, *rest)

    def store(self, pointers, values, mask, *rest):
        self.check(pointers, mask)
        return InterpreterBuilder.create_masked_store(_builder, pointers, values, mask, *rest)


_memory = _Memory()


def _tensors(value):
    if isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, torch.Tensor):
        yield value


@cache
def _as_python(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _call(kernel, *args, **kwargs):
    args = [arg.value if isinstance(arg, tl.constexpr) else arg for arg in args]
    return _as_python(kernel.fn)(*args, **kwargs)


def _programs(grid):
    """Last to first: a program that writes into the next one's tile then leaves its mark there."""
    return itertools.product(*(reversed(range(size)) for size in grid))


def _run(kernel, *args, grid, warmup, **options):
    assert len(args) == len(inspect.signature(kernel.fn).parameters)
    grid = (*grid, 1, 1)[:3]
    with _one_launch, np.errstate(all="ignore"):
        _memory.spans = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in _tensors(args)]
        pairs = zip(kernel.params, args, strict=True)
        values = [arg if param.is_constexpr else interpreter._implicit_cvt(arg) for param, arg in pairs]
        _builder.set_grid_dim(*grid)
        for index in _programs(grid):
            _builder.set_grid_idx(*index)
            _call(kernel, *values)


def _poisoned_empty(tensor, *shape, **options):
    """Fresh memory holds NaN, so that an element which no program writes cannot pass for a result."""
    result = torch._C.TensorBase.new_empty(tensor, *shape, **options)
    return result.fill_(torch.nan) if result.is_floating_point() else result


@contextmanager
def standing_in(gpu):
    """Plan for this GPU, whatever device the tensors are on."""
    plan.plan.cache_clear()
    try:
        with mock.patch.object(backend, "gpu_of", lambda device: gpu):
            yield
    finally:
        plan.plan.cache_clear()


@contextmanager
def interpreting(gpu):
    """Launches run in the interpreter, with the tiles that this GPU would get."""
    with ExitStack() as stack:
        stack.enter_context(standing_in(gpu))
        for function in (backend.forward_kernel.fn, tl.max.fn):  # these see `tl` and `tl.core`
            stack.callback(interpreter._patch_lang(function).restore)
        for target, name, replacement in (
            (JITFunction, "run", _run),
            (JITFunction, "__call__", _call),
            (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
            (_builder, "cast_impl", _cast),
            (_builder, "create_fp_to_fp", _cast),
            (_builder, "binary_op", _binary_op),
            (_builder, "create_dot", _dot),
            (_builder, "create_masked_load", _memory.load),
            (_builder, "create_masked_store", _memory.store),
            (torch.Tensor, "new_empty", _poisoned_empty),
        ):
            stack.enter_context(mock.patch.object(target, name, replacement))
        yield


@contextmanager
def last_program_only():
    with (
        mock.patch(f"{__name__}._programs", lambda grid: [tuple(size - 1 for size in grid)]),
        mock.patch.object(torch.Tensor, "new_empty", torch._C.TensorBase.new_empty),
    ):
        yield


def _fitted_tile(gpu, call, layout):
    def fit(size, limit):
        return min(max(triton.next_power_of_2(size), 32), limit)

    outputs = max(format.out_features for format in call.formats)
    return plan.Tile(
        fit(call.rows, 1024) if call.rows > 16 else 16, fit(outputs, 256), fit(call.formats[0].width, 1024)
    )


@contextmanager
def quick_backend():
    """The op on the Triton kernels, with tiles as large as the call: the interpreter's cost is per step."""
    large = {
        "tile_for": _fitted_tile,
        "DEQUANTIZE_TILE": plan.Tile(0, 128, 512),
        "GATHER_TILE": plan.Tile(256, 0, 512),
        "FINISH_TILE": plan.Tile(256, 256, 0),
        "HIDDEN_TILE": plan.Tile(128, 64, 512),
        "HIDDEN_ROWS": 1,
    }
    with mock.patch.multiple(plan, **large), interpreting(Gpu("cuda", 90, 1)), ops.use_backend(backend):
        yield

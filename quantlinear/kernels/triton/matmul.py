"""The kernels that read packed weights: the product, its transpose, and the dense matrix itself."""

import triton
import triton.language as tl

from quantlinear.kernels.triton.arguments import locate, own_steps, pick, pick_weight, split_program
from quantlinear.kernels.triton.decode import (
    cell_groups,
    float16_gain,
    load_columns,
    load_integers,
    load_magnitudes,
    load_weights,
)
from quantlinear.kernels.triton.epilogue import dot, finish, store_part


@triton.jit
def _columns(weight, step, width, features, GATHER: tl.constexpr, BLOCK_K: tl.constexpr):
    position = step * BLOCK_K + tl.arange(0, BLOCK_K)
    if GATHER:
        return load_columns(weight, position, width, features)
    else:
        return position, position < features


@triton.jit
def _load_inputs(x, weight, m, step, rows, width, features, GATHER: tl.constexpr, BLOCK_K: tl.constexpr):
    """x for one step, as `[positions, rows]`, with zeros against padding."""
    column, used = _columns(weight, step, width, features, GATHER, BLOCK_K)
    return tl.load(x + m[None, :] * features + column[:, None], used[:, None] & (m < rows)[None, :], other=0)


@triton.jit
def _block_gain(weight, n, first, last, width, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr):
    """`float16_gain` for the rows n over the steps `first .. last`."""
    SIZE: tl.constexpr = LAYOUT.group_size if LAYOUT.group_size else 1 << 30
    magnitudes = tl.zeros((n.shape[0], 16), tl.float32)
    for group in range(first * BLOCK_K // SIZE, tl.cdiv(last * BLOCK_K, SIZE), 16):
        magnitudes = tl.maximum(
            magnitudes, load_magnitudes(weight, n, group + tl.arange(0, 16), width, LAYOUT)
        )
    return float16_gain(tl.max(magnitudes))


@triton.jit
def _accumulate(sums, inputs, weight, n, step, width, gain, LAYOUT: tl.constexpr, SCALE_AFTER: tl.constexpr):
    if SCALE_AFTER:
        integers, scale = load_integers(weight, n, step, width, LAYOUT, inputs.shape[0], inputs.dtype)
        return sums + dot(integers, inputs, tl.zeros(sums.shape, tl.float32)) * scale
    else:
        values = load_weights(weight, n, step, width, gain, LAYOUT, inputs.shape[0])
        rounded = values.to(inputs.dtype)
        if LAYOUT.two_terms and inputs.dtype != tl.float32:
            sums = dot((values - rounded.to(tl.float32)).to(inputs.dtype), inputs, sums)
        return dot(rounded, inputs, sums)


@triton.jit(do_not_specialize=["rows"])
def forward_kernel(
    xs,
    weights,
    results,
    sizes,
    addends,
    hidden,
    rows,
    features,
    width,
    LAYOUT: tl.constexpr,
    GATHER: tl.constexpr,
    SCALE_AFTER: tl.constexpr,
    FINISH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`results[i] = xs[i] @ weights[i].T`, or without `FINISH` one float32 part of that sum.

    The tile is computed transposed. That makes the weights the operand which tensor cores take from
    registers, and puts the rows, which may be few, on the narrow side. With an activation, a program
    holds the same outputs of both weights.
    """
    DTYPE: tl.constexpr = xs[0].dtype.element_ty
    GAINED: tl.constexpr = DTYPE == tl.float16 and not SCALE_AFTER
    m, block = split_program(rows, BLOCK_M)
    which, n = locate(block, sizes, BLOCK_N)
    x, weight = pick(which, xs), pick_weight(which, weights)
    first, last = own_steps(width, BLOCK_K)
    gain, up_gain = 1.0, 1.0
    if GAINED:
        gain, inverse = _block_gain(weight, n, first, last, width, LAYOUT, BLOCK_K)
        if ACTIVATION:
            up_gain, up_inverse = _block_gain(weights[1], n, first, last, width, LAYOUT, BLOCK_K)

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = sums
    for step in range(first, last):
        inputs = _load_inputs(x, weight, m, step, rows, width, features, GATHER, BLOCK_K)
        sums = _accumulate(sums, inputs, weight, n, step, width, gain, LAYOUT, SCALE_AFTER)
        if ACTIVATION:
            if LAYOUT.permuted:
                inputs = _load_inputs(xs[1], weights[1], m, step, rows, width, features, GATHER, BLOCK_K)
            up = _accumulate(up, inputs, weights[1], n, step, width, up_gain, LAYOUT, SCALE_AFTER)

    if GAINED:
        sums *= inverse
        if ACTIVATION:
            up *= up_inverse
    if FINISH:
        finish(sums, up, which, results, addends, hidden, n, m, weight.outputs, rows, ACTIVATION)
    else:
        store_part(pick(which, results), sums, n, m, weight.outputs, rows)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    grads,
    weights,
    out,
    rows,
    features,
    width,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`out[i, part] = grads[i] @ weights[i]` over one part of the outputs, for the grid's third index i."""
    which = tl.program_id(2)
    grad, weight = pick(which, grads), pick_weight(which, weights)
    DTYPE: tl.constexpr = grad.dtype.element_ty
    m, block = split_program(rows, BLOCK_M)
    first, last = own_steps(weight.outputs, BLOCK_N)
    gain = 1.0
    if DTYPE == tl.float16:
        group = cell_groups(block, LAYOUT, BLOCK_K)
        magnitudes = tl.zeros((4 * BLOCK_N, group.shape[0]), tl.float32)
        for step in range(first, last, 4):
            n = tl.cast(step, tl.int64) * BLOCK_N + tl.arange(0, 4 * BLOCK_N)
            magnitudes = tl.maximum(magnitudes, load_magnitudes(weight, n, group, width, LAYOUT))
        gain, inverse = float16_gain(tl.max(magnitudes))

    sums = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for step in range(first, last):
        n = tl.cast(step, tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
        inside = (m < rows)[:, None] & (n < weight.outputs)[None, :]
        gradients = tl.load(grad + m[:, None] * weight.outputs + n[None, :], inside, other=0)
        sums = dot(gradients, load_weights(weight, n, block, width, gain, LAYOUT, BLOCK_K).to(DTYPE), sums)

    if DTYPE == tl.float16:
        sums *= inverse
    row = (which * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * rows + m
    _store_columns(out, sums, weight, row, m < rows, block, width, features, LAYOUT)


@triton.jit
def dequantize_kernel(
    weight, out, features, width, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    steps = tl.cdiv(width, BLOCK_K)
    n = (tl.program_id(0) // steps).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    step = tl.program_id(0) % steps
    values = load_weights(weight, n, step, width, 1.0, LAYOUT, BLOCK_K)
    _store_columns(out, values, weight, n, n < weight.outputs, step, width, features, LAYOUT)


@triton.jit
def _store_columns(out, values, weight, row, row_used, step, width, features, LAYOUT: tl.constexpr):
    """Store one step's positions in their original columns."""
    column, used = _columns(weight, step, width, features, LAYOUT.permuted, values.shape[1])
    pointers = out + row[:, None] * features + column[None, :]
    tl.store(pointers, values.to(out.dtype.element_ty), row_used[:, None] & used[None, :])


@triton.jit(do_not_specialize=["rows"])
def gather_kernel(x, weights, results, rows, features, width, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr):
    """`results[i]` is x in the stored order of `weights[i]`, for the grid's third index i."""
    which = tl.program_id(2)
    m, step = split_program(rows, BLOCK_M)
    inputs = _load_inputs(x, pick_weight(which, weights), m, step, rows, width, features, True, BLOCK_K)
    store_part(pick(which, results), inputs, step * BLOCK_K + tl.arange(0, BLOCK_K), m, width, rows)

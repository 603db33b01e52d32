"""Packed codes to weights, for every format and every kernel.

A tile is the rows `n` (64-bit) by the stored positions of one step, `step * BLOCK_K ..`. It is cut into
cells, the longest power-of-two runs that no group boundary crosses, and statistics are loaded once a cell.

Rows past the weight's end repeat its last row, and positions past a row's end decode to finite values. The
caller meets both with zeros or masks.
"""

import triton
import triton.language as tl

from quantlinear.weight import Offsets

_SYMMETRIC = tl.constexpr(int(Offsets.SYMMETRIC))
_ZERO_POINT = tl.constexpr(int(Offsets.ZERO_POINT))
_FLOAT = tl.constexpr(int(Offsets.FLOAT))
_CODED = tl.constexpr(int(Offsets.CODED))


@triton.jit
def load_weights(weight, n, step, width, gain, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr):
    """The tile as float32, times `gain`."""
    group = cell_groups(step, LAYOUT, BLOCK_K)
    scale, zero, offset = _load_statistics(weight, n, group, width, LAYOUT)
    codes = _load_codes(weight, n, step, width, LAYOUT.bits, BLOCK_K)
    if LAYOUT.has_table:
        values = tl.load(weight.table + codes.to(tl.int32)).to(tl.float32, bitcast=True)
    else:
        values = _minus_zero(codes, _spread(zero, BLOCK_K), tl.float32)
    values *= _spread(scale * gain, BLOCK_K)
    if LAYOUT.offsets >= _FLOAT:
        values -= _spread(offset * gain, BLOCK_K)
    return values


@triton.jit
def load_integers(weight, n, step, width, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr):
    """A tile that lies in one group: `code - zero`, which every dtype holds exactly, and each row's scale."""
    scale, zero, _ = _load_statistics(weight, n, cell_groups(step, LAYOUT, BLOCK_K), width, LAYOUT)
    codes = _load_codes(weight, n, step, width, LAYOUT.bits, BLOCK_K)
    if DTYPE == tl.bfloat16 and LAYOUT.bits == 8:
        return _minus_zero(codes, zero, tl.float32).to(DTYPE), scale
    else:
        return _minus_zero(codes, zero, DTYPE), scale


@triton.jit
def load_columns(weight, position, width, features):
    """The input column that each stored position holds, and whether it holds one."""
    column = tl.load(weight.columns + position, position < width, other=-1)
    return column, (column >= 0) & (column < features)


@triton.jit
def cell_groups(step, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr):
    SIZE: tl.constexpr = LAYOUT.group_size
    if SIZE == 0:
        return tl.zeros((1,), tl.int32)
    else:
        CELL: tl.constexpr = BLOCK_K if SIZE % BLOCK_K == 0 else SIZE & -SIZE
        return (step * BLOCK_K + tl.arange(0, BLOCK_K // CELL) * CELL) // SIZE


@triton.jit
def load_magnitudes(weight, n, group, width, LAYOUT: tl.constexpr):
    """For `[n, group]`, a size that no weight there exceeds 257 times."""
    scale, _, offset = _load_statistics(weight, n, group, width, LAYOUT)
    if LAYOUT.has_table:
        scale *= tl.max(tl.abs(tl.load(weight.table + tl.arange(0, 16)).to(tl.float32, bitcast=True)))
    return tl.maximum(tl.abs(scale), tl.abs(offset))


@triton.jit
def float16_gain(magnitude):
    """The power of two that brings a magnitude to between 32 and 64, and its inverse.

    Float16 would flush very small weights and overflow on very large ones. With this gain it does neither,
    and since nothing is rounded on the way in or out, the result is otherwise the same.
    """
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 8) - 5
    gain, inverse = (254 - exponent) << 23, exponent << 23
    return gain.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)


@triton.jit
def _load_statistics(weight, n, group, width, LAYOUT: tl.constexpr):
    """`(scale, zero, offset)` for `[n, group]`, in the one form `scale * (level - zero) - offset`."""
    groups = 1 if LAYOUT.group_size == 0 else tl.cdiv(width, LAYOUT.group_size)
    n, group = tl.minimum(n, weight.outputs - 1), tl.minimum(group, groups - 1)
    if group.shape[0] > 1:
        n, group = n[:, None], group[None, :]
    index = n * groups + group
    zero = tl.full(index.shape, 1 << LAYOUT.bits - 1 if LAYOUT.offsets == _SYMMETRIC else 0, tl.uint8)
    offset = tl.zeros(index.shape, tl.float32)
    if LAYOUT.offsets == _CODED:
        pair = tl.load(weight.scales + index)
        shared = weight.qzeros + (n // LAYOUT.shared_rows * groups + group) * 4
        scale = ((pair >> 4).to(tl.float32) - _load_float(shared, LAYOUT)) * _load_float(shared + 1, LAYOUT)
        offset = (pair & 15).to(tl.float32) - _load_float(shared + 2, LAYOUT)
        offset *= _load_float(shared + 3, LAYOUT)
    else:
        scale = _load_float(weight.scales + index, LAYOUT)
        if LAYOUT.offsets == _ZERO_POINT:
            zero = tl.load(weight.qzeros + index)
        elif LAYOUT.offsets == _FLOAT:
            offset = _load_float(weight.qzeros + index, LAYOUT)
    if len(index.shape) == 1:
        # Loaded as a column, these would impose their layout on the tile and send it through shared memory.
        scale, zero, offset = scale[:, None], zero[:, None], offset[:, None]
    return scale, zero, offset


@triton.jit
def _load_float(pointer, LAYOUT: tl.constexpr):
    pattern = tl.load(pointer)
    if pattern.dtype == tl.int32:
        return pattern.to(tl.float32, bitcast=True)
    else:
        return pattern.to(tl.bfloat16 if LAYOUT.bfloat16_statistics else tl.float16, bitcast=True).to(
            tl.float32
        )


@triton.jit
def _load_codes(weight, n, step, width, BITS: tl.constexpr, BLOCK_K: tl.constexpr):
    # The pitch is written as a product, so the compiler sees that rows are aligned and loads them wide.
    UNIT: tl.constexpr = 64 if BITS == 2 else 32
    pitch = width // UNIT * (UNIT * BITS // 32)
    row = weight.qweight + tl.minimum(n, weight.outputs - 1)[:, None] * pitch
    if BITS == 3:
        # Three words hold four runs of eight codes.
        word = 3 * (step * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32))[None, :]
        a = tl.load(row + word, word < pitch, other=0).to(tl.uint32, bitcast=True)
        b = tl.load(row + word + 1, word < pitch, other=0).to(tl.uint32, bitcast=True)
        c = tl.load(row + word + 2, word < pitch, other=0).to(tl.uint32, bitcast=True)
        runs = tl.join(tl.join(a, b >> 16 | c << 16), tl.join(a >> 24 | b << 8, c >> 8))
        codes = _fields(tl.reshape(runs, (n.shape[0], BLOCK_K // 8)), BITS, 0, 1, 8)
    else:
        # Typed as bytes, the words reach each thread already in the order that the tensor cores take.
        byte = step * (BLOCK_K * BITS // 8) + tl.arange(0, BLOCK_K * BITS // 8)[None, :]
        packed = tl.load(row.to(tl.pointer_type(tl.uint8)) + byte, byte < 4 * pitch, other=0)
        codes = _fields(packed, BITS, 0, 1, 8 // BITS)
    return tl.reshape(codes, (n.shape[0], BLOCK_K))


@triton.jit
def _fields(packed, BITS: tl.constexpr, FIRST: tl.constexpr, STRIDE: tl.constexpr, COUNT: tl.constexpr):
    """Fields `FIRST, FIRST + STRIDE, ..` of each integer, along new axes.

    Joins keep an integer's fields in one thread. A broadcast shift would take over twice the instructions.
    """
    if STRIDE == COUNT:
        return packed >> BITS * FIRST & (1 << BITS) - 1
    else:
        even = _fields(packed, BITS, FIRST, 2 * STRIDE, COUNT)
        return tl.join(even, _fields(packed, BITS, FIRST + STRIDE, 2 * STRIDE, COUNT))


@triton.jit
def _minus_zero(codes, zero, DTYPE: tl.constexpr):
    """`codes - zero` with no slow conversion: both become the low bits of a float that counts in ones."""
    INTEGER: tl.constexpr = tl.int32 if DTYPE == tl.float32 else tl.int16
    ONES: tl.constexpr = 0x4B000000 if DTYPE == tl.float32 else 0x6400 if DTYPE == tl.float16 else 0x4300
    minuend, subtrahend = codes.to(INTEGER) | ONES, zero.to(INTEGER) | ONES
    return minuend.to(DTYPE, bitcast=True) - subtrahend.to(DTYPE, bitcast=True)


@triton.jit
def _spread(cells, BLOCK_K: tl.constexpr):
    """One value a cell, as something that broadcasts against the tile."""
    if cells.shape[1] == 1:
        return cells
    else:
        runs = tl.broadcast_to(cells[:, :, None], (cells.shape[0], cells.shape[1], BLOCK_K // cells.shape[1]))
        return tl.reshape(runs, (cells.shape[0], BLOCK_K))

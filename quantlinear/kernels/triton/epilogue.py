"""What follows the product: LoRA, the bias and the gated activation, on float32 sums `[outputs, rows]`."""

import triton
import triton.language as tl

from quantlinear.kernels.interface import Activation
from quantlinear.kernels.triton.arguments import locate, own_steps, pick, split_program

_SILU = tl.constexpr(int(Activation.SILU))
_GELU = tl.constexpr(int(Activation.GELU))


@triton.jit
def dot(a, b, sums):
    # Unasked, Triton would round float32 operands to TF32.
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def _wide_dot(a, b, sums, DTYPE: tl.constexpr):
    """A product of float32 operands, as exact as a result in `DTYPE` needs.

    For a 16-bit result, each operand is two bfloat16 terms: 16 bits and float32's range, on tensor cores.
    """
    if DTYPE == tl.float32:
        return dot(a, b, sums)
    else:
        a_high, b_high = a.to(tl.bfloat16), b.to(tl.bfloat16)
        a_low, b_low = (
            (a - a_high.to(tl.float32)).to(tl.bfloat16),
            (b - b_high.to(tl.float32)).to(tl.bfloat16),
        )
        return dot(a_high, b_high, dot(a_high, b_low, dot(a_low, b_high, sums)))


@triton.jit(do_not_specialize=["rows"])
def hidden_kernel(
    x,
    factors,
    hidden,
    rows,
    features,
    ranks,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`hidden[part] = x @ A.T` over one part of K, with every factor's ranks side by side."""
    m, block = split_program(rows, BLOCK_M)
    r = block * BLOCK_R + tl.arange(0, BLOCK_R)
    sums = tl.zeros((BLOCK_R, BLOCK_M), tl.float32)
    first, last = own_steps(features, BLOCK_K)
    for step in range(first, last):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)
        a = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
        for i in tl.static_range(len(factors)):
            own = (r - factors[i].first_rank).to(tl.int64)[:, None]
            inside = (own >= 0) & (own < factors[i].rank) & (k < features)[None, :]
            a += tl.load(factors[i].lora_a + own * features + k[None, :], inside, other=0).to(tl.float32)
        inside = (m < rows)[None, :] & (k < features)[:, None]
        inputs = tl.load(x + m[None, :] * features + k[:, None], inside, other=0)
        sums = _wide_dot(a, inputs.to(tl.float32), sums, inputs.dtype)
    store_part(hidden, sums, r, m, ranks, rows)


@triton.jit
def store_part(out, sums, n, m, outputs, rows):
    """Write sums to `out[part, m, n]`, rounding them if `out` is the 16-bit result itself."""
    row = tl.program_id(1).to(tl.int64) * rows + m
    inside = (n < outputs)[:, None] & (m < rows)[None, :]
    tl.store(out + row[None, :] * outputs + n[:, None], sums.to(out.dtype.element_ty), inside)


@triton.jit
def _add_parts(parts, count, n, m, used, pitch, rows):
    """The sum of float32 `[count, rows, pitch]`, in one order, so that every run gives the same bits."""
    pointers = parts + m[None, :] * pitch + n[:, None]
    sums = tl.zeros(pointers.shape, tl.float32)
    for _ in tl.range(count, loop_unroll_factor=4):
        sums += tl.load(pointers, used[:, None] & (m < rows)[None, :], other=0)
        pointers += rows.to(tl.int64) * pitch
    return sums


@triton.jit
def _add_terms(sums, addends, hidden, n, m, outputs, rows, DTYPE: tl.constexpr):
    if addends.lora_b is not None:
        for first in range(0, addends.rank, 16):
            r = first + tl.arange(0, 16)
            used = r < addends.rank
            values = _add_parts(
                hidden.parts, hidden.part_count, addends.first_rank + r, m, used, hidden.ranks, rows
            )
            inside = (n < outputs)[:, None] & used[None, :]
            b = tl.load(addends.lora_b + n[:, None] * addends.rank + r[None, :], inside, other=0)
            sums = _wide_dot(b.to(tl.float32), values * addends.lora_scale, sums, DTYPE)
    if addends.bias is not None:
        sums += tl.load(addends.bias + n, n < outputs, other=0).to(tl.float32)[:, None]
    return sums


@triton.jit
def _activate(gate, ACTIVATION: tl.constexpr):
    if ACTIVATION == _SILU:
        return gate / (1 + tl.exp(-gate))
    elif ACTIVATION == _GELU:
        return 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    else:
        # (1 + tanh(t)) / 2 is the logistic function of 2t.
        return gate / (1 + tl.exp(-1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)))


@triton.jit
def finish(sums, up, which, results, addends, hidden, n, m, outputs, rows, ACTIVATION: tl.constexpr):
    """Complete and store projection `which` or, with an activation, the gated product of `sums` and `up`."""
    DTYPE: tl.constexpr = results[0].dtype.element_ty
    if ACTIVATION:
        gate = _add_terms(sums, addends[0], hidden, n, m, outputs, rows, DTYPE)
        sums = _activate(gate, ACTIVATION) * _add_terms(up, addends[1], hidden, n, m, outputs, rows, DTYPE)
    else:
        # Addends may differ in dtype or be absent, so each has code of its own.
        for i in tl.static_range(len(results)):
            if which == i:
                sums = _add_terms(sums, addends[i], hidden, n, m, outputs, rows, DTYPE)
    store_part(pick(which, results), sums, n, m, outputs, rows)


@triton.jit(do_not_specialize=["rows", "count"])
def finish_kernel(
    parts,
    results,
    sizes,
    addends,
    hidden,
    rows,
    count,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """The results of sums that were split: `parts[i]` is float32 `[count, rows, sizes[i]]`."""
    m, block = split_program(rows, BLOCK_M)
    which, n = locate(block, sizes, BLOCK_N)
    outputs = pick(which, sizes)
    sums = _add_parts(pick(which, parts), count, n, m, n < outputs, outputs, rows)
    up = _add_parts(parts[1], count, n, m, n < outputs, outputs, rows) if ACTIVATION else sums
    finish(sums, up, which, results, addends, hidden, n, m, outputs, rows, ACTIVATION)

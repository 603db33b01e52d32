"""The records that the kernels take, and how a program finds its own among a launch's several.

Triton flattens records into plain arguments, and compiles a None away. Triton 3.6 fails on `len` or `is` of
a tuple that holds a None, so kernels only ever take such a record's fields.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Weight(NamedTuple):
    """`PackedWeight`'s tensors. `qweight` stands in for any that is absent, so that all can be picked."""

    qweight: Any
    scales: Any
    qzeros: Any
    table: Any
    columns: Any
    outputs: Any


class Addends(NamedTuple):
    """What is added to one projection's product. Its LoRA has ranks `first_rank ..` of the hidden values."""

    bias: Any = None
    lora_b: Any = None
    lora_scale: Any = None
    first_rank: Any = None
    rank: Any = None


class Factor(NamedTuple):
    lora_a: Any
    first_rank: Any
    rank: Any


class Hidden(NamedTuple):
    """x times every A factor of a call, as float32 `[part_count, rows, ranks]`, yet to be added up."""

    parts: Any
    part_count: Any
    ranks: Any


@triton.jit
def pick(which, values):
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(which == i, values[i], value)
    return value


@triton.jit
def pick_weight(which, weights):
    weight = weights[0]
    for i in tl.static_range(1, len(weights)):
        weight = Weight(
            tl.where(which == i, weights[i].qweight, weight.qweight),
            tl.where(which == i, weights[i].scales, weight.scales),
            tl.where(which == i, weights[i].qzeros, weight.qzeros),
            tl.where(which == i, weights[i].table, weight.table),
            tl.where(which == i, weights[i].columns, weight.columns),
            tl.where(which == i, weights[i].outputs, weight.outputs),
        )
    return weight


@triton.jit
def split_program(rows, BLOCK_M: tl.constexpr):
    """This program's rows, as 64-bit indices, and its block along the other axis.

    Rows vary fastest, so that programs which run together read the same weights.
    """
    row_blocks = tl.cdiv(rows, BLOCK_M)
    first = (tl.program_id(0) % row_blocks).to(tl.int64) * BLOCK_M
    return first + tl.arange(0, BLOCK_M), (tl.program_id(0) // row_blocks).to(tl.int32)


@triton.jit
def locate(block, sizes, BLOCK_N: tl.constexpr):
    """Which of several results, laid end to end in whole blocks, holds a block; and its outputs there."""
    which = block * 0
    for i in tl.static_range(len(sizes) - 1):
        blocks = tl.cdiv(sizes[i], BLOCK_N)
        beyond = (which == i) & (block >= blocks)
        which += beyond.to(tl.int32)
        block -= tl.where(beyond, blocks, 0)
    return which, block.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def own_steps(terms, BLOCK: tl.constexpr):
    """The steps of a sum that fall to this program. The grid's second axis counts the parts."""
    steps = tl.cdiv(terms, BLOCK)
    share = tl.cdiv(steps, tl.num_programs(1))
    first = tl.program_id(1) * share
    return first, tl.minimum(first + share, steps)

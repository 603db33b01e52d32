"""The fixed table of tiles, and the launches that a call becomes. Plain Python: it runs without Triton."""

from functools import lru_cache
from typing import NamedTuple

import torch

from quantlinear.kernels.call import Call, Gpu, rounding_adds_up
from quantlinear.kernels.interface import Activation
from quantlinear.weight import Offsets, WeightFormat


class Tile(NamedTuple):
    """One program's block of `y[rows, outputs] = x[rows, inputs] @ W.T`, or of its transpose."""

    rows: int
    outputs: int
    inputs: int
    warps: int = 4
    stages: int = 3
    residents: int = 1  # programs that keep one processor busy; with fewer, the sum is split


# A call takes the first tile that holds its rows, or else the last. The keys are the operation and the
# activations' bytes. Few rows leave the kernel waiting on memory, so small tiles go deep, many at once.
TILES: dict[tuple[str, int], tuple[Tile, ...]] = {
    ("forward", 2): (Tile(16, 64, 128, 4, 4, 4), Tile(64, 64, 64, 4, 4, 2), Tile(128, 128, 64, 8, 3)),
    ("forward", 4): (Tile(16, 64, 32, 4, 3, 4), Tile(64, 64, 32, 8, 3, 2)),
    ("gated", 2): (Tile(16, 64, 128, 4, 3, 2), Tile(64, 128, 64, 8, 3)),
    ("gated", 4): (Tile(16, 64, 32, 4, 3, 2), Tile(32, 64, 32, 8, 3, 2)),
    ("backward", 2): (Tile(16, 32, 128, 4, 4, 4), Tile(128, 32, 128, 8, 3)),
    ("backward", 4): (Tile(32, 16, 128, 8, 3, 2),),
}
DEQUANTIZE_TILE = Tile(0, 16, 256)
GATHER_TILE = Tile(8, 0, 256)
FINISH_TILE = Tile(16, 64, 0)
HIDDEN_TILE = Tile(16, 64, 32)  # its outputs are LoRA ranks

# A part of a split sum has at least this many terms, or writing it out would cost more than it gains.
SHORTEST_PART = 512
# x times LoRA's A is split so that its parts have this many rows in all for a tile, which reads them back.
HIDDEN_ROWS = 256
# Tiles up to this height gather act-order columns as they go. Taller ones would repeat too much of that work.
GATHER_IN_TILE_ROWS = 16
# Tiles up to this height have registers for a second accumulator, which scaling after the product takes.
SCALE_AFTER_ROWS = 64


class Layout(NamedTuple):
    """The part of a format that is compiled in. Sizes are not, so a model's layers share their kernels."""

    bits: int
    offsets: int
    has_table: bool
    bfloat16_statistics: bool
    group_size: int  # 0 for one group a row
    shared_rows: int
    permuted: bool
    two_terms: bool  # a 16-bit forward product adds what rounding took from each weight


class Launch(NamedTuple):
    members: tuple[int, ...]  # the call's weights that it serves
    layout: Layout
    tile: Tile
    scale_after: bool  # each step lies in one group, so exact integers go into the product
    blocks: int  # along the result's second axis


class Plan(NamedTuple):
    launches: tuple[Launch, ...]
    parts: int  # into which the sum is split
    direct: bool  # the launches write the results, and no float32 parts are left to add up
    hidden_parts: int  # into which the sum of x times LoRA's A is split


def variant(gpu: Gpu, call: Call) -> object:
    """What `choice` needs: the compiled kernels that a call runs. Triton takes every call."""
    if call.operation == "dequantize":
        return DEQUANTIZE_TILE
    launches, _, direct, _ = plan(gpu, call)
    return tuple(launch.tile for launch in launches), direct


@lru_cache(maxsize=4096)
def plan(gpu: Gpu, call: Call) -> Plan:
    """Weights share a launch when nothing but their outputs differ."""
    together: dict[object, list[int]] = {}
    for index, format in enumerate(call.formats):
        together.setdefault((layout_of(format), format.width, format.scale_dtype), []).append(index)
    launches = tuple(_launch(gpu, call, tuple(members)) for members in together.values())

    tile = launches[0].tile
    programs = ceil_div(call.rows, tile.rows) * sum(launch.blocks for launch in launches)
    if call.operation == "forward":
        terms, whole = call.formats[0].in_features, call.activation == Activation.NONE or len(launches) == 1
    else:
        terms, whole = min(format.out_features for format in call.formats), len(call.formats) == 1
    parts = max(1, min(gpu.processors * tile.residents // programs, terms // SHORTEST_PART))
    return Plan(launches, parts, whole and parts == 1, max(1, HIDDEN_ROWS // tile.rows))


def layout_of(format: WeightFormat) -> Layout:
    return Layout(
        format.bits,
        int(format.offsets),
        format.codebook != "int",
        format.scale_dtype == torch.bfloat16,
        0 if format.groups == 1 else format.group_size,
        format.shared_rows,
        format.permuted,
        rounding_adds_up(format),
    )


def tile_for(gpu: Gpu, call: Call, layout: Layout) -> Tile:
    tiles = TILES["gated" if call.activation else call.operation, call.dtype.itemsize]
    tile = next((tile for tile in tiles if call.rows <= tile.rows), tiles[-1])
    if call.operation == "forward" and layout.has_table:
        tile = tile._replace(inputs=32)  # each look-up holds an address in two registers
    elif call.activation and gpu.platform == "cuda" and gpu.capability >= 100:
        tile = tile._replace(inputs=max(tile.inputs // 2, 32))  # the whole step spills on Blackwell
    elif call.operation == "forward" and layout.group_size % 128 == 64:
        tile = tile._replace(inputs=min(tile.inputs, 64))  # keeps a step within one group
    elif call.operation == "backward" and layout.permuted:
        tile = tile._replace(inputs=64)  # each scattered result holds an address in two registers
    return tile._replace(stages=2) if gpu.platform == "hip" else tile  # with 64 KB of shared memory


def hidden_tile(factors: int) -> Tile:
    """Every factor is staged in shared memory of its own, which has room for those of q, k and v."""
    return HIDDEN_TILE if factors <= 3 else HIDDEN_TILE._replace(stages=1)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _launch(gpu: Gpu, call: Call, members: tuple[int, ...]) -> Launch:
    formats = [call.formats[index] for index in members]
    layout = layout_of(formats[0])
    tile = tile_for(gpu, call, layout)
    if call.operation == "backward":
        return Launch(members, layout, tile, False, ceil_div(formats[0].width, tile.inputs) * len(members))
    integers = not layout.has_table and layout.offsets in (Offsets.SYMMETRIC, Offsets.ZERO_POINT)
    scale_after = integers and layout.group_size % tile.inputs == 0 and tile.rows <= SCALE_AFTER_ROWS
    blocks = sum(ceil_div(format.out_features, tile.outputs) for format in formats)
    return Launch(members, layout, tile, scale_after, blocks)

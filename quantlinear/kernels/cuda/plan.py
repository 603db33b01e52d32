"""How a call is cut into launches, blocks and shared memory. Pure: nothing here touches a device.

`configurations` lists every way to run a call, ranked by a model of the hardware. The model's constants come
from data sheets and instruction counts, not from timings.
"""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import groupby, product
from typing import NamedTuple

from quantlinear.kernels.call import Call, Gpu, rounding_adds_up
from quantlinear.kernels.cuda import variants
from quantlinear.kernels.interface import Activation
from quantlinear.weight import WeightFormat

# Up to here these kernels come first. They take more, but decode each weight once for every 64 rows.
FIRST_UP_TO_ROWS = 128
MOST_ROWS = 4096
MOST_SEGMENTS = 4  # weights in one launch
_MOST_SIZE = 1 << 26  # outputs and stored codes of a row, so that the kernels count both in 32 bits
_MOST_ROW_BLOCKS = 65535  # a grid's second axis

_WARP_ROWS = 32
_TABLE_BYTES = 32 << 10
_SLAB_BYTES = 20 << 10  # what a block spends on statistics, unless one stage needs more
_GATHERED_BYTES = 64 << 10
_MOST_GATHERED_ROWS = 8  # for a gather inside the matmul


class Config(NamedTuple):
    tiles: int  # of 8 rows of x, in one block
    row_warps: int  # of 32 outputs each
    k_warps: int
    stages: int  # of the ring of copies: 3 or 4
    splits: int = 1  # blocks along K
    gathers: bool = False  # whether the matmul puts x in stored order itself, rather than a launch before it
    overlaps: bool = False  # programmatic dependent launch, from sm_90. It has never run, so is never chosen.


class Launch(NamedTuple):
    """A matmul launch. After the variant, these are the fields of `Step` and `Schedule` in csrc/cuda."""

    variant: variants.Matmul
    segments: int
    tiles: int
    row_warps: int
    k_warps: int
    splits: int
    finishes: bool
    pregathers: bool
    shared_bytes: int
    stages: int
    split_stages: int
    epoch_stages: int
    span_shift: int
    gathers: bool
    paired: bool
    x_planes: int
    codes_at: int
    x_at: int
    statistics_at: int


def shared_limit(gpu: Gpu) -> int:
    """The most shared memory that one block may have. The system takes 1 KiB more for each block."""
    return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}.get(gpu.capability, 99) << 10


def variant(gpu: Gpu, call: Call) -> Hashable | None:
    """What `choice.Entry` asks for: the kernels of a call, and the routes through them."""
    if gpu.platform != "cuda" or gpu.capability < 80 or call.operation == "backward":
        return None
    if any(max(format.out_features, format.width) > _MOST_SIZE for format in call.formats):
        return None
    if call.operation == "dequantize":
        return "dequantize"
    if call.rows > MOST_ROWS or not all(variants.matmuls(format, call.dtype) for format in call.formats):
        return None
    if sum(_ceil(format.out_features, _WARP_ROWS) for format in call.formats) > _MOST_ROW_BLOCKS:
        return None
    if any(
        rounding_adds_up(f) and variants.matmuls(f, call.dtype)[0].operand == "scaled" for f in call.formats
    ):
        return None
    steps = [step for part in parts(call) for step in launches(gpu, part)]
    return tuple((step.variant, step.finishes, step.gathers) for step in steps)


def parts(call: Call) -> Iterator[Call]:
    """The call in pieces that the launcher takes whole. All but the rarest calls are one piece."""
    for start in range(0, len(call.formats), MOST_SEGMENTS):
        piece = slice(start, start + MOST_SEGMENTS)
        yield call._replace(formats=call.formats[piece], extras=call.extras[piece])


@lru_cache(maxsize=4096)
def launches(gpu: Gpu, call: Call, config: Config | None = None) -> tuple[Launch, ...]:
    """One launch for each run of weights that share their kernels, at its best or in `config`."""
    steps = []
    for run in _runs(call):
        step = _lay_out(gpu, call, run, config or _best(gpu, call._replace(rows=_bucket(call.rows)), run))
        if step is None:
            raise ValueError(f"{config} cannot run the {call} on sm_{gpu.capability}")
        steps.append(step)
    return tuple(steps)


def configurations(gpu: Gpu, call: Call) -> list[Config]:
    """Every configuration that can run a forward call, the expected fastest first."""
    first, *others = _runs(call)
    ranked = _ranked(gpu, call, first)
    return [config for config in ranked if all(_lay_out(gpu, call, run, config) for run in others)]


def _runs(call: Call) -> list[tuple[WeightFormat, ...]]:
    return [tuple(run) for _, run in groupby(call.formats, lambda f: variants.matmuls(f, call.dtype))]


def _ceil(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _needs_gather(run: tuple[WeightFormat, ...]) -> bool:
    return any(format.permuted or format.in_features % 8 for format in run)


def _bucket(rows: int) -> int:
    """Ranking takes milliseconds, so a range of rows shares the configuration of its largest."""
    if rows <= _MOST_GATHERED_ROWS:
        return rows
    return 8 * _ceil(rows, 8) if rows <= 64 else 1 << (rows - 1).bit_length()


@lru_cache(maxsize=4096)
def _best(gpu: Gpu, call: Call, run: tuple[WeightFormat, ...]) -> Config:
    return _ranked(gpu, call, run)[0]


def _ranked(gpu: Gpu, call: Call, run: tuple[WeightFormat, ...]) -> list[Config]:
    # The smallest variant that holds the rows, so that a layer compiles few. 64 rows may not fit a small GPU.
    choices = [option.tiles for option in variants.matmuls(run[0], call.dtype)]
    tiles = next((count for count in choices if 8 * count >= call.rows), choices[-1])
    gathers = (False, True) if _needs_gather(run) and call.rows <= _MOST_GATHERED_ROWS else (False,)
    timed = []
    shapes = (1, 2, 4, 8), (1, 2, 4, 8, 16), (4, 3), (1, 2, 3, 4, 6, 8, 16)
    for config in map(Config._make, product({tiles, min(tiles, 4)}, *shapes, gathers, [False])):
        step = _lay_out(gpu, call, run, config) if config.row_warps * config.k_warps >= 2 else None
        if step is not None and step.splits == config.splits:
            timed.append((_microseconds(gpu, call, run, step), config))
    return [config for _, config in sorted(timed)]


def _lay_out(gpu: Gpu, call: Call, run: tuple[WeightFormat, ...], config: Config) -> Launch | None:
    """The launch, or None if it does not fit. The sizes are those of `MatmulWarp` in csrc/cuda/warp.cuh."""
    tiles, row_warps, k_warps, stages, splits, gathers, overlaps = config
    warps = row_warps * k_warps
    if not 0 < warps <= (16 if tiles <= 2 else 8) or warps & warps - 1 or min(k_warps, splits) < 1:
        return None
    kernel = next((option for option in variants.matmuls(run[0], call.dtype) if option.tiles == tiles), None)
    if kernel is None or stages not in (3, 4) or (overlaps and gpu.capability < 90):
        return None
    all_stages = _ceil(max(format.width for format in run), k_warps * kernel.slice)
    split_stages = _ceil(all_stages, splits)
    splits = _ceil(all_stages, split_stages)  # none may be empty
    gated = call.activation != Activation.NONE
    paired = gated and len(run) == 2 and splits == 1 and row_warps > 1
    x_planes = 2 if paired and _needs_gather(run) else 1
    tokens, span = min(call.rows, 8 * tiles), min(map(variants.span, run))

    codes_bytes = warps * (_WARP_ROWS + 1) * kernel.slice * kernel.bits // 8
    x_bytes = x_planes * k_warps * tokens * (2 * kernel.slice + (64 if kernel.bits == 4 else 16))
    statistics_bytes = warps * kernel.slice // span * (160 if kernel.table else 288)
    # A warp converts four spans at a time, so a shorter epoch would leave lanes idle.
    quad = max(1, 4 * span // kernel.slice)
    epoch_stages = min(split_stages, max(1, _SLAB_BYTES // (statistics_bytes * quad)) * quad)
    if gathers:
        epoch_stages = min(epoch_stages, max(1, _GATHERED_BYTES // x_bytes))
    # With fewer stages than the ring has slots, the last slots are never touched.
    slots = min(stages, split_stages)
    notes_bytes = 256 * warps * (kernel.operand == "raw" and not kernel.table)
    codes_at = notes_bytes + kernel.table * (1 + paired) * _TABLE_BYTES
    x_at = codes_at + slots * codes_bytes
    statistics_at = x_at + (epoch_stages if gathers else slots) * x_bytes
    sums_end = notes_bytes + warps * tokens * 4 * (_WARP_ROWS + 4)
    shared_bytes = max(statistics_at + epoch_stages * statistics_bytes, sums_end)
    if shared_bytes > shared_limit(gpu):
        return None
    finishes, pregathers = splits > 1 or (gated and not paired), _needs_gather(run) and not gathers
    return Launch(
        *(kernel, len(run), tiles, row_warps, k_warps, splits, finishes, pregathers, shared_bytes),
        *(stages, split_stages, epoch_stages, span.bit_length() - 1, gathers, paired, x_planes),
        *(codes_at, x_at, statistics_at),
    )


# An H100's figures, for one processor where it matters. Other GPUs scale well enough to rank alike.
_MEMORY_BYTES_PER_US = 23e3
_L2_BYTES_PER_US = 42e3
_LOADED_LATENCY_US = 1.4
_CYCLES_PER_US = 1750
_MMA_CYCLES = 6.5
_LAUNCH_US = 2.0  # of one more kernel in a graph
_BLOCK_US = 1.2  # before a block's first stage and after its last


def _microseconds(gpu: Gpu, call: Call, run: tuple[WeightFormat, ...], step: Launch) -> float:
    kernel, warps = step.variant, step.row_warps * step.k_warps
    tokens, token_blocks = min(call.rows, 8 * step.tiles), _ceil(call.rows, 8 * step.tiles)
    block_rows = _WARP_ROWS * step.row_warps >> step.paired
    row_blocks = sum(_ceil(format.out_features, block_rows) for format in run) >> step.paired
    blocks = row_blocks * token_blocks * step.splits
    fitting = min(
        (shared_limit(gpu) + 1024) // (step.shared_bytes + 1024), (16 if step.tiles <= 2 else 8) // warps
    )
    busiest = _ceil(blocks, gpu.processors)
    resident, waves = min(fitting, busiest), _ceil(busiest, fitting)
    block_codes = step.split_stages * step.k_warps * kernel.slice

    weight_bytes = sum(format.nbytes for format in run)
    stage_bytes = warps * _WARP_ROWS * kernel.slice * kernel.bits // 8
    in_flight = min(blocks, fitting * gpu.processors) * min(step.stages - 1, step.split_stages) * stage_bytes
    # DRAM serves long runs of a row better than short ones.
    run_bytes = step.k_warps * kernel.slice * kernel.bits // 8
    streaming = weight_bytes / (_MEMORY_BYTES_PER_US * gpu.processors) * (1 + 16 / run_bytes)
    waiting = weight_bytes / in_flight * _LOADED_LATENCY_US
    x_bytes = step.x_planes * block_codes * (2 * tokens + 4 * step.gathers)
    from_l2 = busiest * (x_bytes + step.split_stages * stage_bytes) / _L2_BYTES_PER_US

    products = step.tiles * (1.5 if kernel.operand == "raw" and not kernel.table else 1)
    instructions = {"raw": 9, "centered": 13, "scaled": 24}[kernel.operand] + 5 * step.tiles
    tile_cycles = max(instructions, products * _MMA_CYCLES)
    # Four schedulers share the tiles, and each needs several warps to hide its latencies.
    issuing = busiest * step.row_warps * block_codes / 8 * tile_cycles / 4 * (1 + 4 / (resident * warps))
    gathering = step.gathers * busiest * step.x_planes * block_codes / 32 * (4 + 16 * tokens)
    computing = (issuing + gathering) / _CYCLES_PER_US

    limits = streaming, waiting, from_l2, computing
    total = max(limits) + 0.1 * sum(limits) + waves * _BLOCK_US / resident
    total += issuing / _CYCLES_PER_US / (waves * step.split_stages)  # the last stage overlaps no loads
    if step.finishes:
        partial_bytes = 4 * step.splits * call.rows * sum(format.out_features for format in run)
        total += _LAUNCH_US + 2 * partial_bytes / (_L2_BYTES_PER_US * gpu.processors)
    return total + _LAUNCH_US * (step.pregathers and not any(extras.rank for extras in call.extras))

"""Build a packed weight from codes and statistics. Nothing here rounds a value."""

import math

import numpy as np
import torch
from torch import Tensor

from quantlinear.weight.arrangement import arrange, contiguous_groups
from quantlinear.weight.codes import pack_codes, swap_fields_, unpack_codes
from quantlinear.weight.format import (
    FLOAT_DTYPES,
    TABLES,
    Offsets,
    WeightFormat,
    bit_pattern_dtype,
    check_codebook,
    check_features,
)
from quantlinear.weight.packed import SLAB_WEIGHTS, PackedWeight, check_range, row_slabs

_CACHE_LINE = 64


def from_codes(codes: Tensor, scales: Tensor, *, bits: int, **description: object) -> PackedWeight:
    """Pack integer codes `[out, in]`. The other arguments are those of `from_words`."""
    check_codebook(bits, "int")
    if codes.dim() != 2 or codes.is_floating_point():
        raise ValueError(f"codes must be an integer matrix, got {list(codes.shape)} {codes.dtype}")
    check_features(codes.shape[1], codes.shape[0])
    check_range("codes", codes, 0, (1 << bits) - 1)
    words = pack_codes(codes.to(torch.uint8), bits)
    return from_words(words, scales, bits=bits, in_features=codes.shape[1], **description)  # type: ignore[arg-type]


def from_words(
    words: Tensor,
    scales: Tensor,
    *,
    bits: int,
    in_features: int,
    group_size: int = -1,
    g_idx: Tensor | None = None,
    zero_points: Tensor | None = None,
    offsets: Tensor | None = None,
    coefficients: Tensor | None = None,
    codebook: str = "int",
    table: Tensor | None = None,
) -> PackedWeight:
    """Build a weight from int32 `words` `[out, ceil(in * bits / 32)]`, a bit stream along each row.

    Column k takes the statistics of group `g_idx[k]`, or of `k // group_size` without `g_idx`. `scales` is
    `[out, groups]`. At most one of these goes with it; with none, the weight is symmetric:

    - `zero_points`: integers `[out, groups]`, from 0 to 2^bits.
    - `offsets`: floats `[out, groups]`.
    - `coefficients`: floats `[out / d, groups, 4]`, which decode the two nibbles of a uint8 `scales`.

    `table` replaces the standard levels of a table codebook. The result may share memory with the arguments.
    """
    check_codebook(bits, codebook)
    if words.dim() != 2 or words.dtype != torch.int32:
        raise ValueError(f"packed codes must be an int32 matrix, got {list(words.shape)} {words.dtype}")
    out_features = words.shape[0]
    check_features(in_features, out_features)
    if words.shape[1] != -(-in_features * bits // 32):
        raise ValueError(f"{words.shape[1]} words a row do not hold {in_features} codes of {bits} bits")
    if scales.dim() != 2 or scales.shape[0] != out_features:
        raise ValueError(f"scales must have shape [{out_features}, groups], got {list(scales.shape)}")
    layout = arrange(_checked_groups(g_idx, group_size, in_features, scales.shape[1]), bits)
    kind, scales, qzeros = _stored_statistics(bits, scales, zero_points, offsets, coefficients)
    scale_dtype = scales.dtype if coefficients is None else coefficients.dtype
    shared_rows = 1 if coefficients is None else out_features // len(coefficients)
    permuted = layout.columns is not None
    shape = in_features, out_features, layout.width, bits, layout.group_size
    format = WeightFormat(*shape, codebook, kind, scale_dtype, permuted, shared_rows)

    def stored(statistic: Tensor) -> Tensor:
        if statistic.is_floating_point():
            statistic = statistic.detach().view(bit_pattern_dtype(scale_dtype))
        if layout.source_groups.tolist() != list(range(statistic.shape[1])):
            statistic = statistic.index_select(1, layout.source_groups.to(statistic.device))
        return statistic.to(words.device).flatten(1).contiguous()

    if table is None and codebook != "int":
        table = torch.tensor(TABLES[codebook], dtype=torch.float32, device=words.device)
    columns = None if layout.columns is None else layout.columns.to(words.device)
    weight = PackedWeight(
        format,
        _stored_words(words, format, columns),
        stored(scales),
        None if qzeros is None else stored(qzeros),
        None if table is None else table.to(words.device, torch.float32, copy=True).view(torch.int32),
        columns,
    )
    weight.check()
    return weight


def slice_columns(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    """Inputs `start..stop` as a weight of their own. The edges may fall inside a group."""
    format = weight.format
    if not 0 <= start < stop <= format.in_features:
        raise ValueError(f"columns {start}..{stop} are outside the {format.in_features} inputs")
    statistics: dict[str, Tensor] = {}
    if weight.qzeros is not None and format.offsets == Offsets.ZERO_POINT:
        statistics["zero_points"] = weight.qzeros
    elif weight.qzeros is not None and format.offsets == Offsets.FLOAT:
        statistics["offsets"] = weight.qzeros.view(format.scale_dtype)
    elif weight.qzeros is not None:
        statistics["coefficients"] = weight.qzeros.view(format.scale_dtype).unflatten(1, (-1, 4))
    return from_codes(
        weight.codes()[:, start:stop],
        weight.scales if format.offsets == Offsets.CODED else weight.scales.view(format.scale_dtype),
        bits=format.bits,
        g_idx=weight.g_idx()[start:stop],
        codebook=format.codebook,
        table=None if weight.table is None else weight.table.view(torch.float32),
        **statistics,
    )


def fresh_bytes(count: int) -> Tensor:
    """Uninitialised CPU memory. Page faults dominate a load, and numpy, unlike torch, asks for huge pages."""
    memory = np.empty(count + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + count])


def empty_words(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=torch.int32, device=device)
    return fresh_bytes(4 * math.prod(shape)).view(torch.int32).view(shape)


def _checked_groups(g_idx: Tensor | None, group_size: int, in_features: int, groups: int) -> Tensor:
    if g_idx is not None:
        if g_idx.shape != (in_features,) or g_idx.is_floating_point():
            raise ValueError(f"g_idx must be {in_features} integers, got {list(g_idx.shape)} {g_idx.dtype}")
        check_range("g_idx", g_idx, 0, groups - 1)
        return g_idx
    if group_size < 1 and group_size != -1:
        raise ValueError(f"group_size must be positive, or -1 for one group a row, got {group_size}")
    g_idx = contiguous_groups(in_features, group_size)
    if int(g_idx[-1]) + 1 != groups:
        raise ValueError(
            f"{in_features} inputs with group_size={group_size} make {int(g_idx[-1]) + 1} groups, "
            f"but scales has {groups}"
        )
    return g_idx


def _stored_statistics(
    bits: int, scales: Tensor, zero_points: Tensor | None, offsets: Tensor | None, coefficients: Tensor | None
) -> tuple[Offsets, Tensor, Tensor | None]:
    if sum(given is not None for given in (zero_points, offsets, coefficients)) > 1:
        raise ValueError("give at most one of zero_points, offsets and coefficients")
    if coefficients is not None:
        if scales.dtype != torch.uint8:
            raise ValueError(f"coded statistics must be uint8, got {scales.dtype}")
        if coefficients.shape[1:] != (scales.shape[1], 4) or not 0 < len(coefficients) <= len(scales):
            raise ValueError(
                f"coefficients must be [out / d, {scales.shape[1]}, 4], got {list(coefficients.shape)}"
            )
        return Offsets.CODED, scales, coefficients
    if scales.dtype not in FLOAT_DTYPES:
        raise ValueError(f"scales must be float16, bfloat16 or float32, got {scales.dtype}")
    for name, given in (("zero points", zero_points), ("offsets", offsets)):
        if given is not None and given.shape != scales.shape:
            raise ValueError(f"{name} have shape {list(given.shape)} but scales {list(scales.shape)}")
    if zero_points is not None:
        if zero_points.is_floating_point():
            raise ValueError(f"zero points must be integers, got {zero_points.dtype}")
        check_range("zero points", zero_points, 0, 1 << bits)
        if int(zero_points.max()) < 256:
            return Offsets.ZERO_POINT, scales, zero_points.to(torch.uint8)
        offsets = scales.float() * zero_points  # 256 does not fit a byte
    if offsets is None:
        return Offsets.SYMMETRIC, scales, None
    dtype = torch.promote_types(scales.dtype, offsets.dtype)
    return Offsets.FLOAT, scales.to(dtype), offsets.to(dtype)


def _stored_words(words: Tensor, format: WeightFormat, columns: Tensor | None) -> Tensor:
    shape, _ = format.tensor_specs()["qweight"]
    if words.is_meta:
        return words.new_empty(shape)
    if columns is None and words.shape == shape and words.is_contiguous():
        return words
    stored = empty_words(shape, words.device)
    if columns is None:
        # Besides padding, the fill takes the page faults on all threads; a transposing copy has only one.
        stored.zero_()[:, : words.shape[1]] = words
        return stored
    sources = columns.clamp(min=0)  # padding meets zeros in x, so any code will do
    done = 0 if 32 % format.bits else _gather_packed(stored, words, sources, format.bits)
    for start, stop in row_slabs(format.out_features - done, format.width):
        rows = slice(done + start, done + stop)
        stored[rows] = pack_codes(
            unpack_codes(words[rows], format.bits).index_select(1, sources), format.bits
        )
    return stored


def _gather_packed(stored: Tensor, words: Tensor, sources: Tensor, bits: int) -> int:
    """Reorder the columns of as many rows as fill whole words, and return how many those are.

    With the outputs packed instead of the inputs, a column is a run of words, which moves as one block.
    """
    fields = 32 // bits
    rows = len(words) // fields * fields
    # A slab stays in cache. Runs of a power of two would all compete for the same cache sets.
    step = fields * 8 * (SLAB_WEIGHTS // len(sources) // 8 | 1)
    buffers = empty_words((2, min(step, len(words)) * len(sources) // fields), words.device)
    for start in range(0, rows, step):
        part = slice(start, min(start + step, rows))
        slab = words[part].T.unflatten(1, (fields, -1))
        by_column = swap_fields_(buffers[0, : slab.numel()].view(slab.shape).copy_(slab), bits, buffers[1])
        gathered = buffers[1, : len(sources) * slab.shape[2]].view(len(sources), -1)
        torch.index_select(by_column.flatten(0, 1), 0, sources, out=gathered)
        gathered = swap_fields_(gathered.unflatten(0, (-1, fields)), bits, buffers[0])
        # With three axes torch copies on all threads; with two it would transpose on one.
        stored[part].unflatten(0, (fields, -1)).copy_(gathered.permute(1, 2, 0))
    return rows

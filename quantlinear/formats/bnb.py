"""bitsandbytes: NF4 and FP4 in blocks of the flattened matrix, and LLM.int8 taken as weight-only."""

import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quantlinear.formats.checkpoint import Reader
from quantlinear.weight import PackedWeight, from_words, pack_codes
from quantlinear.weight.packed import check_finite
from quantlinear.weight.scales import narrowed, narrowed_exactly

STATE = "weight.quant_state.bitsandbytes__{}"
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")


def from_bnb_4bit(codebook: str, tensors: Mapping[str, Tensor]) -> PackedWeight:
    """`W.flatten()[i] = quant_map[q[i]] * absmax[i // blocksize]`, with the first code in the high nibble."""
    state = _state(tensors[STATE.format(codebook)], codebook)
    (out_features, in_features), block = state["shape"], state["blocksize"]
    count = out_features * in_features
    stream = tensors["weight"].flatten().view(torch.uint8)  # it may be labelled as any type
    _check_length("weight, in bytes,", stream, -(-count // 2))
    absmax = _absmax(tensors, state, -(-count // block))

    if in_features % 8 == 0:
        words = (stream << 4).bitwise_or_(stream >> 4).view(torch.int32).view(out_features, -1)
    else:
        codes = torch.stack((stream >> 4, stream & 15), -1).flatten()[:count]
        words = pack_codes(codes.view(out_features, -1), 4)
    # Where blocks cross rows, their edges in every row lie at multiples of this.
    group_size = math.gcd(in_features, block)
    if group_size != block:
        absmax = _repeated(absmax, block // group_size, count // group_size)
    scales = absmax.view(out_features, -1)
    # A plain absmax is one of the weights, so it most often has no more than their 16 bits.
    return from_words(
        words,
        narrowed(scales) if _NESTED[0] in tensors else narrowed_exactly(scales),
        bits=4,
        in_features=in_features,
        group_size=group_size,
        codebook=codebook,
        table=_floats("weight.quant_map", tensors["weight.quant_map"], 16),
    )


def from_bnb_int8(weight: Tensor, SCB: Tensor, weight_format: Tensor | None = None) -> PackedWeight:
    """`W = weight * SCB / 127`."""
    if weight_format is not None and weight_format.any():
        raise ValueError(
            f"weight_format {weight_format.tolist()} is an old GPU tiling; only 0 (rows) is read"
        )
    if weight.dim() != 2 or weight.dtype != torch.int8:
        raise ValueError(f"weight must be an int8 matrix, got {list(weight.shape)} {weight.dtype}")
    scales = _floats("SCB", SCB, len(weight))[:, None] / 127
    codes = F.pad(weight.view(torch.uint8) ^ 128, (0, -weight.shape[1] % 4))
    return from_words(codes.view(torch.int32), scales, bits=8, in_features=weight.shape[1])


def reader_4bit(codebook: str) -> Reader:
    required = (STATE.format(codebook), "weight.absmax", "weight.quant_map")
    return Reader(partial(from_bnb_4bit, codebook), "weight", required, _NESTED)


READER_INT8 = Reader(lambda tensors: from_bnb_int8(**tensors), "weight", ("SCB",), ("weight_format",))


def _state(encoded: Tensor, codebook: str) -> dict[str, Any]:
    try:
        state = json.loads(encoded.flatten().view(torch.uint8).numpy().tobytes())
        sizes = [*state["shape"], state["blocksize"], state.get("nested_blocksize", 1)]
        valid = len(sizes) == 4 and all(type(size) is int and 0 < size < 1 << 31 for size in sizes)
        if (
            valid
            and state["quant_type"] == codebook
            and isinstance(state.get("nested_offset", 0), int | float)
        ):
            return state
    except (ValueError, KeyError, TypeError, RecursionError):
        state = "no such JSON"
    raise ValueError(
        f"quant_state must give a matrix's shape, a blocksize and quant_type {codebook}, got {state}"
    )


def _absmax(tensors: Mapping[str, Tensor], state: Mapping[str, Any], blocks: int) -> Tensor:
    absmax = tensors["weight.absmax"].flatten()
    _check_length("weight.absmax", absmax, blocks)
    present = {name: name in tensors for name in _NESTED}
    present |= {f"quant_state's {key}": key in state for key in ("nested_blocksize", "nested_offset")}
    present["a uint8 weight.absmax"] = absmax.dtype == torch.uint8
    if not any(present.values()):
        return absmax
    if missing := [name for name, there in present.items() if not there]:
        raise ValueError(f"double quantization needs {' and '.join(missing)}")
    outer = _floats(_NESTED[0], tensors[_NESTED[0]], -(-blocks // state["nested_blocksize"]))
    levels = _floats(_NESTED[1], tensors[_NESTED[1]], 256)
    factors = _repeated(outer, state["nested_blocksize"], blocks)
    return levels.index_select(0, absmax.int()).mul_(factors).add_(state["nested_offset"])


def _repeated(values: Tensor, times: int, length: int) -> Tensor:
    return values[:, None].expand(-1, min(times, length)).flatten()[:length]


def _floats(name: str, tensor: Tensor, length: int) -> Tensor:
    if tensor.shape != (length,) or not tensor.is_floating_point():
        raise ValueError(f"{name} must be {length} floats, got {list(tensor.shape)} {tensor.dtype}")
    check_finite(name, tensor)
    return tensor.float()


def _check_length(name: str, tensor: Tensor, length: int) -> None:
    if tensor.numel() != length:
        raise ValueError(f"{name} must have length {length}, got shape {list(tensor.shape)}")

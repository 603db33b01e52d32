"""AWQ's GEMM layout: `qweight [K, N/8]` and `qzeros [G, N/8]` packed along N, and `scales [G, N]`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from quantlinear.formats.checkpoint import Reader
from quantlinear.formats.settings import Settings
from quantlinear.weight import PackedWeight, unpack_codes
from quantlinear.weight.build import empty_words
from quantlinear.weight.codes import swap_fields_
from quantlinear.weight.gptq import from_gptq_layout
from quantlinear.weight.packed import row_slabs

# The nibble of a word that holds each of its eight outputs.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None = None) -> PackedWeight:
    if qweight.dim() != 2 or qweight.dtype != torch.int32 or not qweight.numel():
        raise ValueError(f"qweight must be an int32 matrix, got {list(qweight.shape)} {qweight.dtype}")
    in_features, words = qweight.shape
    along_k = empty_words((-(-in_features // 8), words, 8), qweight.device)
    for start, stop in () if qweight.is_meta else row_slabs(in_features, 8 * words, 8):
        slab = F.pad(qweight[start:stop], (0, 0, 0, -stop % 8)).contiguous().view(-1, 8, words)  # a copy
        target = along_k[start // 8 : -(-stop // 8)]
        target.copy_(swap_fields_(slab, 4, scratch=target)[:, _NIBBLES].mT)
    return from_gptq_layout(
        along_k.flatten(1), qzeros, scales, None, 4, _zero_points, group_size, in_features
    )


def reader(settings: Settings) -> Reader:
    for key in ("version", "format", "checkpoint_format"):
        if settings.get(key, "gemm") != "gemm":
            raise ValueError(f"AWQ {key} {settings[key]!r} is another layout; quantlinear reads gemm")
    if settings.get("bits", 4) != 4:
        raise ValueError(f"the config has bits={settings['bits']}, and AWQ's gemm layout has 4")
    # gptqmodel's `dynamic` can change a layer's group size, which the shapes then tell.
    group_size = None if settings.get("dynamic") else settings.get("group_size")
    return Reader(
        lambda t: from_awq(t["qweight"], t["qzeros"], t["scales"], group_size),
        "qweight",
        ("qzeros", "scales"),
    )


def _zero_points(qzeros: Tensor, bits: int, count: int) -> Tensor:
    return unpack_codes(qzeros, bits).unflatten(1, (-1, 8))[..., _NIBBLES].flatten(1)

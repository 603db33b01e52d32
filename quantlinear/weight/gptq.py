"""GPTQ's tensors: `qweight [K*b/32, N]`, `qzeros [G, N*b/32]`, `scales [G, N]` and `g_idx [K]`."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantlinear.weight.build import from_words
from quantlinear.weight.codes import pack_codes, unpack_codes
from quantlinear.weight.format import check_codebook
from quantlinear.weight.packed import PackedWeight

# From `qzeros`, the bit width and the number of outputs to the zero points `[G, N]`.
ZeroPointDecoder = Callable[[Tensor, int, int], Tensor]

_OLD_3_BIT_ONES = (0x24924924, 0x92492492, 0x49249249)


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    bits: int = 4,
    version: int = 1,
    *,
    group_size: int | None = None,
    in_features: int | None = None,
) -> PackedWeight:
    """Convert without requantizing. Version 1 stores zero points minus one; version 2 is `gptq_v2`.

    `in_features` is needed when the last word of `qweight` is part-filled, and `group_size` when the last
    group is short; `g_idx` settles both.
    """
    if version not in (1, 2):
        raise ValueError(f"version must be 1 or 2, got {version!r}")
    decode = unpack_codes if version == 2 else minus_one
    return from_gptq_layout(qweight, qzeros, scales, g_idx, bits, decode, group_size, in_features)


def from_gptq_layout(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    bits: int,
    decode: ZeroPointDecoder,
    group_size: int | None = None,
    in_features: int | None = None,
) -> PackedWeight:
    """Many writers share these tensors, and differ only in how they store zero points."""
    check_codebook(bits, "int")
    for name, tensor in (("qweight", qweight), ("qzeros", qzeros)):
        if tensor.dim() != 2 or tensor.dtype != torch.int32:
            raise ValueError(f"{name} must be an int32 matrix, got {list(tensor.shape)} {tensor.dtype}")
    out_features = qweight.shape[1]
    if scales.dim() != 2 or scales.shape[1] != out_features or not scales.numel():
        raise ValueError(f"scales must have shape [groups, {out_features}], got {list(scales.shape)}")
    groups = scales.shape[0]
    expected = [groups, -(-out_features * bits // 32)]
    if list(qzeros.shape) != expected:
        raise ValueError(f"qzeros must have shape {expected} at {bits} bits, got {list(qzeros.shape)}")
    if in_features is None:
        in_features = qweight.shape[0] * 32 // bits if g_idx is None else g_idx.numel()
    if group_size is None:
        group_size = -1 if g_idx is not None else _infer_group_size(in_features, groups)
    zero_points = decode(qzeros, bits, out_features)
    symmetric = all(extreme == 1 << bits - 1 for extreme in zero_points.aminmax())
    return from_words(
        qweight.T,
        scales.T.contiguous(),
        bits=bits,
        in_features=in_features,
        group_size=group_size,
        g_idx=g_idx,
        zero_points=None if symmetric else zero_points.T.contiguous(),
    )


def check_groups_used(g_idx: Tensor | None, groups: int) -> None:
    """Some writers' modules start with a `g_idx` of zeros, which a careless conversion leaves in place."""
    if g_idx is not None and (used := len(g_idx.unique())) < groups:
        raise ValueError(f"g_idx uses only {used} of the {groups} groups that have scales")


def _infer_group_size(in_features: int, groups: int) -> int:
    """The one size that gives this many groups: an even split, or a power of two with a short last group."""
    if groups == 1:
        return -1
    sizes = {1 << shift for shift in range(3, 25) if -(-in_features // (1 << shift)) == groups}
    if in_features % (8 * groups) == 0 or (in_features % groups == 0 and not sizes):
        sizes.add(in_features // groups)
    if len(sizes) != 1:
        candidates = f" ({' or '.join(map(str, sorted(sizes)))})" if sizes else ""
        raise ValueError(
            f"{in_features} inputs in {groups} groups leave the group size open{candidates}: "
            "pass group_size or g_idx"
        )
    return sizes.pop()


def minus_one(
    qzeros: Tensor, bits: int, count: int, subtracted_bits: int | None = None, whole_words: bool = False
) -> Tensor:
    """Version 1 as gptqmodel writes it: the ones come off a whole word, so a 0 borrows from its neighbour.

    At 3 bits each field wraps alone. The other arguments undo two faults of old releases: taking off the
    ones of another width, and at 3 bits taking constants off whole words that are not one in each field.
    """
    width, words = subtracted_bits or bits, qzeros.shape[1]
    if width != 3:
        restored = qzeros.long() + 0xFFFFFFFF // ((1 << width) - 1)
    elif whole_words:
        restored = qzeros.long() + qzeros.new_tensor(_OLD_3_BIT_ONES, dtype=torch.int64).repeat(words)[:words]
    else:
        fields = unpack_codes(qzeros, 3, -(-words * 32 // 3))
        restored = pack_codes((fields + 1) & 7, 3)[:, :words]
    return unpack_codes(restored.int(), bits, count)


def minus_one_unwrapped(qzeros: Tensor, bits: int, count: int) -> Tensor:
    """As alpaca_lora_4bit and GreenBitAI read it: from 1 to 2^bits."""
    return unpack_codes(qzeros, bits, count).to(torch.int16) + 1

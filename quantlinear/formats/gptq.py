"""GPTQ's tensors: `qweight [K*b/32, N]`, `qzeros [G, N*b/32]`, `scales [G, N]` and `g_idx [K]`."""

import torch
from torch import Tensor

from quantlinear.weight import PackedWeight, from_words, unpack_codes
from quantlinear.weight.format import check_codebook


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
    check_codebook(bits, "int")
    if version not in (1, 2):
        raise ValueError(f"version must be 1 or 2, got {version!r}")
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
    zero_points = _zero_points(qzeros, bits, version, out_features)
    symmetric = bool((zero_points == 1 << bits - 1).all())
    return from_words(
        qweight.T,
        scales.T,
        bits=bits,
        in_features=in_features,
        group_size=group_size,
        g_idx=g_idx,
        zero_points=None if symmetric else zero_points.T,
    )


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


def _zero_points(qzeros: Tensor, bits: int, version: int, out_features: int) -> Tensor:
    if version == 2:
        return unpack_codes(qzeros, bits, out_features)
    if bits == 3:
        return (unpack_codes(qzeros, bits, out_features) + 1) & 7
    # gptqmodel subtracts the ones from a whole word, so a zero point of 0 borrows from its neighbour.
    ones = 0xFFFFFFFF // ((1 << bits) - 1)
    return unpack_codes((qzeros.long() + ones).int(), bits, out_features)

"""Packed weights from plain tensors, and back. These check values, so they belong outside any graph."""

from collections.abc import Mapping

from torch import Tensor
from torch.utils import _pytree

from quantlinear.weight import PackedWeight, WeightFormat, from_codes
from quantlinear.weight.packed import TENSOR_NAMES

# A weight can then be an input of an exported program, which is specialised to its format.
_pytree.register_constant(WeightFormat)


def pack(
    codes: Tensor,
    scales: Tensor,
    *,
    bits: int,
    group_size: int = -1,
    g_idx: Tensor | None = None,
    zero_points: Tensor | None = None,
    offsets: Tensor | None = None,
    codebook: str = "int",
) -> PackedWeight:
    """Pack integer `codes` `[out, in]` with their `scales` `[out, groups]`. Nothing is rounded.

    Input k belongs to group `g_idx[k]`, or else to `k // group_size`; -1 makes one group a row. A weight is
    `scale * (code - zero_point)`, or `scale * code - offset`. With neither, it is
    `scale * (code - 2 ** (bits - 1))`, or `scale * table[code]` for the codebooks "nf4" and "fp4".
    """
    groups = {"group_size": group_size, "g_idx": g_idx}
    return from_codes(
        codes, scales, bits=bits, zero_points=zero_points, offsets=offsets, codebook=codebook, **groups
    )


def to_tensors(weight: PackedWeight) -> dict[str, Tensor]:
    """The weight and its format as integer tensors, under the names that a checkpoint gives them."""
    return {**weight.tensors(), "record": weight.format.to_record(weight.device)}


def from_tensors(tensors: Mapping[str, Tensor], prefix: str = "") -> PackedWeight:
    """The checked weight that `to_tensors` or `save_pretrained` stored under `prefix`, without a copy."""
    if prefix + "record" not in tensors:
        raise ValueError(f"there is no packed weight here: {prefix}record is missing")
    format = WeightFormat.from_record(tensors[prefix + "record"])
    if missing := [prefix + name for name in format.tensor_specs() if prefix + name not in tensors]:
        raise ValueError(f"the packed weight lacks {' and '.join(missing)}")
    parts = {name: tensors[prefix + name] for name in TENSOR_NAMES if prefix + name in tensors}
    weight = PackedWeight(format, **parts)
    weight.check()
    return weight

"""compressed-tensors' `pack-quantized`: codes along K, zero points along N, both stored plus 2^(bits-1)."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlinear.formats.checkpoint import Reader
from quantlinear.formats.settings import Settings, refuse_if_set, tidied
from quantlinear.weight import BIT_WIDTHS, PackedWeight, from_words, pack_codes, unpack_codes
from quantlinear.weight.gptq import check_groups_used

_FORMAT = "pack-quantized"
_OTHER_MATHS = {
    **dict.fromkeys(
        ("input_activations", "output_activations", "kv_cache_scheme"),
        "more than the weights is quantized, and quantlinear quantizes weights only",
    ),
    "transform_config": "the layers need transforms of their inputs, which quantlinear does not apply",
    **dict.fromkeys(("sparsity_config", "moe_sparsity_config"), "quantlinear does not read sparse weights"),
}


def from_compressed(tensors: Mapping[str, Tensor], bits: int, group_size: int) -> PackedWeight:
    """A group size of -1 means a scale for each output, or one for all."""
    out_features, in_features = _shape(tensors)
    words, scales = tensors["weight_packed"], tensors["weight_scale"]
    if words.dim() != 2 or len(words) != out_features or words.dtype != torch.int32:
        raise ValueError(
            f"weight_packed must have {out_features} int32 rows, got {list(words.shape)} {words.dtype}"
        )
    by_tens = bits == 3 and _packed_by_tens(words, in_features)
    if by_tens:
        words = pack_codes(_unpack_tens(words, in_features), 3)

    zero_points = tensors.get("weight_zero_point")
    if zero_points is not None and zero_points.dtype == torch.int8:  # early releases left them unpacked
        zero_points = zero_points.to(torch.int16) + (1 << bits - 1)
    elif zero_points is not None:
        rows = -(-out_features // 10) if by_tens else -(-out_features * bits // 32)
        # Where both packings have one width, the outline of the codes cannot tell them apart.
        allowed = (rows, -(-out_features // 10)) if bits == 3 and words.is_meta else (rows,)
        if zero_points.dim() != 2 or len(zero_points) not in allowed or zero_points.dtype != torch.int32:
            found = f"{list(zero_points.shape)} {zero_points.dtype}"
            raise ValueError(f"weight_zero_point must have {rows} int32 rows, got {found}")
        along_n = zero_points.T
        by_tens = by_tens or len(zero_points) != rows
        zero_points = (
            _unpack_tens(along_n, out_features) if by_tens else unpack_codes(along_n, bits, out_features)
        ).T
    if scales.numel() == 1:
        scales = scales.view(1, 1).expand(out_features, 1)
        if zero_points is not None and zero_points.numel() == 1:
            zero_points = zero_points.view(1, 1).expand(out_features, 1)
    g_idx = tensors.get("weight_g_idx")
    if g_idx is not None and g_idx.numel() and (g_idx == -1).all():  # unset
        g_idx = None
    weight = from_words(
        words,
        scales,
        bits=bits,
        in_features=in_features,
        group_size=group_size,
        g_idx=g_idx,
        zero_points=zero_points,
    )
    check_groups_used(g_idx, scales.shape[1])
    return weight


def reader(settings: Settings, layer: str) -> Reader:
    optional = ("weight_zero_point", "weight_g_idx")
    convert = partial(_convert, _schemes(settings, layer))
    return Reader(convert, "weight_packed", ("weight_scale", "weight_shape"), optional)


def check_settings(settings: Settings) -> None:
    """Other formats of this library keep a `weight`, and could pass for float checkpoints."""
    groups = _groups(settings)
    for section in (settings, *groups):
        refuse_if_set(section, _OTHER_MATHS)
    for group in groups:
        layout = group.get("format", settings.get("format"))
        if layout and layout.replace("_", "-") != _FORMAT:
            raise ValueError(
                f"compressed-tensors format {layout!r} is another layout; quantlinear reads {_FORMAT}"
            )
        weights = group["weights"]
        kind = weights.get("num_bits", 8), weights.get("type", "int"), weights.get("strategy", "group")
        if kind[0] not in BIT_WIDTHS or kind[1] != "int" or kind[2] not in ("group", "channel", "tensor"):
            raise ValueError(
                "the config has {}-bit {} weights by {}; ".format(*kind)
                + f"quantlinear reads integers of {BIT_WIDTHS} bits, by group, channel or tensor"
            )


def _groups(settings: Settings) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    if not isinstance(groups, Mapping) or not groups:
        raise ValueError(f"compressed-tensors needs config_groups in the config, got {groups!r}")
    sections = [tidied(group, f"config_groups.{name}") for name, group in groups.items()]
    return [
        section | {"weights": tidied(section.get("weights"), "a config group's weights")}
        for section in sections
    ]


def _schemes(settings: Settings, layer: str) -> list[Settings]:
    """The groups' settings for weights, from the likeliest for this layer: by name, by regex, by class."""

    def rank(target: str) -> int:
        try:
            matched = target.startswith("re:") and re.match(target[3:], layer)
        except re.error as error:
            raise ValueError(f"the target {target!r} is not a regular expression: {error}") from None
        return 0 if target == layer else 1 if matched else 2 if target.lower() == "linear" else 3

    def best_rank(group: Settings) -> int:
        targets = group.get("targets", [])
        return min(map(rank, map(str, targets if isinstance(targets, list) else [targets])), default=3)

    return [group["weights"] for group in sorted(_groups(settings), key=best_rank)]


def _convert(schemes: list[Settings], tensors: Mapping[str, Tensor]) -> PackedWeight:
    """Releases resolve overlapping targets differently, so a scheme must also fit the tensors."""
    _, in_features = _shape(tensors)
    words, scales = tensors["weight_packed"], tensors["weight_scale"]
    for scheme in schemes:
        bits = scheme.get("num_bits", 8)
        group_size = scheme.get("group_size") or -1 if scheme.get("strategy", "group") == "group" else -1
        groups = 1 if group_size == -1 else -(-in_features // group_size)
        widths = -(-in_features * bits // 32), -(-in_features // (32 // bits))
        if words.dim() != 2 or words.shape[1] not in widths or (scales.shape[1:] or (1,)) != (groups,):
            continue
        if not scheme.get("symmetric", True) and "weight_zero_point" not in tensors:
            raise ValueError("weight_zero_point is missing, though the config says asymmetric")
        if scheme.get("actorder") in ("group", "dynamic", "true") and "weight_g_idx" not in tensors:
            raise ValueError("weight_g_idx is missing, though the config has actorder by group")
        return from_compressed(tensors, bits, group_size)
    raise ValueError(
        f"no num_bits and group_size in the config fit {in_features} inputs with weight_packed "
        f"{list(words.shape)} and weight_scale {list(scales.shape)}"
    )


def _shape(tensors: Mapping[str, Tensor]) -> list[int]:
    shape = tensors["weight_shape"]
    if shape.shape != (2,) or shape.is_floating_point() or (shape < 1).any():
        raise ValueError(f"weight_shape must be two sizes, got {shape.flatten()[:4].tolist()}")
    return shape.tolist()


def _packed_by_tens(words: Tensor, count: int) -> bool:
    """Older releases put ten 3-bit codes in each word and leave its top two bits empty."""
    if words.shape[1] != -(-count // 10):
        return False
    return words.shape[1] != -(-count * 3 // 32) or not (words.is_meta or (words >> 30).any())


def _unpack_tens(words: Tensor, count: int) -> Tensor:
    fields = [(words >> shift).to(torch.uint8) & 7 for shift in range(0, 30, 3)]
    return torch.stack(fields, -1).flatten(1)[:, :count]

"""GreenBitAI's low_bit_llama: GPTQ's codes, under statistics that are themselves coded along the outputs.

A statistic is `(code - zero) * scale`. Codes are `[G, N/d, d]`, and each run of d outputs shares a zero and
a scale. The checkpoint has no settings: the tensors tell the variant.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantlinear.formats.checkpoint import Reader
from quantlinear.weight import PackedWeight, from_words
from quantlinear.weight.gptq import check_groups_used, from_gptq_layout, minus_one_unwrapped
from quantlinear.weight.scales import narrowed

_SCALE_COEFFICIENTS = ("qscales_zeros", "qscales_scales")
_OFFSET_COEFFICIENTS = ("qzeros_zeros", "qzeros_scales")


def from_greenbit_asym(tensors: Mapping[str, Tensor]) -> PackedWeight:
    """`W = s * (q - z)`, with a byte of code for each scale, and GPTQ's zero points."""
    bits, codes = _bits(tensors), _codes(tensors, "qscales")
    groups, runs, _ = codes.shape
    # With plain `[G, N]` codes, the coefficients belong to a group or, in the first version, to an output.
    shapes = [(groups, 1, 1), (1, runs, 1)] if tensors["qscales"].dim() == 2 else [(groups, runs, 1)]
    zero, scale = (part.float() for part in _coefficients(tensors, _SCALE_COEFFICIENTS, shapes))
    scales = narrowed(((codes - zero) * scale).flatten(1).T).T
    operands = tensors["qweight"], tensors["qzeros"], scales, tensors.get("g_idx")
    weight = from_gptq_layout(*operands, bits, minus_one_unwrapped)
    check_groups_used(tensors.get("g_idx"), groups)
    return weight


def from_greenbit_qstatistic(tensors: Mapping[str, Tensor]) -> PackedWeight:
    """`W = s * q - m`, with a nibble of code for each of s and m. Both stay coded."""
    bits, codes = _bits(tensors), _codes(tensors, "qstatistic")
    groups, runs, _ = codes.shape
    coefficients = _coefficients(tensors, _SCALE_COEFFICIENTS + _OFFSET_COEFFICIENTS, [(groups, runs, 1)])
    qweight, g_idx = tensors["qweight"], tensors.get("g_idx")
    in_features = len(qweight) * 32 // bits if g_idx is None else g_idx.numel()
    weight = from_words(
        qweight.T,
        codes.flatten(1).T,
        bits=bits,
        in_features=in_features,
        group_size=-(-in_features // groups),
        g_idx=g_idx,
        coefficients=torch.cat(coefficients, -1).transpose(0, 1),
    )
    check_groups_used(g_idx, groups)
    return weight


def reader(qstatistic: bool, others_have_g_idx: bool) -> Reader:
    own = ("qstatistic", *_OFFSET_COEFFICIENTS) if qstatistic else ("qscales", "qzeros")
    required = (*own, *_SCALE_COEFFICIENTS, "wf", *(["g_idx"] if others_have_g_idx else []))
    # The writer allocates a bias, leaves it uninitialised and never adds it.
    return Reader(
        from_greenbit_qstatistic if qstatistic else from_greenbit_asym, "qweight", required, (), ("bias",)
    )


def _bits(tensors: Mapping[str, Tensor]) -> int:
    shifts = tensors["wf"].flatten()[:33].tolist()
    for bits in (2, 4, 8):
        if shifts == list(range(0, 32, bits)):
            return bits
    raise ValueError(f"wf must hold the shifts of 2-bit, 4-bit or 8-bit codes, got {shifts}")


def _codes(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    codes, qweight = tensors[name], tensors["qweight"]
    if qweight.dim() != 2:
        raise ValueError(f"qweight must be a matrix, got {list(qweight.shape)}")
    outputs = qweight.shape[1]
    fits = codes.dim() in (2, 3) and codes.numel() and codes[0].numel() == outputs
    if not fits or codes.dtype != torch.uint8:
        raise ValueError(f"{name} must hold {outputs} bytes a group, got {list(codes.shape)} {codes.dtype}")
    return codes.view(*codes.shape[:2], -1)


def _coefficients(
    tensors: Mapping[str, Tensor], names: tuple[str, ...], shapes: list[tuple[int, int, int]]
) -> list[Tensor]:
    for name in names:
        if tensors[name].shape not in shapes or not tensors[name].is_floating_point():
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(
                f"{name} must be {wanted} floats, got {list(tensors[name].shape)} {tensors[name].dtype}"
            )
    return [tensors[name] for name in names]

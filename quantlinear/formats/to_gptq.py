"""A packed weight as GPTQ's tensors, exactly or not at all."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlinear.formats.files import StoredTensor
from quantlinear.weight import Offsets, PackedWeight, pack_codes

# Those that gptqmodel loads, besides -1.
_GROUP_SIZES = (1024, 512, 256, 128, 64, 32, 16)


class GptqLayer(NamedTuple):
    """What a config says of a layer, under GPTQ's names."""

    bits: int
    group_size: int
    sym: bool
    desc_act: bool


def describe(weight: PackedWeight) -> GptqLayer:
    """Raises ValueError, with the reason, if GPTQ cannot hold the weight."""
    format = weight.format
    if format.codebook != "int":
        raise ValueError(f"its levels are the {format.codebook} table's, and GPTQ's are evenly spaced")
    if format.offsets in (Offsets.FLOAT, Offsets.CODED):
        raise ValueError("its offsets are floats, and GPTQ has integer zero points")
    if weight.qzeros is not None and int(weight.qzeros.max()) >> format.bits:
        raise ValueError(
            f"it has a zero point of {1 << format.bits}, and GPTQ's end at {(1 << format.bits) - 1}"
        )
    if int(weight.positions().max()) >= format.in_features:
        raise ValueError("its groups are uneven or no multiple of 8, and gptqmodel loads no such size")
    if format.bits == 3 and (format.in_features % 32 or format.out_features % 32):
        raise ValueError("at 3 bits gptqmodel needs its inputs and outputs in multiples of 32")
    # A larger group can be split into several with the same statistics.
    sizes = [-1] if format.group_size >= format.in_features else []
    sizes += [size for size in _GROUP_SIZES if format.group_size % size == 0]
    if not sizes:
        raise ValueError(
            f"its groups of {format.group_size} are no multiple of 16, the least that gptqmodel loads"
        )
    return GptqLayer(format.bits, sizes[0], format.offsets == Offsets.SYMMETRIC, format.permuted)


def to_gptq(read: Callable[[], PackedWeight], layer: GptqLayer, version: int) -> dict[str, StoredTensor]:
    """Each tensor converts when it is read. Version 1 is for symmetric weights only."""
    weight = read()
    bits, inputs, outputs = layer.bits, weight.format.in_features, weight.format.out_features
    size = inputs if layer.group_size == -1 else layer.group_size
    sources = torch.arange(0, inputs, size) // weight.format.group_size
    # gptqmodel rounds scales to float16 as it loads them. Only those that would change keep their type.
    stored_dtype = weight.format.scale_dtype
    stored = weight.scales.view(stored_dtype)
    dtype = torch.float16 if torch.equal(stored.half().to(stored_dtype), stored) else stored_dtype

    def qweight() -> Tensor:
        return torch.cat([pack_codes(slab.codes(), bits) for _, slab in read().slabs()]).T

    def qzeros() -> Tensor:
        points = read().qzeros
        if points is None:
            return pack_codes(
                torch.full((len(sources), outputs), (1 << bits - 1) + version - 2, dtype=torch.uint8), bits
            )
        return pack_codes(points.cpu()[:, sources].T, bits)

    def scales() -> Tensor:
        return read().scales.cpu().view(stored_dtype)[:, sources].T.to(dtype)

    return {
        "qweight": StoredTensor((-(-inputs * bits // 32), outputs), torch.int32, qweight),
        "qzeros": StoredTensor((len(sources), -(-outputs * bits // 32)), torch.int32, qzeros),
        "scales": StoredTensor((len(sources), outputs), dtype, scales),
        "g_idx": StoredTensor((inputs,), torch.int32, lambda: (read().positions() // size).int()),
    }


def gptq_settings(
    layers: Mapping[str, GptqLayer], floats: Collection[str], packed_head: bool
) -> dict[str, Any]:
    """The commonest layer sets the defaults. `floats` are the linear layers that stay float, bar the head."""
    kinds = list(layers.values())
    # One flag for all: a layer in natural order is right under it too.
    desc_act = any(kind.desc_act for kind in kinds)
    usual = max(dict.fromkeys(kinds), key=kinds.count)._replace(desc_act=desc_act)
    dynamic: dict[str, Any] = {f"-:{_exactly(name)}": {} for name in floats}
    for name, kind in layers.items():
        if (kind := kind._replace(desc_act=desc_act)) != usual:
            dynamic[f"+:{_exactly(name)}"] = kind._asdict()
    # Every GPTQ reader knows version 1, but it has no portable way to store a zero point of 0.
    layout = "gptq" if all(kind.sym for kind in kinds) else "gptq_v2"
    return {
        **{"quant_method": "gptq", "checkpoint_format": layout, **usual._asdict(), "lm_head": packed_head},
        **({"dynamic": dynamic} if dynamic else {}),
    }


def _exactly(name: str) -> str:
    return "^" + name.replace(".", r"\.") + "$"

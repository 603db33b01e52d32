"""What a GPTQ checkpoint's settings and tensors say about one layer. alpaca_lora_4bit v2 has no settings."""

import re
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from quantlinear.formats.checkpoint import Reader
from quantlinear.formats.settings import Settings, refuse_if_set
from quantlinear.weight import BIT_WIDTHS, PackedWeight, unpack_codes
from quantlinear.weight.gptq import (
    ZeroPointDecoder,
    check_groups_used,
    from_gptq_layout,
    minus_one,
    minus_one_unwrapped,
)

_OTHER_MATHS = {
    "is_marlin_format": "the weights are in Marlin's tiled layout, which quantlinear does not read",
    "rotation": "the layers need a Hadamard transform of their inputs, which quantlinear does not apply",
    "activation": "the activations are quantized too, and quantlinear quantizes weights only",
    "adapter": "the weights belong with an error-correcting adapter, which quantlinear would not apply",
}
# Every way in which a known writer stores zero points.
_DECODERS: list[ZeroPointDecoder] = [
    unpack_codes,
    *(partial(minus_one, subtracted_bits=bits) for bits in BIT_WIDTHS),
    partial(minus_one, subtracted_bits=3, whole_words=True),
]


def reader(settings: Settings, others_have_g_idx: bool) -> Reader:
    _check(settings)
    # Only the tensor tells a shuffled order, so where one is likely, its absence is a loss.
    shuffled = settings.get("desc_act", others_have_g_idx) and not settings.get("static_groups")
    return Reader(partial(_convert, settings, shuffled), "qweight", ("qzeros", "scales"), ("g_idx",))


def _check(settings: Settings) -> None:
    refuse_if_set(settings, _OTHER_MATHS)
    dynamic = settings.get("dynamic") or {}
    if not isinstance(dynamic, Mapping):
        raise ValueError(f"the config's dynamic must map patterns to settings, got {dynamic!r}")
    for section in (settings, *(entry for entry in dynamic.values() if isinstance(entry, Mapping))):
        for key in ("format", "checkpoint_format"):
            if section.get(key, "gptq") not in ("gptq", "gptq_v2"):
                raise ValueError(
                    f"{key} {section[key]!r} is another layout; quantlinear reads gptq and gptq_v2"
                )
        if section.get("pack_dtype", "int32") not in ("int32", "torch.int32"):
            raise ValueError(
                f"pack_dtype {section['pack_dtype']!r} is another layout; quantlinear reads int32"
            )
    if settings.get("bits", 4) not in BIT_WIDTHS:
        raise ValueError(f"the config has bits={settings['bits']}; quantlinear reads {BIT_WIDTHS}")


def _convert(settings: Settings, shuffled: bool, tensors: Mapping[str, Tensor]) -> PackedWeight:
    qweight, qzeros, scales, g_idx = (
        *(tensors[n] for n in ("qweight", "qzeros", "scales")),
        tensors.get("g_idx"),
    )
    for name in ("qweight", "qzeros", "scales"):
        if tensors[name].dim() != 2 or not tensors[name].numel():
            raise ValueError(f"{name} must be a matrix, got {list(tensors[name].shape)}")
    bits, groups = _bits(settings, qweight, qzeros, g_idx), len(scales)
    group_size = None
    if g_idx is None and groups > 1:
        if shuffled:
            raise ValueError("g_idx is missing, and with desc_act only that tensor tells each input's group")
        group_size = settings.get("group_size")
        in_features = len(qweight) * 32 // bits
        if settings.get("dynamic") and group_size and -(-in_features // group_size) != groups:
            group_size = None
    decode = partial(_zero_points, settings)
    weight = from_gptq_layout(qweight, qzeros, scales, g_idx, bits, decode, group_size)
    check_groups_used(g_idx, groups)
    return weight


def _bits(settings: Settings, qweight: Tensor, qzeros: Tensor, g_idx: Tensor | None) -> int:
    """The tensors tell the width, so `dynamic`'s patterns need not be run."""
    stated = settings.get("bits")
    if stated and not settings.get("dynamic"):
        return stated  # checked against the shapes later
    packed = [(qweight.shape[1], qzeros.shape[1])] + (
        [] if g_idx is None else [(g_idx.numel(), len(qweight))]
    )
    fitting = [bits for bits in BIT_WIDTHS if all(-(-count * bits // 32) == words for count, words in packed)]
    if stated in fitting:
        return stated
    if len(fitting) != 1:
        length = "" if g_idx is None else f" and g_idx {list(g_idx.shape)}"
        raise ValueError(
            f"the shapes of qweight {list(qweight.shape)}, qzeros {list(qzeros.shape)}{length} "
            f"do not settle on one of {BIT_WIDTHS} bits"
        )
    return fitting[0]


def _zero_points(settings: Settings, qzeros: Tensor, bits: int, count: int) -> Tensor:
    # A symmetric layer is known by its words under any label, and any old fault in the offset.
    if settings.get("sym", True) and (qzeros == qzeros[0]).all():
        for decode in _DECODERS:
            if ((row := decode(qzeros[:1], bits, count)) == 1 << bits - 1).all():
                return row.expand(len(qzeros), -1)
    if not settings:
        return minus_one_unwrapped(qzeros, bits, count)
    labels = {settings[key] for key in ("format", "checkpoint_format") if key in settings}
    if len(labels) > 1:
        raise ValueError("format and checkpoint_format differ, so the zero points could mean two things")
    if labels == {"gptq_v2"}:
        return unpack_codes(qzeros, bits, count)
    release = _gptqmodel_release(settings)
    subtracted_bits = settings.get("bits") if release and release < (7, 3, 2) else bits
    return minus_one(qzeros, bits, count, subtracted_bits, whole_words=bool(release and release < (7,)))


def _gptqmodel_release(settings: Settings) -> tuple[int, ...] | None:
    found = re.search(r"gptqmodel: *v?(\d+(?:\.\d+)*)", str(settings.get("meta")), re.IGNORECASE)
    return tuple(map(int, found[1].split("."))) if found else None

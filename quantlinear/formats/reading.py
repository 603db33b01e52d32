"""From a folder and its settings to a checkpoint in our format: which reader takes which layer."""

from pathlib import Path

from quantlinear.formats import alpaca, awq, bnb, compressed, gptq_layer, greenbit
from quantlinear.formats.checkpoint import Checkpoint, Reader, layers_with, naming
from quantlinear.formats.files import open_tensors
from quantlinear.formats.folder import Folder, Tensors, find_weights
from quantlinear.formats.settings import NATIVE, Settings

_METHODS = (NATIVE, "gptq", "awq", "bitsandbytes", "compressed-tensors")
_BNB_STATES = {codebook: bnb.STATE.format(codebook) for codebook in ("nf4", "fp4")}
# Each kind has two tensors here, so that a layer that has lost one is still known, and refused by name.
_MARKS = (
    *("qweight", "qzeros", "qstatistic", "record", "weight_packed", "weight_shape"),
    *("weight.absmax", *_BNB_STATES.values(), "SCB", "weight_format"),
)


def read_checkpoint(folder: Folder, settings: Settings, weight_file: Path | None = None) -> Checkpoint:
    """Check every layer's statistics and shapes. The codes are read later, as they are asked for."""
    method = settings.get("quant_method", "").replace("_", "-")
    if method and method not in _METHODS:
        raise ValueError(f"quant_method {method!r} is not one that quantlinear reads: {', '.join(_METHODS)}")
    marks = ("record",) if method == NATIVE else _MARKS
    if weight_file is None:
        base_name = settings.get("model_file_base_name")
        base_name = None if base_name is None else str(base_name)
        tensors = find_weights(
            folder, lambda found: bool(layers_with(found, *marks)), bool(settings), base_name
        )
    else:
        tensors = open_tensors([weight_file])
    layers = layers_with(tensors, *_MARKS)
    if method == "compressed-tensors":
        with naming(layers[0] if layers else "config.json"):
            compressed.check_settings(settings)

    checkpoint, stored = Checkpoint(tensors), dict(tensors)
    any_g_idx = bool(layers_with(stored, "g_idx"))
    for name in layers:
        if method == NATIVE or f"{name}.record" in stored:
            checkpoint.add_native(name)
        else:
            with naming(name):
                reader = _reader(name, stored, method, settings, any_g_idx)
            checkpoint.add_foreign(name, reader)
    for key, tensor in checkpoint.tensors.items():
        if key.endswith(".weight") and not tensor.is_floating_point():
            raise ValueError(
                f"{key} is {tensor.dtype}, and the checkpoint lacks the scales that would decode it"
            )
    return checkpoint


def _reader(name: str, tensors: Tensors, method: str, settings: Settings, any_g_idx: bool) -> Reader:
    def has(*parts: str) -> bool:
        return any(f"{name}.{part}" in tensors for part in parts)

    if has("weight_packed", "weight_shape"):
        return compressed.reader(settings, name)
    if has("weight.absmax", *_BNB_STATES.values()):
        return bnb.reader_4bit("fp4" if has(_BNB_STATES["fp4"]) else "nf4")
    if has("SCB", "weight_format"):
        return bnb.READER_INT8
    if has("wf", "qscales_scales"):
        return greenbit.reader(has("qstatistic", "qzeros_scales"), any_g_idx)
    if has("zeros"):
        return alpaca.READER
    # Old AWQ configs name no method, but have keys that GPTQ's do not.
    if method == "awq" or (not method and ("zero_point" in settings or "version" in settings)):
        return awq.reader(settings)
    return gptq_layer.reader(settings, any_g_idx)

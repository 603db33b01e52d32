"""From a folder and its settings to a checkpoint in our format."""

from pathlib import Path
from typing import Any

from quantlinear.formats.checkpoint import Checkpoint, layers_with
from quantlinear.formats.files import open_tensors
from quantlinear.formats.folder import Folder, Tensors, find_weights


def read_settings(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    return config.get("quantization_config") or {}


def read_checkpoint(folder: Folder, settings: dict[str, Any], weight_file: Path | None = None) -> Checkpoint:
    if settings.get("quant_method") not in (None, "quantlinear"):
        raise ValueError(f"quant_method {settings['quant_method']!r} is not one that quantlinear reads")
    tensors = open_tensors([weight_file]) if weight_file else find_weights(folder, _is_packed, bool(settings))
    checkpoint = Checkpoint(tensors)
    for name in layers_with(tensors, "record"):
        checkpoint.add_native(name)
    return checkpoint


def _is_packed(tensors: Tensors) -> bool:
    return bool(layers_with(tensors, "record"))

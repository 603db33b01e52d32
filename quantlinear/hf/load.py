"""`quantlinear.load`: any checkpoint that we read, as a transformers model on our kernels."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch

from quantlinear import fusion
from quantlinear.config import QuantConfig
from quantlinear.formats.files import StoredTensor
from quantlinear.formats.reading import read_checkpoint
from quantlinear.formats.settings import NATIVE, SECTIONS, read_settings
from quantlinear.hf.adapters import HAS_ADAPTERS, base_source, trained_quantization, with_adapters
from quantlinear.hf.config import check_version, planned
from quantlinear.hf.source import (
    HUB_OPTIONS,
    generation_config,
    model_class,
    model_config,
    open_source,
)
from quantlinear.parallel.loading import RankPart, join_ranks


def load(
    name_or_path: str | os.PathLike[str],
    quantize: QuantConfig | None = None,
    fuse: bool = True,
    **kwargs: Any,
) -> Any:
    """Load a hub model, a folder, or one weight file that lies beside its config.json.

    A packed checkpoint is converted without requantizing. A float one is quantized as `quantize` says, one
    tensor at a time, or stays as it is. `fuse` applies `quantlinear.fuse`. Other arguments go to
    `from_pretrained`. The result is a transformers model or, if the folder holds adapters, a PEFT model.
    Under torchrun, `tp_plan="auto"` gives each rank its part of every layer, for inference.
    """
    quantize = quantize or kwargs.pop("quantization_config", None)
    if not isinstance(quantize, QuantConfig | None):
        raise TypeError(f"quantize must be a quantlinear.QuantConfig, got {type(quantize).__name__}")
    if option := next((key for key in ("bits", "load_in_4bit", "load_in_8bit") if key in kwargs), None):
        raise TypeError(f"load takes no {option}: pass quantize=quantlinear.QuantConfig(bits=...) instead")
    if kwargs.get("variant"):
        raise ValueError("load takes no variant: pass the path of the weight file instead")
    on_ranks = join_ranks(kwargs)
    hub_options = {key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs}
    named = open_source(name_or_path, **hub_options)
    source = base_source(named, hub_options)
    content = source.read("config.json")
    if content is None:
        raise FileNotFoundError(f"{source.name} has no config.json")
    settings = read_settings(source.folder.path, content)
    if settings.get("quant_method") == NATIVE:
        check_version(settings.get("format_version"))
    checkpoint = read_checkpoint(source.folder, settings, source.weight_file)
    if quantize and checkpoint.layers:
        raise ValueError(
            f"{source.name} is quantized already, and quantizing it again would lose accuracy: "
            "load it as it is, or start from the float model"
        )
    if not quantize and not checkpoint.layers and source is not named:
        quantize = trained_quantization(named)
    _check_depth(content, len(checkpoint.tensors))

    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    trust_remote_code = bool(kwargs.get("trust_remote_code"))
    if "config" in kwargs:
        config = deepcopy(kwargs.pop("config"))
    else:
        config, kwargs = model_config(source, content, **kwargs)
        kwargs.pop("name_or_path", None)
    for part in (config, config.get_text_config(decoder=True)):
        for section in (*SECTIONS, HAS_ADAPTERS):
            vars(part).pop(section, None)
    kind, saved = model_class(source, config, trust_remote_code), content.get("quantization_config")
    dtype = (config.dtype or _stored_dtype(checkpoint.tensors)) if dtype == "auto" else dtype
    part = RankPart(kind, config, checkpoint, quantize, dtype, kwargs.get("device_map")) if on_ranks else None
    if part:
        kind, quantize = part.model_class, None
    if not quantize:
        config.quantization_config = planned(checkpoint.layers, saved)
    kwargs.setdefault("generation_config", generation_config(source))
    loaded: Any = kind.from_pretrained(
        None,
        config=config,
        state_dict=checkpoint.tensors,
        quantization_config=quantize,
        dtype=dtype,
        **kwargs,
    )
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    if part:
        part.connect(model)
    model.config._commit_hash = source.commit
    model.name_or_path = model.config.name_or_path = source.name
    if fuse:
        fusion.fuse(model)
    model = with_adapters(model, named)
    return (model, loaded[1]) if kwargs.get("output_loading_info") else model


def _check_depth(content: Mapping[str, Any], tensors: int) -> None:
    """Other sizes are checked on the meta device, but each layer costs memory even there."""
    for key, value in content.items():
        if isinstance(value, dict):
            _check_depth(value, tensors)
        elif isinstance(value, int | float) and value > max(tensors, 1024):
            if key.strip().lower().endswith(("_layers", "n_layer", "_experts")):
                raise ValueError(f"config.json has {key}={value}, but the checkpoint only {tensors} tensors")


def _stored_dtype(tensors: Mapping[str, StoredTensor]) -> torch.dtype:
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    return max(floats, key=lambda tensor: torch.Size(tensor.shape).numel()).dtype if floats else torch.float32

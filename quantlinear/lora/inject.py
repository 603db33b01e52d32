"""Load a saved PEFT adapter onto a quantized model."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from torch import nn

from quantlinear import fusion
from quantlinear.formats.files import StoredTensor, open_tensors
from quantlinear.hf.adapters import ADAPTER_CONFIG
from quantlinear.hf.source import Source, open_source
from quantlinear.lora.checks import check_config, check_name, restoring_on_error
from quantlinear.lora.offloaded import seeming_resident
from quantlinear.lora.saving import adopt


def inject_lora(
    model: nn.Module, name_or_path: str | os.PathLike[str], name: str = "default", **hub_options: Any
) -> PeftModel:
    """Load a LoRA adapter from a folder or the Hub, and make it the active one.

    Returns the PEFT model: `model` itself if it is one already. If the adapter does not fit, the model is
    left as it was. `hub_options` are `subfolder`, `revision`, `token`, `cache_dir` and `local_files_only`.
    """
    check_name(model, name)
    loaded = list(getattr(model, "peft_config", ()))
    source = open_source(name_or_path, **hub_options)
    config = _read_config(source)
    files = source.folder.find("adapter_model.safetensors") or source.folder.find("adapter_model.bin")
    if not files:
        raise FileNotFoundError(f"{source.name} has no adapter_model.safetensors or adapter_model.bin")
    folder = str(source.folder.path)
    options: dict[str, Any] = {"torch_device": "cpu", "strict_adapter_check": "error"}
    try:
        tensors = open_tensors(files)
        _check_finite(tensors)
        with (
            restoring_on_error(model, name),
            _watching_base(model, tensors, loaded),
            seeming_resident(model, config),
        ):
            if isinstance(model, PeftModel):
                model.add_adapter(name, config)
                model.load_adapter(folder, name, **options)
                adapted = model
            else:
                adapted = PeftModel.from_pretrained(model, folder, name, config=config, **options)
            adapted.set_adapter(name, inference_mode=True)
    except (OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # PEFT, safetensors and pickle each raise their own kinds
        cause = f"it lacks the tensor {error}" if isinstance(error, KeyError) else _shortened(str(error))
        raise ValueError(f"cannot load the adapter {source.name}: {cause}") from error
    adopt(adapted)
    return fusion.fuse(adapted) if fusion.is_fused(adapted) else adapted


def _read_config(source: Source) -> LoraConfig:
    settings, path = source.read(ADAPTER_CONFIG), source.folder.path / ADAPTER_CONFIG
    if settings is None:
        raise FileNotFoundError(f"{source.name} has no {ADAPTER_CONFIG}")
    kind = settings.get("peft_type")
    if kind != "LORA":
        raise ValueError(f"{path} has peft_type {kind!r}, and only 'LORA' is supported")
    known = {field.name for field in dataclasses.fields(LoraConfig)}
    if unknown := sorted(key for key, value in settings.items() if value and key not in known):
        raise ValueError(f"{path} sets {', '.join(unknown)}, which this release of PEFT would ignore")
    settings = {key: value for key, value in settings.items() if key in known}
    check_config(settings)
    return LoraConfig(**{**settings, "inference_mode": True})


def _check_finite(tensors: dict[str, StoredTensor]) -> None:
    for key, tensor in tensors.items():
        if not tensor.read().isfinite().all():
            raise ValueError(f"{key} holds NaN or infinity")


@contextmanager
def _watching_base(model: nn.Module, tensors: dict[str, StoredTensor], others: list[str]) -> Iterator[None]:
    """An adapter may carry embeddings or biases, which PEFT writes over the base's own for good."""

    def plain(key: str) -> str:
        return key.removeprefix("base_model.model.").replace(".base_layer.", ".")

    carried = {plain(key) for key in tensors}
    state = model.state_dict(keep_vars=True)
    before = {
        plain(key): (tensor, tensor.detach().to("cpu", copy=True))
        for key, tensor in state.items()
        if plain(key) in carried and not tensor.is_meta
    }
    try:
        yield
        changed = [key for key, (tensor, old) in before.items() if not torch.equal(tensor.cpu(), old)]
        if changed and others:
            raise ValueError(
                f"it replaces the base's {changed[0]}, which would change the adapter {others[0]!r}"
            )
    except BaseException:
        for tensor, old in before.values():
            tensor.data.copy_(old)
        raise
    if changed:
        warnings.warn(
            f"the adapter replaces {len(changed)} of the base's own tensors, such as {changed[0]}. "
            "Disabling or deleting it does not bring them back.",
            stacklevel=4,
        )


def _shortened(message: str, limit: int = 600) -> str:
    """PEFT lists every tensor that does not fit."""
    return message if len(message) <= limit else message[:limit] + " ..."

"""The adapters that a folder holds, for `load`. PEFT is imported only if there are any."""

import warnings
from collections.abc import Mapping
from glob import escape
from typing import Any

from quantlinear.config import QuantConfig
from quantlinear.hf.source import Source, open_source

ADAPTER_CONFIG = "adapter_config.json"
# Names a folder's "adapters" and the "active" ones, and says whether its base was "marked" as below.
ADAPTER_LIST = "quantlinear_adapters_config.json"
# In the config of a base that was saved with its adapters. Saving another model there clears it.
HAS_ADAPTERS = "quantlinear_adapters"
_NAME_LISTS = ("adapters", "active")


def base_source(source: Source, hub_options: Mapping[str, Any]) -> Source:
    """The source itself or, if it holds an adapter and no model, the model that the adapter names."""
    if source.read("config.json") is not None or (adapter := first_adapter_config(source)) is None:
        return source
    name = adapter.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise ValueError(
            f"{source.name} holds an adapter that does not name its base: "
            "load the base, and add the adapter with quantlinear.inject_lora"
        )
    options = {key: value for key, value in hub_options.items() if key not in ("revision", "subfolder")}
    return open_source(name, revision=adapter.get("revision"), **options)


def first_adapter_config(source: Source) -> dict[str, Any] | None:
    """That of the active adapter, or None if the source has no adapters."""
    if not (listed := _read_list(source)):
        return None
    first = _subfolder((listed["active"] or listed["adapters"])[0])
    path = "/".join(filter(None, (first, ADAPTER_CONFIG)))
    source.folder.download([escape(path)])
    return source.read(path) or {}


def trained_quantization(source: Source) -> QuantConfig | None:
    """How the float base of the source's adapters was quantized as it loaded, if it was."""
    settings = (source.read(ADAPTER_LIST) or {}).get("quantize")
    try:
        return None if settings is None else QuantConfig(**settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f'{source.folder.path / ADAPTER_LIST} has an unusable "quantize": {error}') from None


def with_adapters(model: Any, source: Source) -> Any:
    """The model, or a PEFT model around it with the source's adapters."""
    listed = _read_list(source)
    if listed is None:
        return model
    base = source.read("config.json")
    if listed.get("marked") and base is not None and not base.get(HAS_ADAPTERS):
        warnings.warn(
            f"{source.name} holds adapters of a model that has since been saved over, so they are left out. "
            "quantlinear.inject_lora can still add them",
            stacklevel=3,
        )
        return model
    from quantlinear.lora.inject import inject_lora

    active = listed["active"]
    for name in listed["adapters"]:
        parts = source.options.get("subfolder"), _subfolder(name)
        options = source.options | {"subfolder": "/".join(filter(None, parts))}
        model = inject_lora(model, source.name, name, **options)
    if active:
        model.set_adapter(active[0], inference_mode=True)
        model.base_model.set_adapter(active if active[1:] else active[0], inference_mode=True)
    return model


def _read_list(source: Source) -> dict[str, Any] | None:
    """PEFT alone writes no list, and then the adapter at the top of the folder is the only one."""
    if not source.folder.find(ADAPTER_LIST):
        return None if source.read(ADAPTER_CONFIG) is None else dict.fromkeys(_NAME_LISTS, ("default",))
    listed = source.read(ADAPTER_LIST) or {}
    names, active = (listed.get(key, "") for key in _NAME_LISTS)
    if not (_are_names(names) and names and _are_names(active) and set(active) <= set(names)):
        raise ValueError(f'{source.folder.path / ADAPTER_LIST} must list "adapters" and the "active" ones')
    return listed


def _subfolder(name: str) -> str | None:
    return None if name == "default" else name


def is_adapter_name(name: Any) -> bool:
    return isinstance(name, str) and bool(name) and set(name).isdisjoint("./\\:")


def _are_names(names: Any) -> bool:
    return isinstance(names, list) and all(map(is_adapter_name, names))

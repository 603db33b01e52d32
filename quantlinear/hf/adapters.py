"""The adapters that a folder holds, for `load`. PEFT is imported only if there are any."""

import warnings
from collections.abc import Mapping
from typing import Any

from quantlinear.hf.source import Source, open_source

ADAPTER_CONFIG = "adapter_config.json"
# Names the adapters of a folder, and the active ones. Configs are all that is downloaded up front.
ADAPTER_LIST = "quantlinear_adapters_config.json"
# In the config of a base that was saved with its adapters. Saving another model there clears it.
HAS_ADAPTERS = "quantlinear_adapters"


def base_source(source: Source, hub_options: Mapping[str, Any]) -> Source:
    """The source itself or, if it holds an adapter and no model, the model that the adapter names."""
    adapter = None if source.read("config.json") is not None else source.read(ADAPTER_CONFIG)
    if adapter is None:
        return source
    name = adapter.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise ValueError(
            f"{source.name} holds an adapter that does not name its base: "
            "load the base, and add the adapter with quantlinear.inject_lora"
        )
    options = {key: value for key, value in hub_options.items() if key not in ("revision", "subfolder")}
    return open_source(name, revision=adapter.get("revision"), **options)


def with_adapters(model: Any, source: Source) -> Any:
    """The model, or a PEFT model around it with the source's adapters."""
    listed = source.read(ADAPTER_LIST)
    if listed is None and source.read(ADAPTER_CONFIG) is None:
        return model
    base = source.read("config.json")
    if listed is not None and base is not None and not base.get(HAS_ADAPTERS):
        warnings.warn(
            f"{source.name} holds adapters of a model that has since been saved over, so they are left out. "
            "quantlinear.inject_lora can still add them",
            stacklevel=3,
        )
        return model
    from quantlinear.lora.inject import inject_lora

    names: Any
    active: Any
    names, active = (listed.get("adapters"), listed.get("active")) if listed else (["default"], ["default"])
    if not (_are_names(names) and names and _are_names(active) and set(active) <= set(names)):
        raise ValueError(f'{source.folder.path / ADAPTER_LIST} must list "adapters" and the "active" ones')
    for name in names:
        parts = source.options.get("subfolder"), None if name == "default" else name
        options = source.options | {"subfolder": "/".join(filter(None, parts))}
        model = inject_lora(model, source.name, name, **options)
    if active:
        model.set_adapter(active[0], inference_mode=True)
        model.base_model.set_adapter(active if active[1:] else active[0], inference_mode=True)
    return model


def is_adapter_name(name: Any) -> bool:
    return isinstance(name, str) and bool(name) and set(name).isdisjoint("./\\:")


def _are_names(names: Any) -> bool:
    return isinstance(names, list) and all(map(is_adapter_name, names))

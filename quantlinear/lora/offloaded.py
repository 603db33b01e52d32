"""Add an adapter to a model that accelerate has offloaded. The adapter stays where its layer computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import has_offloaded_params
from peft import LoraConfig
from torch import nn

# These read, copy or replace the base's tensors outside its layers' calls, when they are not there.
_NEED_THE_BASE = ("use_dora", "modules_to_save", "trainable_token_indices")


@contextmanager
def seeming_resident(model: nn.Module, config: LoraConfig) -> Iterator[None]:
    """PEFT would put the adapter on the meta device beside the weights, and then place the model anew."""
    offloaded: list[Any] = [module for module in model.modules() if has_offloaded_params(module)]
    needs = [option for option in _NEED_THE_BASE if getattr(config, option)]
    needs += ["bias"] if config.bias != "none" else []
    if offloaded and needs:
        raise ValueError(f"an adapter with {needs[0]} needs a model that is not offloaded: merge it first")
    hidden = [
        (vars(module), "hf_device_map") for module in model.modules() if "hf_device_map" in vars(module)
    ]
    maps = [(table, key, table.pop(key)) for table, key in hidden]
    absent = [
        (module, name, parameter)
        for module in offloaded
        for name, parameter in module.named_parameters(recurse=False)
    ]
    try:
        for module, name, parameter in absent:
            one = parameter.new_zeros((), device=module._hf_hook.execution_device)
            module._parameters[name] = nn.Parameter(one.expand(parameter.shape), False)
        yield
    finally:
        for module, name, parameter in absent:
            module._parameters[name] = parameter.requires_grad_(False)
        for table, key, device_map in maps:
            table[key] = device_map

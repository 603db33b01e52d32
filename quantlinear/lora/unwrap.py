"""An adapted model without PEFT's wrappers, as new modules on the same tensors. The model is not touched."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from quantlinear.fusion.routes import innermost


class Unwrapped(NamedTuple):
    model: PreTrainedModel
    # By the plain model's module names:
    wrappers: dict[str, Any]  # PEFT's layers
    originals: dict[str, nn.Module]  # what an adapter's `modules_to_save` took the place of


def has_adapters(model: nn.Module) -> bool:
    kinds = PeftModel, BaseTunerLayer, AuxiliaryTrainingWrapper
    return any(isinstance(module, kinds) for module in model.modules())


def unwrap(model: Any, keep_saved_modules: bool) -> Unwrapped:
    """With `keep_saved_modules`, the active adapter's whole modules stay in the place of the base's."""
    if isinstance(model, PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError(f"{model.active_peft_config.peft_type.value} has no weights that can be merged")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"the adapted model must be a transformers model, got {type(model).__name__}")
    wrappers, originals = {}, {}

    def visit(module: Any, name: str) -> Any:
        if isinstance(module, ModulesToSaveWrapper):
            active = [] if module.disable_adapters else module.active_adapters
            if not (keep_saved_modules and active and active[0] in module.modules_to_save):
                return visit(module.original_module, name)
            originals[name] = module.original_module
            return visit(module.modules_to_save[active[0]], name)
        if isinstance(module, AuxiliaryTrainingWrapper):
            return visit(module.token_adapter, name)
        if isinstance(module, BaseTunerLayer):
            wrappers[name] = module
            module = innermost(module)  # type: ignore[arg-type]
        twin = shallow_copy(module)
        for key, child in module._modules.items():
            twin._modules[key] = None if child is None else visit(child, f"{name}.{key}".lstrip("."))
        return twin

    plain = visit(model, "")
    config = copy.deepcopy(model.config)
    for part in plain.modules():
        if isinstance(part, PreTrainedModel) and part.config is model.config:
            part.config = config
    vars(plain).pop("peft_config", None)
    plain._hf_peft_config_loaded = False
    return Unwrapped(plain, wrappers, originals)


def shallow_copy(module: nn.Module) -> Any:
    """Its children and tensors can be replaced without the original noticing."""
    twin = copy.copy(module)
    for table in ("_modules", "_parameters", "_buffers"):
        vars(twin)[table] = dict(vars(module)[table])
    return twin

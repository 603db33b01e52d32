"""What PEFT must not do to a packed base, and the undoing of an adapter that failed to load."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

from quantlinear.hf.adapters import is_adapter_name

# Values of init_lora_weights, by prefix, that take the adapter's starting value out of the base weight.
_REWRITING_INITS = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "astra": "Astra",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}


def check_config(settings: Mapping[str, Any]) -> None:
    """Refuse the LoRA settings whose adapter is right only on a base other than the loaded one."""
    init = settings.get("init_lora_weights")
    for prefix, method in _REWRITING_INITS.items():
        if str(init).lower().startswith(prefix):
            raise ValueError(
                f"{method} (init_lora_weights={init!r}) needs a rewritten base, and packed weights cannot be "
                "rewritten. Use a plain LoRA; PEFT converts most such adapters to one in "
                "save_pretrained(path_initial_model_for_weight_conversion=...)"
            )
    if settings.get("kasa_config") is not None:
        raise ValueError("KaSA (kasa_config) needs a rewritten base, and packed weights cannot be rewritten")
    if settings.get("layer_replication"):
        raise ValueError(
            "layer_replication needs a rewritten base: one with other layers than its config has"
        )
    if settings.get("use_qalora"):
        raise ValueError("QA-LoRA (use_qalora) pools its input, which PEFT does only for its own GPTQ layers")


def check_name(model: nn.Module, name: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not is_adapter_name(name):
        raise ValueError(
            f"an adapter's name is also a folder's, and has none of . / \\ : in it; got {name!r}"
        )
    if name in getattr(model, "peft_config", ()):
        raise ValueError(
            f"the model already has an adapter named {name!r}: pass another name=, "
            f"or call model.delete_adapter({name!r}) first"
        )


@contextmanager
def restoring_on_error(model: nn.Module, name: str) -> Iterator[None]:
    """Take every trace of the adapter `name` out of the model again, if the body raises."""
    modules = [(module, dict(module._modules), _peft_state(module)) for module in model.modules()]
    parameters = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        for module, children, state in modules:
            module._modules.clear()
            module._modules.update(children)
            for key in _peft_state(module).keys() - state.keys():
                del vars(module)[key]
            vars(module).update(state)
            vars(module).get("peft_config", {}).pop(name, None)
            if isinstance(module, nn.ParameterDict) and name in module:
                del module[name]
            if isinstance(module, AuxiliaryTrainingWrapper):
                module._adapters.discard(name)
            if isinstance(module, BaseTunerLayer):
                for table in vars(module).values():
                    if type(table) is dict and table is not module._modules:
                        table.pop(name, None)
        for parameter, requires_grad in parameters:
            parameter.requires_grad = requires_grad
        raise


def _peft_state(module: nn.Module) -> dict[str, Any]:
    keys = ("training", "peft_config", "active_adapter", "_active_adapter", "_disable_adapters")
    return {key: vars(module)[key] for key in keys if key in vars(module)}

"""From a projection module, with or without PEFT's LoRA wrapper, to the op's arguments.

It reads the modules' dictionaries, which is quicker than `nn.Module.__getattr__` and PEFT's properties.
Each one that is read here must also be listed in `memo._sources`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantlinear.layer import QuantLinear

# One projection's operands, format code and LoRA scale.
Route = tuple[tuple[Tensor | None, ...], int, float]
# A, B, the scale and B's bias.
Factors = tuple[Tensor, Tensor, float, Tensor | None]

HOOKED = "has a hook or a replaced forward"
FOREIGN = "is neither a QuantLinear nor a LoRA around one"


def is_lora(module: nn.Module) -> bool:
    """Whether this is PEFT's own wrapper, and no subclass. It goes by name, so that PEFT is not imported."""
    kind = type(module)
    return kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ == "Linear"


def innermost(module: nn.Module) -> nn.Module:
    """The layer under any number of PEFT wrappers."""
    while (base := module._modules.get("base_layer")) is not None:
        module = base
    return module


def intercepted(module: nn.Module) -> bool:
    """Whether calling the module runs anything but its class's forward."""
    state = module.__dict__
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:
        return True
    if state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return True
    return "forward" in state and has_own_forward(module)


def has_own_forward(module: nn.Module) -> bool:
    # Removing an accelerate hook leaves the class's forward behind as an attribute.
    forward = module.__dict__.get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def route(module: Any) -> Route | str:
    """The arguments with which the op computes `module(x)`, or the reason why the module must be called."""
    if type(module) is QuantLinear:
        return HOOKED if intercepted(module) else ((*module.operands(), None, None), module.format_code, 1.0)
    if not is_lora(module):
        return FOREIGN
    return HOOKED if intercepted(module) else route_lora(module)


def route_lora(wrapper: Any) -> Route | str:
    """`route` for what the wrapper's forward does, leaving its own hooks aside."""
    state = wrapper.__dict__
    children = state["_modules"]
    layer = children["base_layer"]
    if type(layer) is not QuantLinear:
        return "is not a LoRA directly around a QuantLinear"
    if intercepted(layer):
        return HOOKED
    if state["merged_adapters"]:
        return "has a merged adapter"

    active: list[Factors] = []
    names = () if state["_disable_adapters"] else state["_active_adapter"]
    for name in (names,) if type(names) is str else names:
        a = children["lora_A"]._modules.get(name)
        if a is None:
            continue
        if name in state["lora_variant"]:
            return "has a LoRA variant, such as DoRA"
        b, dropout = children["lora_B"]._modules[name], children["lora_dropout"]._modules[name]
        kind = type(dropout)
        if kind is not nn.Identity and (kind is not nn.Dropout or (dropout.training and dropout.p > 0)):
            return "has active dropout"
        if intercepted(a) or intercepted(b) or intercepted(dropout):
            return HOOKED
        if type(a) is not nn.Linear or type(b) is not nn.Linear:
            return "has LoRA factors that are not plain nn.Linear modules"
        of_a, of_b = a._parameters, b._parameters
        if "weight" not in of_a or "weight" not in of_b:
            return "has LoRA factors that FSDP has flattened"
        if of_a["bias"] is not None:
            return "has a bias on its A factor"
        active.append((of_a["weight"], of_b["weight"], state["scaling"][name], of_b["bias"]))  # type: ignore[arg-type]

    if not active:
        return (*layer.operands(), None, None), layer.format_code, 1.0
    lora_a, lora_b, scale, lora_bias = active[0]
    if len(active) == 1 and lora_bias is None and type(scale) is float:
        return (*layer.operands(), lora_a, lora_b), layer.format_code, scale
    return _combined(layer, active)


def _combined(layer: QuantLinear, active: Sequence[Factors]) -> Route:
    """Several adapters are one of their total rank, and their biases join the layer's."""
    *weight, bias = layer.operands()
    for _, _, scale, lora_bias in active:
        if lora_bias is not None:
            bias = lora_bias.float() * scale if bias is None else lora_bias.float() * scale + bias
    lora_a, lora_b, scale, _ = active[0]
    if len(active) > 1 or type(scale) is not float:
        lora_a = torch.cat([a.float() * scale for a, _, scale, _ in active])
        lora_b, scale = torch.cat([b.float() for _, b, _, _ in active], 1), 1.0
    return (*weight, bias, lora_a, lora_b), layer.format_code, scale

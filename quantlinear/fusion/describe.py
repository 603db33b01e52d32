"""How each layer runs at this moment, in words."""

from typing import Any

from torch import nn

from quantlinear.fusion.classes import has_global_hooks
from quantlinear.fusion.gated import activation_is_unchanged
from quantlinear.fusion.group import why_not_handed
from quantlinear.fusion.plan import Plan
from quantlinear.fusion.routes import has_own_forward, innermost, is_lora, route, route_lora
from quantlinear.layer import QuantLinear
from quantlinear.ops import Activation


def describe(model: nn.Module) -> dict[nn.Module, str]:
    """For each QuantLinear: the layers that it shares a call with or why there are none, and its LoRA."""
    descriptions: dict[nn.Module, str] = {}
    for parent in model.modules():
        for name, child in parent.named_children():
            layer = innermost(child)
            if isinstance(layer, QuantLinear) and layer not in descriptions:
                descriptions[layer] = _describe(parent, name, child)
    if isinstance(model, QuantLinear):
        descriptions[model] = "unfused: it has no parent"
    return descriptions


def _describe(parent: nn.Module, name: str, child: nn.Module) -> str:
    plan: Plan | None = vars(parent).get("_fusion_plan")
    if plan is None:
        return "unfused: ql.fuse has not been called"
    if has_global_hooks():
        return "unfused: a global module hook is registered"
    obstacle = plan.obstacle or _replaced_forward(parent)
    group = None if obstacle else next((names for names in plan.groups if name in names), None)
    if group is not None:
        return _describe_group(parent, plan, group, child)

    routed = bool(plan.groups) and not obstacle and name in plan.singles
    found = route(child) if routed else route_lora(child) if "_fusion_plan" in vars(child) else None
    if obstacle:
        return f"unfused: {type(parent).__name__} {obstacle}{_lora(child, found)}"
    return f"alone: no other quantized layer provably takes its input{_lora(child, found)}"


def _describe_group(parent: Any, plan: Plan, group: tuple[str, ...], child: nn.Module) -> str:
    fused = f"fused {'+'.join(group)}"
    modules = {name: parent._modules[name] for name in group}
    called = [
        f"{name} {found}" for name, module in modules.items() if isinstance(found := route(module), str)
    ]
    if called:
        for name, module in modules.items():
            if reason := why_not_handed(module):
                return f"unfused: {name} {reason}{_lora(child, route(child))}"
        return f"{fused}, still called as modules: {called[0]}{_lora(child, None)}"
    if plan.gated is not None and activation_is_unchanged(parent, plan.gated):
        fused += f" with {Activation(plan.gated.activation).name.lower()}"
    return fused + _lora(child, route(child))


def _replaced_forward(parent: nn.Module) -> str | None:
    wrapped = getattr(vars(parent).get("_old_forward"), "__func__", None)
    return (
        "has a replaced forward" if has_own_forward(parent) and wrapped is not type(parent).forward else None
    )


def _lora(child: nn.Module, found: Any) -> str:
    if not is_lora(child):
        return ""
    if found is None:
        return "; LoRA by PEFT"
    if isinstance(found, str):
        return f"; LoRA by PEFT, as it {found}"
    return "" if found[0][-1] is None else "; LoRA in the kernel"

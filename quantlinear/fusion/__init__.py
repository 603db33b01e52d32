"""q/k/v and gate/up in one call each, adapters included, with no change to the model's code or tensors.

`plan` decides once what a module's forward allows. `routes` decides at each call what its children allow.
"""

from typing import TypeVar

from torch import nn

from quantlinear.derived import plain_class
from quantlinear.fusion.classes import set_fused
from quantlinear.fusion.describe import describe
from quantlinear.fusion.plan import Plan, plan_for
from quantlinear.fusion.routes import innermost, is_lora
from quantlinear.layer import QuantLinear

__all__ = ["describe", "fuse", "is_fused", "unfuse"]

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model) -> Model:
    """Make quantized layers that take the same input share one kernel call, with their LoRA adapters.

    It works in place, copies no weight, and may be called again after the model has changed. What cannot be
    proved safe stays as it is, and `explain` gives the reason.
    """
    _check_module(model)
    routed_by_parent: set[nn.Module | None] = set()
    for module in model.modules():
        if is_lora(module):
            needed = isinstance(innermost(module), QuantLinear) and module not in routed_by_parent
            set_fused(module, Plan() if needed else None, needed)
        elif any(isinstance(innermost(child), QuantLinear) for child in module.children()):
            plan = plan_for(module, plain_class(module).forward)
            set_fused(module, plan, bool(plan.groups))
            if plan.groups:
                routed_by_parent.update(module._modules[name] for name in sum(plan.groups, plan.singles))
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place."""
    _check_module(model)
    for module in model.modules():
        if "_fusion_plan" in vars(module):
            set_fused(module, None, False)
    return model


def is_fused(model: nn.Module) -> bool:
    """Whether `fuse` has been called on the model or a part of it, and not undone."""
    return any("_fusion_plan" in vars(module) for module in model.modules())


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")

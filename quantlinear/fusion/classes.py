"""The generated subclasses through which a fused module runs its own, unchanged forward.

That forward is given a stand-in for `self`, on which each projection is a `Member` of a group. The stand-in
lives for one call, so no result can outlive the input and the weights that it came from, and threads share
nothing.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

from quantlinear.derived import derived, namesake, plain_class
from quantlinear.fusion.gated import run_gated
from quantlinear.fusion.group import Group, Member
from quantlinear.fusion.memo import Memos
from quantlinear.fusion.plan import Plan
from quantlinear.fusion.routes import is_lora, route_lora
from quantlinear.ops.functional import call

_set = object.__setattr__


def has_global_hooks() -> bool:
    """These see every module's call, so none may be skipped."""
    return bool(
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )


def set_fused(module: nn.Module, plan: Plan | None, fused: bool) -> None:
    """Record the plan, which `explain` reads even if nothing is fused, and set the module's class."""
    for key, value in (("_fusion_plan", plan), ("_fusion_memos", Memos() if fused else None)):
        if value is None:
            vars(module).pop(key, None)
        else:
            vars(module)[key] = value
    old, plain = type(module), plain_class(module)
    if old is not plain and old is not derived(plain, _fused_methods):
        return  # FSDP has derived a class from ours, whose forward does nothing new without a plan
    new = derived(plain, _fused_methods) if fused else plain
    module.__class__ = new
    # accelerate keeps the forward that it wraps as a bound method.
    for name in ("forward", "_old_forward"):
        if getattr(module.__dict__.get(name), "__func__", None) is old.forward:
            module.__dict__[name] = MethodType(new.forward, module)


def _fused_methods(plain: Any) -> dict[str, Any]:
    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A move may replace the Parameters, and a memo would keep the old ones in memory.
        vars(self).get("_fusion_memos", {}).clear()
        return plain._apply(self, *args, **kwargs)

    forward = _lora_forward(plain) if is_lora(plain.__new__(plain)) else _parent_forward(plain)
    return {"_fusion_plan": None, "forward": forward, "_apply": _apply}


def _parent_forward(plain: Any) -> Callable[..., Any]:
    examined = plain.forward

    @wraps(examined)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        plan = self._fusion_plan
        if plan is None or plain.forward is not examined or has_global_hooks():
            return plain.forward(self, *args, **kwargs)
        if plan.gated is not None and len(args) == 1 and not kwargs:
            result = run_gated(self, plan.gated, args[0])
            if result is not None:
                return result
        return examined(_stand_in(self, plan), *args, **kwargs)

    return forward


def _lora_forward(plain: Any) -> Callable[..., Any]:
    """For an adapted layer whose parent is not fused."""

    @wraps(plain.forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (args or kwargs or self._fusion_plan is None or has_global_hooks()):
            found = route_lora(self)
            if not isinstance(found, str):
                return call(x, found[0], (found[1],), (found[2],), 0)[0]
        return plain.forward(self, x, *args, **kwargs)

    return forward


def _stand_in(parent: Any, plan: Plan) -> Any:
    members = {name: Member(parent, name) for name in plan.singles}
    for names in plan.groups:
        group = Group(parent, names)
        for name in names:
            members[name] = Member(parent, name, group)
    if torch.compiler.is_compiling():
        return _TracedStandIn(parent, members)
    # Sharing the parent's dictionary makes every other attribute the parent's own, at no cost.
    stand_in = object.__new__(_stand_in_class(parent._plain_class, tuple(members)))
    _set(stand_in, "__dict__", parent.__dict__)
    for name, member in members.items():
        _set(stand_in, name, member)
    return stand_in


@cache
def _stand_in_class(plain: Any, names: tuple[str, ...]) -> Any:
    return namesake(plain, {"__slots__": names})


class _TracedStandIn:
    """Dynamo cannot follow a shared dictionary, and look-ups cost nothing once they are compiled."""

    _parent: nn.Module
    _members: dict[str, Member]

    def __init__(self, parent: nn.Module, members: dict[str, Member]) -> None:
        super().__setattr__("_parent", parent)
        super().__setattr__("_members", members)

    def __getattr__(self, name: str) -> Any:
        return self._members[name] if name in self._members else getattr(self._parent, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parent, name, value)

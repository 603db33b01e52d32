"""The proof that a module computes `down(activation(gate(x)) * up(x))`, and the call that relies on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from quantlinear.fusion.bypass import bypass, project
from quantlinear.fusion.bytecode import only_called, steps_of
from quantlinear.fusion.routes import intercepted
from quantlinear.ops import Activation


class Gated(NamedTuple):
    gate: str
    up: str
    down: str
    activation: int
    attribute: str | None  # the parent's name for the activation, unless its forward calls torch's directly
    function: Any  # what that attribute was when it was checked


@dataclass(frozen=True)
class _Term:
    """A symbolic tensor. It records calls and products, and anything else that is done to it raises."""

    operation: Any  # the name of an attribute of the module, "*", or one of torch's activations
    operands: tuple[_Term, ...] = ()

    def __mul__(self, other: _Term) -> _Term:
        return _Term("*", (self, other))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (F.silu, F.gelu):
            return NotImplemented
        return _Term(partial(function, **(kwargs or {})), args)


def prove_gated(parent: nn.Module, forward: Callable[..., Any], pair: tuple[str, ...]) -> Gated | None:
    """Run the forward on symbols. It has no branch and sees no setting, so one run covers every call."""
    steps = steps_of(forward)
    if len(pair) != 2 or hasattr(forward, "__wrapped__") or any(step.kind == "branch" for step in steps):
        return None
    calls = {name: lambda term, name=name: _Term(name, (term,)) for name in only_called(steps)}
    x = _Term("x")
    try:
        result = forward(SimpleNamespace(**calls), x)
    except Exception:  # the module's own code met a symbol where it needs a tensor
        return None
    match result:
        case _Term(str(down), (_Term("*", (left, right)),)) if down in parent._modules:
            for activated, linear in ((left, right), (right, left)):
                match activated, linear:
                    case _Term(step, (_Term(gate, (first,)),)), _Term(up, (second,)):
                        if {gate, up} == set(pair) and first is second is x:
                            return _with_activation(parent, gate, up, down, step, set(calls))
    return None


def _with_activation(
    parent: nn.Module, gate: str, up: str, down: str, step: Any, called: set[str]
) -> Gated | None:
    attribute = step if isinstance(step, str) else None
    function = step if attribute is None else getattr(parent, attribute)
    if called - {gate, up, down, attribute}:
        return None
    if attribute is not None and attribute not in parent._modules and attribute not in vars(parent):
        return None  # a method, which can read the module's settings
    activation = _identify(function)
    if activation is None:
        return None
    return Gated(gate, up, down, int(activation), attribute, None if attribute is None else function)


def _identify(function: Any) -> Activation | None:
    """The kernels' activation that equals this one, near zero and out to where a clamp would show."""
    if isinstance(function, nn.Module):
        if function.state_dict() or function._modules:
            return None
        function = partial(type(function).forward, function)
    magnitudes = torch.logspace(-3, 9, 241, dtype=torch.float64, device="cpu")
    points = torch.cat([-magnitudes, magnitudes])
    try:
        values = function(points.clone())
    except Exception:  # not a function of one float64 tensor on the CPU
        return None
    for activation in (Activation.SILU, Activation.GELU, Activation.GELU_TANH):
        if values.shape == points.shape and torch.allclose(values.double(), activation.apply(points), 1e-8):
            return activation
    return None


def activation_is_unchanged(parent: nn.Module, gated: Gated) -> bool:
    name = gated.attribute
    if name is None:
        return True
    module = parent._modules.get(name)
    if module is None:
        return getattr(parent, name) is gated.function
    return module is gated.function and not intercepted(module)


def run_gated(parent: nn.Module, gated: Gated, x: Tensor) -> Tensor | None:
    """The module's result in two calls of the op, or None if a child must be called."""
    if not activation_is_unchanged(parent, gated):
        return None
    hidden = bypass(parent, (gated.gate, gated.up), x, gated.activation)
    return None if hidden is None else project(parent, gated.down, hidden[0])

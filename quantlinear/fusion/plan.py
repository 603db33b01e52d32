"""Which of a module's projections can share a call."""

from typing import Any, NamedTuple

from torch import nn

from quantlinear.fusion.bytecode import asks_for_its_class, only_called, shared_input_runs, steps_of
from quantlinear.fusion.gated import Gated, prove_gated
from quantlinear.fusion.routes import innermost
from quantlinear.layer import QuantLinear


class Plan(NamedTuple):
    """It names children and holds none, since PEFT, for one, replaces them after fusing."""

    groups: tuple[tuple[str, ...], ...] = ()  # each in the order of its calls
    singles: tuple[str, ...] = ()  # share no input, but their adapters still go into the op
    gated: Gated | None = None
    obstacle: str | None = None  # why the forward was not examined


def plan_for(parent: nn.Module, forward: Any) -> Plan:
    """`forward` is that of the parent's own class."""
    steps = steps_of(forward)
    if not steps:
        return Plan(obstacle="has no forward that is written in Python")
    if asks_for_its_class(forward):
        return Plan(obstacle="uses super() or its own class in its forward")
    if hasattr(parent, "save_pretrained"):
        return Plan(obstacle="is a whole model, whose class must stay as it is")

    called = only_called(steps)
    layers = {name: innermost(child) for name, child in parent.named_children() if name in called}
    linears = {name for name, layer in layers.items() if isinstance(layer, nn.Linear)}
    left = [name for name, layer in layers.items() if type(layer) is QuantLinear]
    groups = []
    for run in shared_input_runs(steps, linears):
        group = tuple(name for name in run if name in left)
        if len(group) > 1:
            groups.append(group)
            left = [name for name in left if name not in group]
    gated = None
    if len(groups) == 1 and len({layers[name].out_features for name in groups[0]}) == 1:
        gated = prove_gated(parent, forward, groups[0])
    return Plan(tuple(groups), tuple(left), gated)

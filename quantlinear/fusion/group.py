"""Projections of one input, for the length of one call of their parent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantlinear.fusion.bypass import bypass, project
from quantlinear.fusion.routes import FOREIGN, has_own_forward, innermost, is_lora
from quantlinear.layer import QuantLinear
from quantlinear.ops.functional import call


def _version(x: Tensor) -> int | None:
    """The count of in-place changes to x, where torch keeps one."""
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def why_not_handed(module: nn.Module) -> str | None:
    """Why the packed product of a module that must be called cannot be computed ahead of that call."""
    layer = innermost(module)
    if type(layer) is not QuantLinear or not (module is layer or is_lora(module)):
        return FOREIGN
    if module is not layer and module.base_layer is not layer:
        return "has several PEFT wrappers"
    if type(layer.qweight) is not nn.Parameter or layer.qweight.is_meta:
        return "is offloaded or sharded"
    for part in (module, layer):
        if part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks:
            return "has a hook that may replace its input"
        # accelerate's forward only moves tensors, and passes keywords on.
        if part._forward_hooks_with_kwargs or (has_own_forward(part) and not hasattr(part, "_hf_hook")):
            return "has a hook or a forward that would meet an unknown keyword"
    return None


class Group:
    """The first member's call computes every member's result. Each is given out once, for the same input."""

    input: Tensor | None = None
    version: int | None = None
    handed = False

    def __init__(self, parent: Any, names: tuple[str, ...]) -> None:
        self.parent, self.names = parent, names
        self.results: dict[str, Tensor] = {}

    def run(self, name: str, x: Tensor) -> Tensor:
        if name == self.names[0]:
            self._launch(x)
        result = self.results.pop(name, None)
        if result is None or not self._holds(x):
            return project(self.parent, name, x)
        if self.handed:
            return self.parent._modules[name](x, handed=lambda input: result if self._holds(input) else None)
        return result

    def _holds(self, x: Tensor) -> bool:
        return x is self.input and (self.version is None or x._version == self.version)

    def _launch(self, x: Tensor) -> None:
        self.input, self.version = x, _version(x)
        results = bypass(self.parent, self.names, x)
        # Other code runs between members that are called, so a change to x must be detectable.
        self.handed = results is None and self.version is not None
        if self.handed:
            results = _packed_products([self.parent._modules[name] for name in self.names], x)
        self.results = {} if results is None else dict(zip(self.names, results, strict=True))


def _packed_products(modules: Sequence[nn.Module], x: Tensor) -> list[Tensor] | None:
    layers: list[Any] = [innermost(module) for module in modules]
    if any(map(why_not_handed, modules)) or any(layer.qweight.device != x.device for layer in layers):
        return None
    operands = [tensor for layer in layers for tensor in (*layer.operands(), None, None)]
    return call(x, operands, [layer.format_code for layer in layers], [1.0] * len(layers), 0)


class Member:
    """What a parent's forward finds in the place of one projection."""

    def __init__(self, parent: Any, name: str, group: Group | None = None) -> None:
        self._place = parent, name, group

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parent, name, group = self._place
        if kwargs or len(args) != 1:
            return parent._modules[name](*args, **kwargs)
        return project(parent, name, args[0]) if group is None else group.run(name, args[0])

    def __getattr__(self, attribute: str) -> Any:
        parent, name, _ = self._place
        return getattr(parent._modules[name], attribute)

"""Projections of one input, for the length of one call of their parent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantlinear.fusion.routes import bypass, has_own_forward, innermost, is_lora, project
from quantlinear.layer import QuantLinear
from quantlinear.ops.functional import call


def version(x: Tensor) -> int | None:
    """The count of in-place changes to x, where torch keeps one."""
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def why_not_handed(module: nn.Module) -> str | None:
    """Why the packed product of a module that must be called cannot be computed ahead of that call."""
    layer = innermost(module)
    if type(layer) is not QuantLinear or not (module is layer or is_lora(module)):
        return "is neither a QuantLinear nor a LoRA around one"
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

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self.input: Tensor | None = None
        self.version: int | None = None
        self.results: list[Any] = []
        self.handed = False

    def run(self, index: int, x: Tensor) -> Tensor:
        if index == 0:
            self._launch(x)
        elif not self._holds(x) or self.results[index] is None:
            return project(self.modules[index], x)
        result, self.results[index] = self.results[index], None
        if result is None:
            return project(self.modules[index], x)
        if self.handed:
            return self.modules[index](x, handed=lambda input: result if self._holds(input) else None)
        return result

    def _holds(self, x: Tensor) -> bool:
        return x is self.input and (self.version is None or x._version == self.version)

    def _launch(self, x: Tensor) -> None:
        self.input, self.version = x, version(x)
        results = bypass(x, self.modules)
        # Other code runs between the members from here on, so a change to x must be detectable.
        self.handed = results is None and self.version is not None and self._can_hand(x)
        if self.handed:
            layers: list[Any] = [innermost(module) for module in self.modules]
            operands = [tensor for layer in layers for tensor in (*layer.operands(), None, None)]
            results = call(x, operands, [layer.format_code for layer in layers], [1.0] * len(layers), 0)
        self.results = [None] * len(self.modules) if results is None else list(results)

    def _can_hand(self, x: Tensor) -> bool:
        return all(
            why_not_handed(module) is None and innermost(module).qweight.device == x.device
            for module in self.modules
        )


class Member:
    """What a parent's forward finds in the place of one projection."""

    def __init__(self, module: nn.Module, group: Group | None = None, index: int = 0) -> None:
        self._module, self._group, self._index = module, group, index

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return self._module(*args, **kwargs)
        if self._group is None:
            return project(self._module, args[0])
        return self._group.run(self._index, args[0])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

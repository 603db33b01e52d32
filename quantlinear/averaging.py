"""Keep packed tensors out of `torch.optim.swa_utils.AveragedModel`'s averages.

It mixes every parameter in floating point, integers too, and so loses the low bits of packed words. A guard
in the tensors themselves would need a Parameter subclass, which slows every call of the op.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from quantlinear.derived import derived, plain_class
from quantlinear.weight import WeightFormat
from quantlinear.weight.packed import TENSOR_NAMES


@cache
def watch_for_averaging() -> None:
    """To be called when a packed layer is copied, which is an `AveragedModel`'s first act."""
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, AveragedModel) and child is not None and _packed_layers(child):
        parent.__class__ = derived(plain_class(parent), _averaging_methods)


def _averaging_methods(plain: Any) -> dict[str, Any]:
    def update_parameters(self: AveragedModel, model: nn.Module) -> None:
        """Average the float tensors. The packed ones follow the model's, as buffers do."""
        copies, originals = _packed_layers(self.module), _packed_layers(model)
        for copy, original in zip(copies, originals, strict=True):
            for name, tensor in original.packed.tensors().items():
                getattr(copy, name).copy_(tensor)
        with _without_packed_tensors([*copies, *originals]):
            plain.update_parameters(self, model)

    return {"update_parameters": update_parameters}


def _packed_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(vars(module).get("format"), WeightFormat)]


@contextmanager
def _without_packed_tensors(layers: list[Any]) -> Iterator[None]:
    entries = [(layer._parameters, name) for layer in layers for name in TENSOR_NAMES]
    entries += [(layer._buffers, "record") for layer in layers]
    held = [(table, name, table[name]) for table, name in entries]
    try:
        for table, name in entries:
            table[name] = None
        yield
    finally:
        for table, name, tensor in held:
            table[name] = tensor

"""The op's arguments for a parent's children, kept for as long as nothing that they came from has changed.

Weights flush the processor's caches between two calls of a layer, so following PEFT's modules costs about a
hundred trips to memory. A memo reads one version number for each dictionary instead, as dynamo's guards do.
It holds the Parameters themselves and never a copy, so their values cannot be stale either.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch.utils.hooks import RemovableHandle

from quantlinear.fusion.routes import is_lora

# Operands, format codes and LoRA scales.
Arguments = tuple[list[Tensor | None], list[int], list[float]]

# In Python 3.13.0, setting an object's attribute leaves the version of its dictionary as it was.
_VERSIONS_FOLLOW_ATTRIBUTES = sys.version_info[:3] != (3, 13, 0)


class Memo:
    __slots__ = ("arguments", "children", "copies", "last_hook", "lists", "tables", "versions")

    def __init__(self, children: dict[str, Any], names: Sequence[str], arguments: Arguments) -> None:
        self.children, self.arguments, self.last_hook = children, arguments, RemovableHandle.next_id
        sources = [source for name in names for source in _sources(children[name])]
        self.tables = [children, *(source for source in sources if isinstance(source, dict))]
        self.versions = list(map(dict_version, self.tables))
        self.lists = [source for source in sources if isinstance(source, list)]
        self.copies = [list(items) for items in self.lists]

    def holds(self, children: dict[str, Any]) -> bool:
        return (
            _VERSIONS_FOLLOW_ATTRIBUTES
            and children is self.children  # DataParallel's replicas share their original's memos
            and self.last_hook == RemovableHandle.next_id  # torch counts every hook that is registered
            and self.versions == list(map(dict_version, self.tables))
            and self.lists == self.copies
        )


def _sources(module: Any) -> Iterator[Any]:
    """The dictionaries and lists in which `route` reads a module, hooks aside."""
    state = vars(module)
    yield state
    if isinstance(module, nn.Linear):
        yield module._parameters
    if not is_lora(module):
        return
    children = module._modules
    yield from (children, state["scaling"], state["merged_adapters"], state["_active_adapter"])
    yield from _sources(children["base_layer"])
    for part in ("lora_A", "lora_B", "lora_dropout"):
        yield children[part]._modules
        for name in module.active_adapters:
            if name in children[part]:
                yield from _sources(children[part][name])


class Memos(dict[tuple[str, ...], Memo]):
    """A parent's memos, by the names of their children. A copy or a pickle starts empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Memos, ()

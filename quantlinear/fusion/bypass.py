"""One call of the op in the place of calls of a parent's children.

Weights flush the processor's caches between two calls of a layer, so following PEFT's modules costs about a
hundred trips to memory, one after the other. A `Memo` keeps the op's arguments with every dictionary entry
that they came from, and checks those from flat tuples, which takes under half as long. It holds the
Parameters themselves and never a copy, so their values cannot be stale either.
"""

from collections.abc import Iterator, Sequence
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from quantlinear.fusion.routes import is_lora, route
from quantlinear.ops.functional import call

Arguments = tuple[list[Tensor | None], list[int], list[float]]

_LORA_STATE = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")
_LORA_PARTS = ("lora_A", "lora_B", "lora_dropout")


def bypass(parent: Any, names: tuple[str, ...], x: Tensor, activation: int = 0) -> list[Tensor] | None:
    """The named children's results, or None if any of them must be called."""
    children = parent._modules
    if is_compiling():  # dynamo keeps a memo of its own
        arguments = _arguments(children, names)
    else:
        memos = parent._fusion_memos
        memo = memos.get(names)
        if memo is not None and memo.holds(children):
            operands, formats, scales = memo.arguments
            return call(x, operands, formats, scales, activation)
        memos.pop(names, None)
        last_hook, arguments = RemovableHandle.next_id, _arguments(children, names)
        if arguments is not None and all(t is None or type(t) is nn.Parameter for t in arguments[0]):
            memos[names] = Memo(children, names, arguments, last_hook)
    return None if arguments is None else call(x, *arguments, activation)


def project(parent: Any, name: str, x: Tensor) -> Tensor:
    """One child's result, with its adapters inside the op where that is the same."""
    results = bypass(parent, (name,), x)
    return parent._modules[name](x) if results is None else results[0]


def _arguments(children: dict[str, Any], names: Sequence[str]) -> Arguments | None:
    operands: list[Tensor | None] = []
    formats, scales = [], []
    for name in names:
        found = route(children[name])
        if isinstance(found, str):
            return None
        operands += found[0]
        formats.append(found[1])
        scales.append(found[2])
    return operands, formats, scales


class Memo:
    __slots__ = ("arguments", "children", "copies", "keys", "last_hook", "lists", "tables", "values")

    def __init__(
        self, children: dict[str, Any], names: Sequence[str], arguments: Arguments, last_hook: int
    ) -> None:
        self.children, self.arguments, self.last_hook = children, arguments, last_hook
        entries = [(children, name) for name in names]
        entries += [entry for name in names for entry in _entries(children[name])]
        self.tables, self.keys = zip(*entries, strict=True)
        self.values = tuple(map(dict.get, self.tables, self.keys))
        self.lists = [value for value in self.values if isinstance(value, list)]
        self.copies = [list(items) for items in self.lists]

    def holds(self, children: dict[str, Any]) -> bool:
        return (
            children is self.children  # DataParallel's replicas share their original's memos
            and self.last_hook == RemovableHandle.next_id  # torch counts every hook that is registered
            and all(map(is_, map(dict.get, self.tables, self.keys), self.values))
            and self.lists == self.copies
        )


def _entries(module: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """What `route` reads of a module, hooks aside."""
    state = vars(module)
    yield state, "forward"
    yield from ((module._parameters, key) for key in module._parameters)
    if isinstance(module, nn.Dropout):
        yield from ((state, "training"), (state, "p"))
    if not is_lora(module):
        return
    children = module._modules
    yield from ((state, key) for key in _LORA_STATE)
    yield from ((children, key) for key in ("base_layer", *_LORA_PARTS))
    yield from _entries(children["base_layer"])
    for name in module.active_adapters:
        yield state["scaling"], name
        for part in _LORA_PARTS:
            yield children[part]._modules, name
            if name in children[part]:
                yield from _entries(children[part][name])


class Memos(dict[tuple[str, ...], Memo]):
    """A parent's memos, by the names of their children. A copy or a pickle starts empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Memos, ()

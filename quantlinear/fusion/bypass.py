"""One call of the op in the place of calls of a parent's children."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from quantlinear.fusion.memo import Arguments, Memo
from quantlinear.fusion.routes import route
from quantlinear.ops.functional import call


def bypass(parent: Any, names: tuple[str, ...], x: Tensor, activation: int = 0) -> list[Tensor] | None:
    """The named children's results, or None if any of them must be called."""
    children = parent._modules
    if is_compiling():  # dynamo keeps a memo of its own
        arguments = _arguments(children, names)
    elif (memo := parent._fusion_memos.get(names)) is not None and memo.holds(children):
        arguments = memo.arguments
    else:
        arguments = _remembered_arguments(parent, names)
    if arguments is None:
        return None
    operands, formats, scales = arguments
    return call(x, operands, formats, scales, activation)


def project(parent: Any, name: str, x: Tensor) -> Tensor:
    """One child's result, with its adapters inside the op where that is the same."""
    results = bypass(parent, (name,), x)
    return parent._modules[name](x) if results is None else results[0]


def _remembered_arguments(parent: Any, names: tuple[str, ...]) -> Arguments | None:
    parent._fusion_memos.pop(names, None)
    arguments = _arguments(parent._modules, names)
    # Anything but a Parameter was computed for this call, or stands in for one.
    if arguments is not None and all(t is None or type(t) is nn.Parameter for t in arguments[0]):
        parent._fusion_memos[names] = Memo(parent._modules, names, arguments)
    return arguments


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

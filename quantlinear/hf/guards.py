"""Check a model's modules once for each `generate`, where dynamo would check them for each token.

Dynamo keeps some 200 guards for a block, and several times as many with an adapter. Those that read a
module's own attributes are dropped, and a fingerprint of the same attributes chooses the graph instead.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from quantlinear.fusion.memo import Memos

_SUBMODULE = r"[\w\[\]]+(\._modules\['[^']+'\])+"
# A submodule, its type, an attribute, an item of that, or a part of its plan. Deeper guards stay.
_FINGERPRINTED = re.compile(rf"type\({_SUBMODULE}\)|{_SUBMODULE}(\.\w+(\[[^]]+\])?|\._fusion_plan\b.*)?")
# The layers of a `TrimmedCache` differ from its first in their windows, and as the model's blocks do.
_LATER_CACHE_LAYER = re.compile(r"[\w\[\]']*(cache|past_key_values)('\])?\.layers\[[1-9]\d*\].*")
_PLAIN = frozenset({type(None), bool, int, float, str})


def keep_uncovered(guards: Sequence[Any]) -> list[bool]:
    """A `guard_filter_fn` for a graph of the whole model."""
    return [not (_FINGERPRINTED.fullmatch(g.name) or _LATER_CACHE_LAYER.fullmatch(g.name)) for g in guards]


def fingerprint(model: nn.Module) -> bytes:
    """Changes with every attribute of every submodule, though not with the values in a tensor."""
    first_seen: dict[int, int] = {}

    def outline(value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, dict):
            # Most of a module's attributes are empty tables of hooks.
            filled = (pair for pair in value.items() if not isinstance(pair[1], dict) or pair[1])
            return [(key, outline(item)) for key, item in filled if not isinstance(item, Memos)]
        if isinstance(value, list | tuple):
            return [outline(item) for item in value]
        if isinstance(value, set):
            return sorted(map(repr, value))
        if id(value) in first_seen:  # a graph relies on which tensors and modules are tied
            return first_seen[id(value)], "again"
        first_seen[id(value)] = len(first_seen)
        if isinstance(value, Tensor):
            return id(type(value)), value.dtype, value.device, value.shape, value.stride()
        return (id(type(value)), outline(vars(value))) if isinstance(value, nn.Module) else id(value)

    return hashlib.sha256(repr(outline(model._modules)).encode()).digest()

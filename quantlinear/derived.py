"""Subclasses made at run time, to change what one module does and leave the rest of its class alone."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

# Gives the attributes of the subclass. It is a module-level function, so that pickle can name it.
Methods = Callable[[Any], dict[str, Any]]


def namesake(base: Any, namespace: dict[str, Any]) -> Any:
    """A subclass with its base's names, by which transformers, accelerate and FSDP pick modules."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (base,), {**names, **namespace})


@cache
def derived(plain: Any, methods: Methods) -> Any:
    """A namesake whose instances can be copied and pickled."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (plain, methods), self.__getstate__()

    return namesake(plain, {**methods(plain), "_plain_class": plain, "__reduce_ex__": reduce})


def plain_class(module: nn.Module) -> Any:
    return getattr(type(module), "_plain_class", type(module))


def _new(plain: Any, methods: Methods) -> nn.Module:
    return plain.__new__(derived(plain, methods))

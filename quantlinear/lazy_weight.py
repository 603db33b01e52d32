"""The read-only tensor behind `QuantLinear.weight`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "a QuantLinear's weight is packed and cannot be written: rounding would lose a small update. "
    "Keep the update beside it as a LoRA adapter, merge an adapter with "
    'quantlinear.export(model, folder, format="dense"), or build a new layer with QuantLinear.from_linear'
)


class LazyWeight(Tensor):
    """Has a dense weight's shape, dtype and device at no cost, and dequantizes whenever it is read."""

    # Without this mark, transformers initialises the weight at random after loading.
    _is_hf_initialized = True
    read: Callable[[], Tensor]

    def __new__(
        cls,
        read: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        **layout: Any,
    ) -> LazyWeight:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)
        weight.read = read
        return weight

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WRITES and isinstance(args[0], cls):
            raise RuntimeError(READ_ONLY)
        if func in _NEED_MEMORY or func in _WRITES:
            args = tree_map_only(cls, lambda weight: weight.read(), args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(value)):
                raise RuntimeError(READ_ONLY)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return args[0]._like(args[0], args[0].read)
        dense_args, kwargs = tree_map_only(cls, lambda weight: weight.read(), (args, kwargs))
        result = func(*dense_args, **kwargs)
        if not func.is_view:
            return result

        # A write to a view would vanish with the temporary behind it, so views are read-only too.
        def guarded(view: Tensor) -> Tensor:
            aliases = torch._C._is_alias_of(view, dense_args[0])  # type: ignore[attr-defined]
            return args[0]._like(view, lambda: view) if aliases else view

        return tree_map_only(Tensor, guarded, result)

    def _like(self, view: Tensor, read: Callable[[], Tensor]) -> LazyWeight:
        layout = {"strides": view.stride(), "storage_offset": view.storage_offset()}
        with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter
            return LazyWeight(read, view.shape, view.dtype, view.device, **layout)


_WRITES = (Tensor.data.__set__, Tensor.share_memory_)  # type: ignore[attr-defined]
_NEED_MEMORY = (
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.contiguous, Tensor.untyped_storage, Tensor.storage),
)

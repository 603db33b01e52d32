"""Each tensor that an adapter changes, before and after, in float32 on the CPU and one at a time.

PEFT does the merging, on a float32 copy of one layer, so every variant that it can merge comes out right.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantlinear import ops
from quantlinear.formats.folder import find_weights
from quantlinear.fusion.routes import innermost
from quantlinear.hf.export import fetch, fetch_packed
from quantlinear.hf.source import open_source
from quantlinear.layer import QuantLinear
from quantlinear.lora.unwrap import Unwrapped, shallow_copy

Update = Callable[[], tuple[Tensor, Tensor]]
Weights = Callable[[str, QuantLinear], Tensor]  # a packed layer's float32 `[out, in]`, given its name


def dequantized(name: str, layer: QuantLinear) -> Tensor:
    return ops.dequantize(fetch_packed(layer), torch.float32).cpu()


def updates_of(unwrapped: Unwrapped, weights: Weights = dequantized) -> Iterator[tuple[str, Update]]:
    """By key of the dense model. With other `weights` than its own, every packed layer is replaced."""
    model, wrappers, originals = unwrapped
    for name, original in originals.items():
        saved = model.get_submodule(name)
        shapes = {key: parameter.shape for key, parameter in original.named_parameters()}
        for key, parameter in saved.named_parameters():
            if parameter.is_floating_point() and shapes.get(key) == parameter.shape:
                yield f"{name}.{key}", partial(_replacement, original, saved, key)
    holders = {name[:index] for name in wrappers for index, letter in enumerate(name) if letter == "."}
    for name, module in model.named_modules():
        packed, wrapper = isinstance(module, QuantLinear), wrappers.get(name)
        if wrapper is not None and name in holders:
            raise ValueError(f"cannot merge {name}: its {type(module).__name__} holds adapted layers itself")
        if wrapper is not None and any(_active(layer) for layer in _chain(wrapper)):
            floats = [
                key for key, value in module.named_parameters(recurse=False) if value.is_floating_point()
            ]
            for key in ["weight", *floats] if packed else floats:
                yield f"{name}.{key}", partial(_merged, name, wrapper, key, weights)
        elif packed and weights is not dequantized:
            yield f"{name}.weight", lambda name=name, module=module: (weights(name, module),) * 2  # type: ignore[misc]


def _replacement(original: nn.Module, saved: nn.Module, key: str) -> tuple[Tensor, Tensor]:
    return fetch(original, key).to("cpu", torch.float32), fetch(saved, key).to("cpu", torch.float32)


def _chain(wrapper: Any) -> list[Any]:
    """The wrappers of one layer, from the inside out."""
    inner = wrapper._modules.get("base_layer")
    return [] if inner is None else [*_chain(inner), wrapper]


def _active(wrapper: Any) -> list[str]:
    present = wrapper._get_available_adapters() - set(wrapper.merged_adapters)
    return [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in present]


@torch.no_grad()
def _merged(name: str, wrapper: Any, key: str, weights: Weights) -> tuple[Tensor, Tensor]:
    base = innermost(wrapper)
    if isinstance(base, QuantLinear):
        dense = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
        dense.weight = nn.Parameter(weights(name, base))
        if base.bias is not None:
            dense.bias = nn.Parameter(fetch(base, "bias").to("cpu", torch.float32, copy=True))
    else:
        dense = _float_copy(base)
    before = dense.get_parameter(key).clone()
    for layer in _chain(wrapper):
        twin = _float_copy(layer, base_layer=dense)
        twin.merged_adapters, twin._caches = [], {}
        try:
            with torch._C._DisableAutocast():
                twin.merge(adapter_names=_active(layer))
        except (NotImplementedError, RuntimeError) as error:
            raise ValueError(f"cannot merge the adapter of {name}: {error}") from error
    after = dense.get_parameter(key).detach()
    if not after.sum().isfinite():  # which, unlike a test of each value, needs no memory
        raise ValueError(f"merging the adapter gives NaN or infinity in {name}.{key}")
    return before, after


def _float_copy(module: nn.Module, **children: nn.Module) -> Any:
    twin = shallow_copy(module)
    for key, child in module.named_children():
        twin._modules[key] = children[key] if key in children else _float_copy(child)
    for table in (twin._parameters, twin._buffers):
        for key in [key for key, tensor in table.items() if tensor is not None]:
            value = fetch(module, key)
            value = value.to("cpu", torch.float32 if value.is_floating_point() else value.dtype, copy=True)
            table[key] = nn.Parameter(value, False) if table is twin._parameters else value
    return twin


def float_base(name_or_path: str | os.PathLike[str], unwrapped: Unwrapped) -> Weights:
    """The weights of the float model that the packed one was made from, checked to be that one's."""
    source, model = open_source(name_or_path), unwrapped.model
    tensors = find_weights(source.folder, lambda _: False, False, None)

    def read(key: str, like: Tensor) -> Tensor:
        stored = tensors.get(key) or tensors.get(key.removeprefix(f"{model.base_model_prefix}."))
        if stored is None or not stored.is_floating_point():
            raise ValueError(f"{source.name} is not this model's float base: it has no float {key}")
        # GPT-2 stores `[in, out]`, and a square matrix does not show which way it lies.
        value = stored.read().float()
        for candidate in (value, value.t()):
            if candidate.shape == like.shape and _agrees(candidate, like):
                return candidate.contiguous()
        raise ValueError(f"{source.name} is not this model's float base: its {key} is another")

    # AWQ moves scales from the weights into the norms, so that the original weights no longer fit them.
    for key, parameter in model.named_parameters():
        trained = any(key.startswith(f"{name}.") for name in unwrapped.originals)
        if parameter.dim() == 1 and key.endswith("norm.weight") and not trained:
            read(key, fetch(model, key).to("cpu", torch.float32))
    return lambda name, layer: read(f"{name}.weight", dequantized(name, layer))


def _agrees(original: Tensor, ours: Tensor) -> bool:
    """Norms differ by a cast at most. Two bits leave an error near 0.5, and another model one of 1.4."""
    bound = 0.01 if original.dim() == 1 else 0.9
    return bool(torch.dist(original, ours) <= bound * original.norm())

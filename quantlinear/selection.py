"""Which modules of a model are quantized, and how one takes another's place."""

import warnings
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from quantlinear.config import QuantConfig
from quantlinear.layer import QuantLinear

# Forwards of transformers that compute what nn.Linear's does, by another route.
_PLAIN_FORWARDS = ("FalconLinear.forward",)
_TRANSPOSED_FORWARD = "Conv1D.forward"


def is_dense_linear(module: nn.Module) -> bool:
    """Whether a `QuantLinear` can stand in: the module is `x @ W.T + b` on a weight of its own."""
    forward = type(module).forward
    plain = isinstance(module, nn.Linear) and (
        forward is nn.Linear.forward or forward.__qualname__ in _PLAIN_FORWARDS
    )
    own = {name for name, _ in module.named_parameters()}
    return (plain or is_transposed(module)) and own - {"bias"} == {"weight"}


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores its weight as `[in, out]`."""
    forward = type(module).forward
    return forward.__qualname__ == _TRANSPOSED_FORWARD and forward.__module__.startswith("transformers.")


def dense_weight(module: nn.Module) -> Tensor:
    """`[out, in]`."""
    weight = module.get_parameter("weight").detach()
    return weight.T if is_transposed(module) else weight


class Choice(NamedTuple):
    name: str
    config: QuantConfig


def choose_layers(model: nn.Module, config: QuantConfig) -> dict[nn.Module, Choice]:
    """Each layer to quantize, with the settings that the config gives it."""
    layers = select_layers(model, config.skip)
    if not layers and config.head_bits is None:
        raise ValueError(f"{type(model).__name__} has no float linear layer left to quantize")
    choices = {layer: _choice(name, config, {}) for name, layer in layers.items()} | choose_head(
        model, config
    )
    for pattern in config.overrides:
        if not any(matches(choice.name, pattern) for choice in choices.values()):
            raise ValueError(
                f"overrides names {pattern!r}, but no layer that is to be quantized has that name"
            )
    return choices


def choose_head(model: nn.Module, config: QuantConfig) -> dict[nn.Module, Choice]:
    """The part of `choose_layers` that `head_bits` asks for."""
    if config.head_bits is None:
        return {}
    head = output_head(model)
    if head is None:
        raise ValueError(f"head_bits is set, but {type(model).__name__} has no float linear output head")
    name = next(name for name, module in model.named_modules() if module is head)
    if any(matches(name, pattern) for pattern in config.skip):
        raise ValueError(f"head_bits is set, but skip names the head, {name}")
    return {head: _choice(name, config, {"bits": config.head_bits})}


def output_head(model: nn.Module) -> nn.Module | None:
    """The layer that gives a language model's logits, if it is a float linear one."""
    find = getattr(model, "get_output_embeddings", None)
    head = find() if find else getattr(model, "lm_head", None)
    return head if isinstance(head, nn.Module) and is_dense_linear(head) else None


def _choice(name: str, config: QuantConfig, settings: Mapping[str, int]) -> Choice:
    chosen = config.changed(settings)
    for pattern, override in config.overrides.items():
        if matches(name, pattern):
            chosen = chosen.changed(override)
    return Choice(name, chosen)


def select_layers(model: nn.Module, skip: Collection[str] = ()) -> dict[str, nn.Module]:
    """The float linear layers to quantize, bar the head, by name."""
    if is_dense_linear(model):
        raise ValueError("a layer cannot be replaced in place: use QuantLinear.from_linear(layer, config)")
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if pattern != "lm_head" and not any(matches(name, pattern) for name in modules):
            raise ValueError(f"skip names {pattern!r}, but the model has no such module")
    kept = _kept_in_float(model)
    kept |= {module for name, module in modules.items() if any(matches(name, p) for p in (*skip, "lm_head"))}
    layers = {name: m for name, m in model.named_modules() if is_dense_linear(m) and m not in kept}
    _warn_of_experts(model)
    return layers


def matches(name: str, pattern: str) -> bool:
    """A pattern is a run of whole parts of a dotted name, so it also takes in all that the module holds."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def replace_layers(model: nn.Module, replacements: Mapping[nn.Module, QuantLinear]) -> None:
    """Put each new layer wherever the old one is registered, with the old one's mode and hooks."""
    for old, new in replacements.items():
        new.train(old.training)
        # The tables themselves move over, so that the hooks' handles still work.
        vars(new).update({k: v for k, v in vars(old).items() if k.startswith(("_forward_", "_backward_"))})
        new._is_full_backward_hook = old._is_full_backward_hook
        if hasattr(old, "_hf_hook"):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(new, old._hf_hook)
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                setattr(parent, name, replacements[child])


def _kept_in_float(model: nn.Module) -> set[nn.Module]:
    kept: set[nn.Module] = set()
    owners: dict[Tensor, nn.Module] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if owners.setdefault(parameter, module) is not module:  # tied: packing would add a copy
                kept |= {module, owners[parameter]}
        # nn.MultiheadAttention never calls this layer, and would dequantize its weight at every step.
        if isinstance(module, NonDynamicallyQuantizableLinear):
            kept.add(module)
        for adapters in getattr(type(module), "adapter_layer_names", ()):  # PEFT's
            if isinstance(held := getattr(module, adapters, None), nn.Module):
                kept.update(held.modules())
        if hasattr(type(module), "get_output_embeddings"):
            kept |= _kept_by_transformers(module)
    return kept


def _kept_by_transformers(model: nn.Module) -> set[nn.Module]:
    """The head, and what the model declares as tied (it is not yet while it loads) or as needing float32."""
    modules = dict(model.named_modules())
    body = getattr(model, "base_model", model)
    kept = set(modules.values()) - set(body.modules())
    kept.add(model.get_output_embeddings())  # type: ignore[operator]
    tied = getattr(model, "all_tied_weights_keys", {})
    owners = {key.removesuffix(".weight") for key in (*tied, *tied.values())}
    wide = [p for flag in ("", "_strict") for p in getattr(model, f"_keep_in_fp32_modules{flag}", None) or ()]
    return kept | {m for name, m in modules.items() if name in owners or any(matches(name, p) for p in wide)}


def _warn_of_experts(model: nn.Module) -> None:
    stacked = {name: p.numel() for name, p in model.named_parameters() if p.dim() == 3 and "expert" in name}
    if stacked:
        share = sum(stacked.values()) / sum(parameter.numel() for parameter in model.parameters())
        warnings.warn(
            f"{share:.0%} of the weights stay in floating point: stacked experts, such as "
            f"{next(iter(stacked))}, are not linear layers",
            stacklevel=5,
        )

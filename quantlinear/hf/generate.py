"""`quantlinear.generate`: transformers' own loop, with less time spent around the linear layers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache

from quantlinear.hf.attention import cpu_attention
from quantlinear.hf.compiling import compiled_decoding, will_compile


def generate(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    compile: bool | None = None,
    **options: Any,
) -> Any:
    """`model.generate` without torch's slow ways on a CPU and with, if it pays, a compiled decoding step.

    Args:
        input_ids: token ids `[batch, length]`, padded on the left.
        compile: None compiles if this one call has enough tokens to repay it. Pass True where many calls
            follow, as they share the graph.
        options: as for `model.generate`, whose result this returns.
    """
    if not isinstance(input_ids, Tensor) or input_ids.dim() != 2 or not input_ids.numel():
        found = list(input_ids.shape) if isinstance(input_ids, Tensor) else type(input_ids).__name__
        raise ValueError(f"input_ids must be a tensor of shape [batch, length], got {found}")
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be 1 or more, got {max_new_tokens}")
    options["max_new_tokens"] = max_new_tokens
    decoding: AbstractContextManager[dict[str, Any]] = nullcontext({})
    if will_compile(model, options, compile):
        decoding = compiled_decoding(model, input_ids.shape[1] + max_new_tokens)
    # Tensors that are made in inference mode refuse autograd and changes, so none may reach the caller.
    has_own_cache = "cache_implementation" in options or any(
        isinstance(value, Cache) for value in options.values()
    )
    with shortcuts(model), decoding as added, torch.no_grad() if has_own_cache else torch.inference_mode():
        result = model.generate(input_ids=input_ids, attention_mask=attention_mask, **options | added)
    if isinstance(result, Tensor):
        return result.clone()
    for name, value in list(result.items()):
        if not isinstance(value, Cache):
            result[name] = tree_map_only(Tensor, Tensor.clone, value)
    return result


@contextmanager
def shortcuts(model: Any) -> Iterator[None]:
    """Avoid torch's slow ways while the model generates. This may be nested."""
    with cpu_attention(model), _unfrozen_head(model):
        yield


@contextmanager
def _unfrozen_head(model: Any) -> Iterator[None]:
    """PEFT freezes the head, and torch copies a frozen weight to multiply a prompt's last position by it.

    With a weight that requires a gradient it takes the plain product. None is computed while generating.
    """
    weight = getattr(model.get_output_embeddings(), "weight", None)
    if type(weight) is not nn.Parameter or weight.requires_grad or not _can_require_gradient(weight):
        yield
        return
    weight.requires_grad_(True)
    try:
        yield
    finally:
        weight.requires_grad_(False)


def _can_require_gradient(weight: Tensor) -> bool:
    return weight.is_floating_point() and not weight.is_inference()

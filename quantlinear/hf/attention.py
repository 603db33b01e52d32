"""torch's attention kernel, called in the shapes in which it is quick on a CPU.

That kernel multiplies one head at a time, so a single query meets matrix routines that are made for many: in
bfloat16 it takes up to fifteen times as long as when the heads that share their keys go in together. It also
skips masked keys only 512 at a time, which does a short prompt's work twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

NAME = "quantlinear_sdpa"
_BLOCK_QUERIES = 64
_LONGEST_BLOCKED_PROMPT = 768  # from about here, the kernel's own skipping does as well
# With any of these, the result is more than softmax(q k + mask) v.
_OTHER_TERMS = ("dropout", "softcap", "position_bias", "output_attentions")


@contextmanager
def cpu_attention(model: Any) -> Iterator[None]:
    """Take the place of "sdpa" for a while. Each takes the other's masks, so threads may overlap."""
    config = model.config.get_text_config(decoder=True)
    if (
        model.device.type != "cpu"
        or config._attn_implementation != "sdpa"
        or not model.is_backend_compatible()
    ):
        yield
        return
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    config._attn_implementation_internal = NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = "sdpa"


def make_mask(**options: Any) -> Tensor | None:
    """transformers' mask, or None for a single query that sees every key, whatever the cache."""
    if options["q_length"] == 1 and options.get("mask_function") is causal_mask_function:
        position, padding = options["q_offset"], options.get("attention_mask")
        is_last = not isinstance(position, Tensor) and position + 1 == options["kv_length"]
        if is_last and (padding is None or _pads_nothing(padding, options["kv_length"])):
            return None
    return sdpa_mask(**options)


def _pads_nothing(padding: Tensor, length: int) -> bool:
    return not torch.compiler.is_compiling() and padding.shape[1] >= length and bool(padding.all())


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, features]`, and returns `[batch, tokens, heads, features]`."""
    queries, scale = query.shape[2], options.get("scaling")
    if query.is_cpu and not any(_is_set(options.get(name)) for name in _OTHER_TERMS):
        if queries == 1 and (attention_mask is None or attention_mask.shape[1] == 1):
            return _by_key_head(query, key, value, attention_mask, scale).contiguous(), None
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if is_causal and attention_mask is None and 2 * _BLOCK_QUERIES < queries <= _LONGEST_BLOCKED_PROMPT:
            return _by_blocks(query, key, value, scale), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _is_set(option: Any) -> bool:
    return isinstance(option, Tensor) or bool(option)


def _by_key_head(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """The heads that share their keys, as further queries of one head."""
    batch, heads, queries, features = query.shape
    stacked = query.reshape(batch, key.shape[1], -1, features)
    if stacked.shape[2] == 1 and query.element_size() == 2:  # a lone 16-bit query takes twice as long as two
        result = scaled_dot_product_attention(stacked.expand(-1, -1, 2, -1), key, value, mask, scale=scale)
        return result[:, :, :1].transpose(1, 2)
    result = scaled_dot_product_attention(stacked, key, value, mask, scale=scale)
    return result.reshape(batch, heads, queries, -1).transpose(1, 2)


def _by_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention in which each block of queries meets only the keys up to its own."""
    total, group = query.shape[2], query.shape[1] // key.shape[1]
    last_mask = query.new_full((_BLOCK_QUERIES, total), -torch.inf).triu_(total - _BLOCK_QUERIES + 1)
    results = []
    # The first block is the short one, so that every block's mask is a corner of the last one's.
    for stop in reversed(range(total, 0, -_BLOCK_QUERIES)):
        block = query[:, :, max(stop - _BLOCK_QUERIES, 0) : stop]
        mask = last_mask[-block.shape[2] :, -stop:].repeat(group, 1)
        results.append(_by_key_head(block, key[:, :, :stop], value[:, :, :stop], mask, scale))
    return torch.cat(results, 1).contiguous()

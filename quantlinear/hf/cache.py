"""A key-value cache for compiled decoding on a CPU.

transformers' static cache hands attention all of its slots, filled or not, since a CUDA graph needs fixed
shapes. This one hands over those that a query can see, and one graph serves every length.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

# Dynamo compiles for one capacity before it compiles for any, and that graph is a little quicker.
_USUAL_CAPACITY = 4096


def can_hold(config: PreTrainedConfig) -> bool:
    """Whether the model keeps nothing but keys and values."""
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return bool(kinds) and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


class TrimmedCache(Cache):
    """Room for `capacity` tokens, of which the system commits only the pages that are written."""

    def __init__(self, config: PreTrainedConfig, capacity: int) -> None:
        layers = DynamicCache(config=config).layers
        self.windows = tuple(getattr(layer, "sliding_window", None) for layer in layers)
        self.progress = _Progress()
        # With a slot to spare the filled part is never the whole tensor, for which dynamo would recompile.
        slots = max(capacity, _USUAL_CAPACITY) + 1
        super().__init__(layers=[_Layer(self.progress, slots, window) for window in self.windows])

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layer: Any = self.layers[layer_idx]
        visible = layer.update(key_states, value_states)
        if layer_idx == len(self.layers) - 1:
            self.progress.tokens += key_states.shape[2]
        return visible


class _Progress:
    """One count for all layers, so that a graph has one symbol for it."""

    def __init__(self) -> None:
        self.tokens = 0


class _Layer(CacheLayerMixin):
    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, progress: _Progress, slots: int, window: int | None) -> None:
        super().__init__()
        self.progress, self.slots, self.window, self.is_sliding = progress, slots, window, window is not None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.keys, self.values = (
            states.new_empty(*states.shape[:2], self.slots, states.shape[3])
            for states in (key_states, value_states)
        )
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        count, first = self.get_mask_sizes(key_states.shape[2])
        if first + count >= self.keys.shape[2]:
            raise ValueError(f"this cache has room for {self.get_max_length()} tokens")
        positions = torch.arange(key_states.shape[2], device=key_states.device) + self.progress.tokens
        self.keys.index_copy_(2, positions, key_states)
        self.values.index_copy_(2, positions, value_states)
        return self.keys.narrow(2, first, count), self.values.narrow(2, first, count)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many slots the next queries can see, and the first of them."""
        tokens = self.progress.tokens
        first = 0 if self.window is None else torch.sym_max(tokens + 1 - self.window, 0)
        return tokens + query_length - first, first

    def get_seq_length(self) -> int:
        return self.progress.tokens

    def get_max_length(self) -> int:
        return self.slots - 1

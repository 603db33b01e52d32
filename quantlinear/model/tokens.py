"""Token ids for a model: checking them, and cutting a text into windows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

DEFAULT_LENGTH = 512


def context_length(model: nn.Module) -> int | None:
    config: Any = getattr(model, "config", None)
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else None
    context = getattr(text_config, "max_position_embeddings", None)
    return context if context and context > 0 else None


def checked_ids(model: nn.Module, ids: Any, name: str) -> Tensor:
    """`ids` as int64 `[rows, length]`, if the model can read them."""
    wanted = f"{name} must be token ids of shape [rows, length]"
    try:
        ids = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{wanted}, and this {type(ids).__name__} is no such matrix") from None
    if ids.dim() != 2 or not ids.numel() or ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"{wanted}, got {list(ids.shape)} {ids.dtype}")
    if (context := context_length(model)) and ids.shape[1] > context:
        raise ValueError(f"{name} has windows of {ids.shape[1]} tokens, and the model's context is {context}")
    ids = ids.long()
    embedding = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None  # type: ignore[operator]
    vocabulary = getattr(embedding, "num_embeddings", None)
    for extreme in map(int, ids.aminmax()):
        if extreme < 0 or (vocabulary and extreme >= vocabulary):
            raise ValueError(f"{name} holds token id {extreme}, which the model's vocabulary lacks")
    return ids


def cut_windows(
    model: nn.Module, documents: Sequence[Tensor], length: int | None, bos_token_id: int | None
) -> list[Tensor]:
    """The documents end to end, in windows that do not overlap. The last one may be short.

    If the text starts with the tokenizer's start token, every window does: such models fail without it.
    """
    length = length or min(DEFAULT_LENGTH, context_length(model) or DEFAULT_LENGTH)
    ids = torch.cat(list(documents))
    start = ids[: int(ids[0] == bos_token_id)]
    windows = (torch.cat((start, part)) for part in ids[len(start) :].split(length - len(start)))
    return [checked_ids(model, window[None], "the text")[0] for window in windows if len(window) > 1]

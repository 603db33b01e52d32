"""For the `quantize` command: which windows calibrate and which are held out, and what the result costs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from quantlinear.config import QuantConfig
from quantlinear.model.explain import explain
from quantlinear.model.lockstep import forward_by_blocks
from quantlinear.selection import choose_layers, dense_weight

# The float model's logits for these are kept while it is quantized.
HELD_OUT_TOKENS = 2048
# Calibration tokens for each input of the widest layer. With fewer, the result is little better than none.
_TOKENS_PER_INPUT = {2: 4, 3: 1, 4: 1, 8: 1}


def held_out_windows(windows: Sequence[Tensor]) -> list[Tensor]:
    return list(windows[: max(1, HELD_OUT_TOKENS // len(windows[0]))])


def draw_windows(
    windows: Sequence[Tensor], count: int, seed: int, hold_out: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Up to `count` whole windows from all over the text and, if asked, some others to hold out."""
    whole = [window for window in windows if len(window) == len(windows[0])]
    order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(seed)).tolist()
    drawn = [whole[index] for index in order]
    held_out = held_out_windows(drawn)[: max(1, len(drawn) // 5)] if hold_out else []
    return drawn[len(held_out) :][:count], held_out


def check_enough(model: nn.Module, config: QuantConfig, windows: Sequence[Tensor]) -> None:
    needed = max(
        dense_weight(layer).shape[1] * _TOKENS_PER_INPUT[choice.config.bits]
        for layer, choice in choose_layers(model, config).items()
    )
    if (tokens := sum(map(len, windows))) < needed:
        raise ValueError(
            f"too little calibration text: {tokens} tokens in whole windows, besides any that are held out, "
            f"and this model needs {needed} or more. Pass a longer file, more --windows or a shorter --length"
        )


def window_logits(model: nn.Module, windows: Sequence[Tensor], device: torch.device | None) -> list[Tensor]:
    """With one block on the device at a time, as in calibration."""
    outputs = forward_by_blocks(model, (window[None] for window in windows), device)
    return [output.logits[0].cpu() for output in outputs]


def describe_size(model: nn.Module) -> str:
    explanation = explain(model)
    sizes = [
        (layer.in_features * layer.out_features, layer.bits_per_weight)
        for layer in explanation.layers
        if layer.packed
    ]
    bits = sum(count * width for count, width in sizes) / sum(count for count, _ in sizes)
    return (
        f"bits per weight: {bits:.3f} in {len(sizes)} of {len(explanation.layers)} linear layers\n"
        f"size: {explanation.weight_bytes / 2**20:,.1f} MiB"
    )

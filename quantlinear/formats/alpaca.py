"""alpaca_lora_4bit v1: GPTQ's 4-bit `qweight`, with one float scale and offset for each output."""

from torch import Tensor

from quantlinear.formats.checkpoint import Reader
from quantlinear.weight import PackedWeight, from_words


def from_alpaca_v1(qweight: Tensor, scales: Tensor, zeros: Tensor) -> PackedWeight:
    """`W = scales * q - zeros`, with `qweight [K/8, N]` and the others `[N, 1]`."""
    if qweight.dim() != 2 or not zeros.is_floating_point():
        raise ValueError(
            f"qweight must be a matrix and zeros floats, got {list(qweight.shape)}, {zeros.dtype}"
        )
    return from_words(qweight.T, scales, bits=4, in_features=8 * len(qweight), offsets=zeros)


READER = Reader(lambda tensors: from_alpaca_v1(**tensors), "qweight", ("scales", "zeros"))

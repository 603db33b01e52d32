"""The type in which to store scales that arrive as float32."""

import torch
from torch import Tensor

_HALF = torch.finfo(torch.float16)
_HALF_BITS = 11


def narrowed(scales: Tensor, bits: int = _HALF_BITS) -> Tensor:
    """`[out, groups]` as float16 if each output's largest scale keeps this many bits in it."""
    largest = scales.abs().amax(1)
    lowest = _HALF.smallest_normal / 2 ** (_HALF_BITS - bits)
    fits = (largest <= _HALF.max) & ((largest >= lowest) | (largest == 0))
    return scales.half() if fits.all() else scales


def narrowed_exactly(scales: Tensor) -> Tensor:
    """In 16 bits if that changes no value."""
    for dtype in (torch.bfloat16, torch.float16) if scales.dtype == torch.float32 else ():
        if torch.equal((narrow := scales.to(dtype)).float(), scales):
            return narrow
    return scales

"""Scales that a reader works out from coded ones, and so has to choose a type for."""

import torch
from torch import Tensor


def narrowed(scales: Tensor) -> Tensor:
    """float32 `[out, groups]` as float16, unless that loses more than its rounding of a row's largest."""
    half = scales.half()
    fits = (half - scales).abs_().amax(1) <= scales.abs().amax(1) * torch.finfo(torch.float16).eps / 2
    return half if fits.all() else scales

"""Codes to and from a bit stream: code i fills bits `i*bits ..` of a run of int32 words, lowest first."""

import torch
from torch import Tensor
from torch.nn import functional as F


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[..., n]` to int32 `[..., ceil(n * bits / 32)]`. Codes must be below 2^bits."""
    count = codes.shape[-1]
    codes = F.pad(codes, (0, -count % 32))
    codes = codes.contiguous().flatten().view(codes.shape)  # an axis of length 1 may have had any stride
    if bits == 3:
        # Eight codes make three bytes; a uint8 shift drops the bits that belong to the next byte.
        c = codes.unflatten(-1, (-1, 8)).unbind(-1)
        low = c[0] | c[1] << 3 | c[2] << 6
        middle = c[2] >> 2 | c[3] << 1 | c[4] << 4 | c[5] << 7
        high = c[5] >> 1 | c[6] << 2 | c[7] << 5
        stream = torch.stack((low, middle, high), -1).flatten(-2)
    else:
        # Each round merges neighbouring bytes, read as one int16 so that no pass is strided.
        stream = codes
        while bits * codes.shape[-1] < 8 * stream.shape[-1]:
            filled = bits * codes.shape[-1] // stream.shape[-1]
            pairs = stream.view(torch.int16)
            stream = (pairs | pairs >> 8 - filled).to(torch.uint8)
    return stream.view(torch.int32)[..., : -(-count * bits // 32)]


def unpack_codes(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    """int32 `[..., w]` to the first `count` codes as uint8; by default every whole code."""
    if count is None:
        count = words.shape[-1] * 32 // bits
    if bits == 3:
        words = F.pad(words, (0, -words.shape[-1] % 3))
    stream = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
    if bits == 3:
        a, b, c = stream.unflatten(-1, (-1, 3)).unbind(-1)
        fields = (a, a >> 3, a >> 6 | b << 2, b >> 1, b >> 4, b >> 7 | c << 1, c >> 2, c >> 5)
        return (torch.stack(fields, -1).flatten(-2) & 7)[..., :count]
    filled = 8
    while filled > bits:
        filled //= 2
        wide = stream.to(torch.int16)
        stream = ((wide | wide << 8 - filled) & ((1 << filled) - 1) * 0x0101).view(torch.uint8)
    return stream[..., :count]


def swap_fields_(words: Tensor, bits: int, scratch: Tensor) -> Tensor:
    """In place, swap field i of `words[:, j]` with field j of `words[:, i]`; int32 `[rows, 32 / bits, run]`.

    That changes which axis of a matrix is packed, without unpacking it, and is its own inverse. With the rows
    outermost, each thread keeps the same ones in its cache throughout. `scratch` is contiguous int32, at
    least half as large as `words`.
    """
    span = words.shape[1] // 2
    while span:
        shift = span * bits
        low, high = words.unflatten(1, (-1, 2, span)).unbind(2)
        differences = torch.bitwise_right_shift(
            low, shift, out=scratch.flatten()[: low.numel()].view(low.shape)
        )
        differences.bitwise_xor_(high).bitwise_and_(0xFFFFFFFF // ((1 << shift) + 1))
        high.bitwise_xor_(differences)
        low.bitwise_xor_(differences.bitwise_left_shift_(shift))
        span //= 2
    return words

"""The layers that are timed. Each is built from one float weight, and says what matrix it then stands for."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import quantlinear as ql
from quantlinear.weight import PackedWeight, from_words

Layer = Callable[[Tensor], Tensor]


class Contender(NamedTuple):
    new_copy: Callable[[], Layer]  # a layer with weights in memory of its own
    nbytes: int  # that a call must read
    matrix: Callable[[], Tensor]  # [out, in], to check the output against


def parse_format(name: str) -> tuple[ql.QuantConfig, str]:
    """Names such as int4-g128, nf4-g64, int4-channel, and int2-g8-coded; also -sym and -actorder."""
    match = re.fullmatch(r"(int|nf|fp)(\d)-(?:g(\d+)|channel)(?:-(sym|actorder|coded))?", name)
    if not match:
        raise ValueError(f"{name!r} is no format name. {parse_format.__doc__}")
    kind, bits, group_size, variant = match.groups()
    codebook = "int" if kind == "int" else kind + bits
    return ql.QuantConfig(int(bits), int(group_size or -1), codebook, variant == "sym"), variant


def random_packed(name: str, out_features: int, in_features: int, device: torch.device) -> PackedWeight:
    """Random codes: no kernel's time depends on their values."""
    config, variant = parse_format(name)
    shape = out_features, -(-in_features * config.bits // 32)
    words = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)
    size = in_features if config.group_size == -1 else config.group_size
    g_idx = torch.arange(in_features) // size
    groups = out_features, int(g_idx[-1]) + 1
    scales = ((0.5 + torch.rand(groups, device=device)) * 0.1 / 2**config.bits).half()
    statistics = {}
    if variant == "coded":
        scales = torch.randint(256, groups, dtype=torch.uint8, device=device)
        coefficients = torch.tensor([-8, 0.002, -8, 0.003], dtype=torch.float16, device=device)
        statistics["coefficients"] = coefficients.expand(out_features // 32, groups[1], 4)
    elif config.codebook == "int" and not config.symmetric:
        statistics["zero_points"] = torch.randint(2, groups, device=device) + 2 ** (config.bits - 1) - 1
    if variant == "actorder":
        g_idx = g_idx[torch.randperm(in_features)]
    return from_words(
        words,
        scales,
        bits=config.bits,
        in_features=in_features,
        g_idx=g_idx,
        codebook=config.codebook,
        **statistics,
    )


def ours(name: str, weight: Tensor) -> Contender:
    """Through the module, as users call it."""
    layer = ql.QuantLinear.from_packed(random_packed(name, *weight.shape, weight.device), dtype=weight.dtype)
    return Contender(
        partial(copy.deepcopy, layer), layer.format.nbytes, partial(layer.dequantize, torch.float32)
    )


def dense(weight: Tensor) -> Contender:
    return Contender(lambda: partial(F.linear, weight=weight.clone()), weight.nbytes, lambda: weight)


def onednn(weight: Tensor) -> Contender:
    """The strongest dense baseline on a CPU. Without bfloat16 instructions it runs in float32."""
    dtype = weight.dtype if torch.cpu._is_avx512_bf16_supported() else torch.float32

    def new_copy() -> Layer:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 16)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, None, "none", [], "")

    return Contender(new_copy, weight.numel() * dtype.itemsize, lambda: weight)


def torch_int4(weight: Tensor, group_size: int = 128) -> Contender:
    """torch's own kernel (tinygemm on a GPU), in bfloat16: its other types are far slower."""
    if weight.shape[1] % group_size:
        group_size = 32
    packed = random_packed(f"int4-g{group_size}-sym", *weight.shape, weight.device)
    scales, codes = packed.scales.view(torch.float16).T.bfloat16(), packed.codes()
    statistics = torch.stack((scales, torch.zeros_like(scales)), -1).contiguous()
    if weight.is_cuda:
        tiles = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        multiply = torch._weight_int4pack_mm
    else:
        tiles = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        multiply = torch._weight_int4pack_mm_for_cpu

    def new_copy() -> Layer:
        own_tiles, own_statistics = tiles.clone(), statistics.clone()
        return lambda x: multiply(x.bfloat16(), own_tiles, group_size, own_statistics)

    return Contender(new_copy, tiles.nbytes + statistics.nbytes, partial(ql.ops.dequantize, packed))


def bitsandbytes_nf4(weight: Tensor) -> Contender:
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(
        *weight.shape[::-1], False, weight.dtype, compress_statistics=False, quant_type="nf4", device="meta"
    )
    codes, state = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    layer.weight = bnb.nn.Params4bit(
        codes, False, state, 64, compress_statistics=False, quant_type="nf4", bnb_quantized=True
    )
    layer.eval()  # its fused CPU kernel runs only in this mode
    matrix = partial(bnb.functional.dequantize_4bit, codes, state)
    return Contender(partial(copy.deepcopy, layer), codes.nbytes + state.absmax.nbytes, matrix)


PEERS: dict[str, Callable[[Tensor], Contender]] = {
    "dense": dense,
    "onednn": onednn,
    "torch-int4": torch_int4,
    "bitsandbytes-nf4": bitsandbytes_nf4,
}


def build(name: str, weight: Tensor) -> Contender:
    """A peer by its name, or quantlinear by a format's name."""
    return PEERS[name](weight) if name in PEERS else ours(name, weight)

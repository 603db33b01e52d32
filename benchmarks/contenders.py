"""The layers that are timed. Each is built from one float weight, and says what matrix it then stands for."""

import copy
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import quantlinear as ql
from quantlinear.weight import PackedWeight, from_words

Layer = Callable[[Tensor], Tensor]

_GROUP = 128
_VLLM_INT4 = 1125899907892224  # the id of vLLM's scalar type uint4b8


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


def _symmetric(bits: int, weight: Tensor) -> tuple[PackedWeight, Tensor]:
    """The format that the GPU peers run fastest, and its scales as `[out, groups]` in the weight's dtype."""
    packed = random_packed(f"int{bits}-g{_GROUP}-sym", *weight.shape, weight.device)
    return packed, packed.scales.view(torch.float16).to(weight.dtype)


def _standing_for(packed: PackedWeight, new_copy: Callable[[], Layer]) -> Contender:
    return Contender(new_copy, packed.format.nbytes, partial(ql.ops.dequantize, packed))


def humming(bits: int, weight: Tensor) -> Contender:
    from humming.layer import HummingLayer

    packed, scales = _symmetric(bits, weight)

    def new_copy() -> Layer:
        config = {"quant_method": "gptq", "bits": bits, "group_size": _GROUP, "sym": True}
        with torch.device(weight.device):
            layer = HummingLayer(*weight.shape, config, torch_dtype=weight.dtype)
        layer.load_from_tensors({"qweight": packed.qweight.T, "scales": scales.T})  # GPTQ's layout
        layer.transform()
        return layer

    return _standing_for(packed, new_copy)


def gemlite(bits: int, weight: Tensor) -> Contender:
    from gemlite import GemLiteLinear
    from gemlite.dtypes import TORCH_TO_DTYPE

    packed, scales = _symmetric(bits, weight)
    codes, dtype = packed.codes().contiguous(), TORCH_TO_DTYPE[weight.dtype]

    def new_copy() -> Layer:
        layer = GemLiteLinear(bits, _GROUP, *weight.shape[::-1], input_dtype=dtype, output_dtype=dtype)
        return layer.pack(codes, scales.clone(), 1 << bits - 1)

    return _standing_for(packed, new_copy)


def vllm_library() -> Path | None:
    """The kernels of vLLM 0.26. They need none of its Python, so a folder `vllm` with this file will do."""
    spec = find_spec("vllm")
    folders = spec.submodule_search_locations or () if spec else ()
    return next((path for folder in folders for path in Path(folder).glob("_C_stable_libtorch*.so")), None)


def _load_vllm() -> None:
    if not (path := vllm_library()):
        raise ImportError("vLLM's kernel library is not installed")
    torch.ops.load_library(path)


def marlin(weight: Tensor) -> Contender:
    _load_vllm()
    (outputs, inputs), (packed, scales) = weight.shape, _symmetric(4, weight)
    processors = torch.cuda.get_device_properties(weight.device).multi_processor_count
    no_order = packed.qweight.new_empty(0)
    tiles = torch.ops._C.gptq_marlin_repack(
        packed.qweight.T.contiguous(), no_order, inputs, outputs, 4, False
    )
    scales = scales.T.reshape(-1, 8, 8).mT.reshape(-1, outputs)  # each run of 64 is transposed

    def new_copy() -> Layer:
        operands = None, tiles.clone(), None, scales.clone(), *[None] * 5, no_order.new_zeros(processors)
        # All of K is here; partial sums are added in order and in float32, as vLLM does by default.
        flags = True, False, True, False
        return lambda x: torch.ops._C.marlin_gemm(x, *operands, _VLLM_INT4, len(x), outputs, inputs, *flags)

    return _standing_for(packed, new_copy)


def machete(weight: Tensor) -> Contender:
    if torch.cuda.get_device_capability(weight.device) != (9, 0):
        raise ImportError("it runs on sm_90 alone")
    _load_vllm()
    packed, scales = _symmetric(4, weight)

    def new_copy() -> Layer:
        tiles = torch.ops._C.machete_prepack_B(packed.qweight.T, weight.dtype, _VLLM_INT4, weight.dtype)
        operands = tiles, _VLLM_INT4, None, scales.T.contiguous(), None, _GROUP, None, None, None
        return lambda x: torch.ops._C.machete_mm(x, *operands)

    return _standing_for(packed, new_copy)


PEERS: dict[str, Callable[[Tensor], Contender]] = {
    "dense": dense,
    "onednn": onednn,
    "torch-int4": torch_int4,
    "bitsandbytes-nf4": bitsandbytes_nf4,
    # On a GPU only.
    **{f"{peer.__name__}-int{bits}": partial(peer, bits) for peer in (humming, gemlite) for bits in (4, 2)},
    "marlin-int4": marlin,
    "machete-int4": machete,
}


def is_peer(name: str) -> bool:
    return name.partition(":")[0] in PEERS


def build(name: str, weight: Tensor) -> Contender:
    """A peer by its name, or quantlinear by a format's name."""
    return PEERS[name](weight) if name in PEERS else ours(name, weight)

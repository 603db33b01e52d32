"""Each foreign layout written from its definition, without the package's packing code.

A writer returns one random layer's tensors, and the float64 `[out, in]` matrix that they mean.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from quantlinear.weight import TABLES
from tests.models import tiny_model

OWN_FOLDERS = Path(__file__).parents[1] / "checkpoints"
_MORE_FOLDERS = Path(__file__).parents[3] / "shared" / "checkpoints"
FOLDERS = {
    config.parent.name: config.parent
    for root in (_MORE_FOLDERS, OWN_FOLDERS)
    for config in sorted(root.glob("*/config.json"))
}


def stream(values, bits):
    """Pack the last axis into int32 words, lowest bit first."""
    flat = (values.numpy()[..., None] >> np.arange(bits) & 1).reshape(*values.shape[:-1], -1).astype(np.uint8)
    flat = np.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, -flat.shape[-1] % 32)])
    return torch.from_numpy(np.packbits(flat, -1, bitorder="little").copy().view(np.int32))


def _grouped(n, k, bits, group, shuffled=False, sym=False, dtype=torch.float16):
    g_idx = torch.arange(k) // (k if group == -1 else group)
    shape = n, int(g_idx[-1]) + 1
    zeros = torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(2**bits, shape)
    scales = ((0.5 + torch.rand(shape)) * 0.2 / 2**bits).to(dtype)
    return torch.randint(2**bits, (n, k)), scales, zeros, g_idx[torch.randperm(k)] if shuffled else g_idx


def _matrix(codes, scales, zeros, g_idx):
    return scales.double()[:, g_idx] * (codes - zeros[:, g_idx])


def gptq(n, k, bits=4, group=32, zero_style="v1", top_bits=None, **options):
    """`zero_style` is v1, v2, old (gptqmodel before 7), or unwrapped; `top_bits` is the offset's width."""
    codes, scales, zeros, g_idx = _grouped(n, k, bits, group, **options)
    qzeros, width = stream(zeros.T, bits), top_bits or bits
    if zero_style == "unwrapped":
        zeros = zeros + 1
    elif zero_style == "v1" and width == 3:
        qzeros = stream((zeros.T - 1) % 8, 3)
    elif zero_style != "v2":
        ones = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
        qzeros = (qzeros - torch.from_numpy(np.resize(ones[width], qzeros.shape[1]))).int()
    tensors = {"qweight": stream(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx.int()}
    return tensors, _matrix(codes, scales, zeros, g_idx)


def alpaca_v1(n, k):
    codes, scales, zeros = torch.randint(16, (n, k)), torch.rand(n, 1) / 50, torch.rand(n, 1) / 5
    tensors = {"qweight": stream(codes, 4).T, "scales": scales, "zeros": zeros}
    return tensors, scales.double() * codes - zeros


def awq(n, k, group=32):
    codes, scales, zeros, g_idx = _grouped(n, k, 4, group)
    order = torch.arange(n).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": stream(codes[order].T, 4), "qzeros": stream(zeros[order].T, 4), "scales": scales.T}
    return tensors, _matrix(codes, scales, zeros, g_idx)


def compressed(n, k, bits=4, group=32, by_tens=False, unpacked_zeros=False, **options):
    codes, scales, zeros, g_idx = _grouped(n, k, bits, group, **options)

    def pack(values):
        if not by_tens:
            return stream(values, bits)
        tens = torch.nn.functional.pad(values, (0, -values.shape[1] % 10)).unflatten(1, (-1, 10))
        return (tens << torch.arange(0, 30, 3)).sum(-1).int()

    tensors = {"weight_packed": pack(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    if not options.get("sym"):
        signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
        tensors["weight_zero_point"] = signed if unpacked_zeros else pack(zeros.T).T
    if options.get("shuffled"):
        tensors["weight_g_idx"] = g_idx.int()
    return tensors, _matrix(codes, scales, zeros, g_idx)


def compressed_settings(*groups):
    """Each group is (targets, bits, group size, symmetric)."""
    schemes = [
        {"num_bits": bits, "type": "int", "symmetric": sym}
        | ({"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size})
        for _, bits, size, sym in groups
    ]
    named = {f"group_{i}": {"targets": group[0], "weights": schemes[i]} for i, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": named}


def bnb_4bit(n, k, kind="nf4", block=64, nested=False, storage=torch.uint8):
    codes, blocks = torch.randint(16, (n * k + n * k % 2,)), -(-n * k // block)
    table = torch.tensor(TABLES[kind]) * 0.99  # the stored map counts, not the standard one
    state = {"quant_type": kind, "blocksize": block, "dtype": "float16", "shape": [n, k]}
    absmax = (0.5 + torch.rand(blocks)) / 5
    tensors = {"weight.absmax": absmax, "weight.quant_map": table}
    if nested:
        inner, levels, outer = torch.randint(256, (blocks,)), torch.linspace(-1, 1, 256), absmax[::256] / 3
        absmax = levels[inner] * outer[torch.arange(blocks) // 256] + 0.2
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.2}
        tensors["weight.absmax"] = inner.to(torch.uint8)
        tensors |= {"weight.nested_quant_map": levels, "weight.nested_absmax": outer}
    tensors["weight"] = (16 * codes[::2] + codes[1::2]).to(torch.uint8).view(storage)[:, None]
    encoded = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = encoded
    return tensors, (table.double()[codes[: n * k]] * absmax[torch.arange(n * k) // block]).view(n, k)


def bnb_int8(n, k):
    weight, largest = torch.randint(-128, 128, (n, k), dtype=torch.int8), torch.rand(n) / 3
    tensors = {"weight": weight, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, weight * largest.double()[:, None] / 127


def greenbit(n, k, bits=2, group=32, variant="qstatistic", run=16, shuffled=False):
    """`variant` is qstatistic, runs (the 4-bit asym), groups (the 2-bit asym) or v1."""
    codes, _, fields, g_idx = _grouped(n, k, bits, group, shuffled)
    groups = fields.shape[1]
    shape = {"groups": (groups, 1, 1), "v1": (1, n, 1)}.get(variant, (groups, n // run, 1))
    statistic = torch.randint(256, (groups, n, 1) if variant in ("groups", "v1") else (groups, n // run, run))
    tensors = {"qweight": stream(codes, bits).T, "g_idx": g_idx.int(), "bias": torch.full((n,), torch.nan)}
    tensors["wf"] = torch.arange(0, 32, bits, dtype=torch.int32)[None]

    def decoded(name, code, step):
        zero, scale = (-3 - torch.rand(shape)).half(), ((1 + torch.rand(shape)) * step).half()
        tensors.update({f"{name}_zeros": zero, f"{name}_scales": scale})
        return ((code - zero.double()) * scale.double()).view(groups, n).T[:, g_idx]

    if variant == "qstatistic":
        tensors["qstatistic"] = statistic.to(torch.uint8)
        scales = decoded("qscales", statistic // 16, 0.01 / 2**bits)
        return tensors, scales * codes - decoded("qzeros", statistic % 16, 0.005)
    tensors |= {"qscales": statistic.to(torch.uint8).squeeze(-1), "qzeros": stream(fields.T, bits)}
    return tensors, decoded("qscales", statistic, 0.001 / 2**bits) * (codes - fields[:, g_idx] - 1)


def write_model(folder, writer, settings=None, model=None, file="model.safetensors"):
    """Save a model with each block's linear layers written by `writer(name, out, in)`, unless it gives None.

    Returns the float model that the checkpoint means.
    """
    model = model or tiny_model()
    torch.manual_seed(0)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for key in model.all_tied_weights_keys:
        del state[key]
    for name, module in model.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D", "FalconLinear") and name != "lm_head":
            weight = module.weight.data.T if type(module).__name__ == "Conv1D" else module.weight.data
            if written := writer(name, *weight.shape):
                del state[f"{name}.weight"]
                state |= {f"{name}.{part}": tensor.contiguous() for part, tensor in written[0].items()}
                weight.copy_(written[1])
    folder.mkdir(exist_ok=True)
    config = model.config.to_diff_dict() | ({"quantization_config": settings} if settings else {})
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith(".safetensors") else torch.save)(state, folder / file)
    return model


def every(writer, **options):
    return lambda name, n, k: writer(n, k, **options)

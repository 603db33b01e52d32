"""A small Llama-style decoder in plain PyTorch on `quantlinear.ops`: eager, compiled and exported.

It needs neither transformers nor PEFT. The weights are random; `ops.from_gptq` and `ops.from_tensors` read
real ones.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from quantlinear import ops

VOCABULARY, WIDTH, HIDDEN, HEADS, BLOCKS, GROUP = 256, 128, 320, 4, 2, 32


class Packed(nn.Module):
    """A 4-bit weight whose tensors are buffers, so that `.to` moves them and `state_dict` holds them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        groups = torch.randn(outputs, inputs // GROUP, GROUP) / inputs**0.5
        scales = (groups.abs().amax(-1) / 7).half()
        codes = (groups / scales[..., None]).round().add(8).flatten(1).to(torch.uint8)
        weight = ops.pack(codes, scales, bits=4, group_size=GROUP)
        self.format = weight.format
        for name, tensor in weight.tensors().items():
            self.register_buffer(name, tensor)

    @property
    def weight(self) -> ops.PackedWeight:
        return ops.PackedWeight(self.format, self.qweight, self.scales)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out = (Packed(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.up, self.down = Packed(WIDTH, HIDDEN), Packed(WIDTH, HIDDEN), Packed(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        projections = [ops.Projection(part.weight) for part in (self.q, self.k, self.v)]
        qkv = ops.fused_linear(self.attention_norm(x), projections)  # one kernel call
        heads = [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in qkv]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + ops.linear(attended.transpose(1, 2).flatten(2), self.out.weight)
        pair = [ops.Projection(self.gate.weight), ops.Projection(self.up.weight)]
        (hidden,) = ops.fused_linear(self.mlp_norm(x), pair, ops.Activation.SILU)  # silu(gate) * up
        return x + ops.linear(hidden, self.down.weight)


def decode(model: nn.Module, ids: Tensor, new_tokens: int = 6) -> list[int]:
    for _ in range(new_tokens):
        ids = torch.cat([ids, model(ids)[:, -1:].argmax(-1)], 1)
    return ids[0].tolist()


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--backend", default="inductor", help="of torch.compile")
backend = parser.parse_args().backend

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layers = nn.Embedding(VOCABULARY, WIDTH), *(Block() for _ in range(BLOCKS))
model = nn.Sequential(*layers, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)).to(device)
prompt = torch.tensor([[1, 20, 30]], device=device)

with torch.no_grad():
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    exported = torch.export.export(model, (prompt,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    for name, variant in (("eager", model), ("compiled", compiled), ("exported", exported.module())):
        print(name, *decode(variant, prompt))

"""`quantlinear.ops` as an engine uses it: packing, converting, sharding, compiling and exporting."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

from quantlinear import QuantLinear, ops
from quantlinear.ops.operands import flatten
from quantlinear.weight import TABLES, pack_codes
from tests.oracle import RECIPES, Recipe, assert_matches, generator, random_input, random_weight

CODES = torch.randint(16, (24, 80), generator=generator(0))
SCALES = torch.rand(24, 3, generator=generator(1)).half()
ZEROS = torch.randint(1, 16, (24, 3), generator=generator(2))
GROUPS = torch.arange(80) // 32


@pytest.mark.parametrize("shuffled", [False, True])
def test_pack_and_from_gptq_keep_every_value(shuffled):
    g_idx = GROUPS[torch.randperm(80, generator=generator(3))] if shuffled else GROUPS
    groups = {"g_idx": g_idx} if shuffled else {"group_size": 32}
    scale, zero = SCALES.double()[:, g_idx], ZEROS[:, g_idx]
    gptq = pack_codes(CODES.byte(), 4).T, pack_codes((ZEROS.T - 1).byte(), 4), SCALES.T
    levels = torch.tensor(TABLES["nf4"]).double()[CODES]
    for weight, expected in (
        (ops.pack(CODES, SCALES, bits=4, **groups), scale * (CODES - 8)),
        (ops.pack(CODES, SCALES, bits=4, zero_points=ZEROS, **groups), scale * (CODES - zero)),
        (ops.pack(CODES, SCALES, bits=4, offsets=ZEROS.half(), **groups), scale * CODES - zero),
        (ops.pack(CODES, SCALES, bits=4, codebook="nf4", **groups), scale * levels),
        (ops.from_gptq(*gptq, **groups), scale * (CODES - zero)),
    ):
        assert torch.equal(ops.dequantize(weight, torch.float64), expected)


def test_a_weight_survives_a_file_and_a_damaged_one_is_refused():
    weight, _ = random_weight(Recipe(4, 32, "nf4", act_order=True), 8, 64)
    tensors = load(save({f"up.{name}": tensor for name, tensor in ops.to_tensors(weight).items()}))
    assert torch.equal(ops.dequantize(ops.from_tensors(tensors, "up.")), ops.dequantize(weight))
    with pytest.raises(ValueError, match=r"down\.record is missing"):
        ops.from_tensors(tensors, "down.")
    with pytest.raises(ValueError, match="columns names input 0 64 times"):
        ops.from_tensors(tensors | {"up.columns": torch.zeros(64, dtype=torch.int32)}, "up.")
    del tensors["up.table"]
    with pytest.raises(ValueError, match=r"lacks up\.table"):
        ops.from_tensors(tensors, "up.")


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize(("inputs", "world_size"), [(512, 2), (384, 2), (650, 5)])
def test_shards_are_exact_and_hold_their_own_memory(recipe, inputs, world_size):
    weight, dense = random_weight(recipe, 96, inputs)
    x, ranks = random_input(3, inputs), range(world_size)
    rows = [ops.shard_rows(weight, rank, world_size) for rank in ranks]
    columns = [ops.shard_columns(weight, rank, world_size) for rank in ranks]
    for axis, shards in enumerate((rows, columns)):
        assert torch.equal(torch.cat([shard.dequantize() for shard in shards], axis), weight.dequantize())
        for shard in shards:
            shard.check()
            assert sum(t.untyped_storage().nbytes() for t in shard.tensors().values()) == shard.format.nbytes
    parts = [x[:, slice(*ops.share(inputs, rank, world_size))] for rank in ranks]
    assert_matches(sum(map(ops.linear, parts, columns)), x.double() @ dense.T)
    assert_matches(torch.cat([ops.linear(x, shard) for shard in rows], 1), x.double() @ dense.T)


def test_impossible_shards_are_refused():
    weight, _ = random_weight(Recipe(), 4, 64)
    for rank, world_size in ((2, 2), (-1, 2), (0, 0), (0, 65)):
        for shard in (ops.shard_rows, ops.shard_columns):
            with pytest.raises(ValueError, match=f"rank {rank} of {world_size} ranks"):
                shard(weight, rank, world_size)
    for cut in (ops.slice_rows, ops.slice_columns):
        with pytest.raises(ValueError, match=r"2\.\.65 are outside"):
            cut(weight, 2, 65)


class Engine(torch.nn.Module):
    def forward(self, x, weight, bias):
        return ops.linear(x, weight, bias), ops.dequantize(weight, torch.float32)


def test_shards_pass_opcheck_compile_and_export():
    whole, dense = random_weight(Recipe(2, 128), 64, 384)
    weight, dense = ops.shard_rows(ops.shard_columns(whole, 1, 2), 1, 2), dense[32:, 192:]
    x, bias = random_input(3, 192), random_input(32)
    arguments = flatten([ops.Projection(weight, bias)])
    torch.library.opcheck(torch.ops.quantlinear.linear, (x.clone().requires_grad_(), *arguments, 0))
    torch.library.opcheck(torch.ops.quantlinear.dequantize, (weight.operands, weight.format.code, x.dtype))

    torch.compiler.reset()
    variants = [torch.compile(Engine(), fullgraph=True, backend="aot_eager")]
    variants += [torch.export.export(Engine(), (x, weight, bias), strict=s).module() for s in (False, True)]
    for variant in variants:
        y, matrix = variant(x, weight, bias)
        assert_matches(y, x.double() @ dense.T + bias)
        assert_matches(matrix, dense)


def test_an_exported_layer_can_be_saved_and_differentiated():
    weight, dense = random_weight(Recipe(4, 32, act_order=True), 32, 64)
    rows, file = ({0: torch.export.Dim.DYNAMIC},), io.BytesIO()
    layer = QuantLinear.from_packed(weight)
    torch.export.save(torch.export.export(layer, (random_input(3, 64),), dynamic_shapes=rows), file)
    x = random_input(40, 64).requires_grad_()
    y = torch.export.load(file).module()(x)
    assert_matches(y, x.double() @ dense.T)
    assert_matches(torch.autograd.grad(y.sum(), x)[0], dense.sum(0).expand(40, -1))


PROGRAM = """
import runpy, sys, torch
sys.modules.update(transformers=None, peft=None)  # importing either now fails
example = runpy.run_path(sys.argv.pop(1), run_name="__main__")

from quantlinear import ops
from torch.nn import functional as F
def dense(x, projections, activation=None):
    results = [F.linear(x, projection.weight.dequantize()) for projection in projections]
    return results if activation is None else [F.silu(results[0]) * results[1]]
ops.fused_linear, ops.linear = dense, lambda x, weight: F.linear(x, weight.dequantize())
print("dense", *example["decode"](example["model"], example["prompt"]))
"""


def test_the_plain_decoder_needs_neither_transformers_nor_peft():
    example = Path(__file__).parents[1] / "examples" / "plain_decoder.py"
    command = [sys.executable, "-c", PROGRAM, example, "--backend", "aot_eager"]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    tokens = {name: ids for name, *ids in map(str.split, lines)}
    assert tokens == dict.fromkeys(("eager", "compiled", "exported", "dense"), tokens["dense"])
    assert len(set(tokens["dense"][3:])) > 2

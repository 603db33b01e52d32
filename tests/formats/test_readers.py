"""Each reader on single generated layers of awkward shapes, against the matrix that the writer meant."""

import random

import pytest
import torch
from safetensors.torch import save_file

from quantlinear.formats.awq import from_awq
from quantlinear.formats.folder import Folder
from quantlinear.formats.reading import read_checkpoint
from quantlinear.weight import FLOAT_DTYPES, Offsets, PackedWeight, from_words, unpack_codes
from tests.formats import writers
from tests.formats.writers import awq, bnb_4bit, bnb_int8, compressed, compressed_settings, gptq, greenbit

HALF_ROUNDING = 2**-11


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def read(tmp_path):
    def read(tensors, settings=None):
        save_file(
            {f"layer.{part}": t.contiguous() for part, t in tensors.items()}, tmp_path / "model.safetensors"
        )
        checkpoint = read_checkpoint(Folder(tmp_path), settings or {})
        format = checkpoint.layers["layer"].format
        parts = {part: checkpoint.tensors.pop(f"layer.{part}").read() for part in format.tensor_specs()}
        assert list(checkpoint.tensors) == ["layer.record"]
        weight = PackedWeight(format, **parts)
        weight.check()
        return weight

    return read


def assert_means(weight, matrix, rtol=0.0):
    torch.testing.assert_close(weight.dequantize(torch.float64), matrix, rtol=rtol, atol=1e-15)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("style", ["v1", "v2"])
def test_gptq_in_any_shape(read, bits, style):
    choose = random.Random(bits).choice
    for _ in range(12):
        n, k, group = choose([1, 7, 32, 100, 300]), choose([24, 100, 128, 288]), choose([-1, 8, 20, 32, 128])
        options = {"shuffled": choose([False, True]), "sym": choose([False, False, True])}
        tensors, matrix = gptq(n, k, bits, group, style, dtype=choose(FLOAT_DTYPES), **options)
        label = {"checkpoint_format": "gptq_v2"} if style == "v2" else {}
        assert_means(read(tensors, {"bits": bits, "sym": options["sym"], **label}), matrix)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("n", "k"), [(5, 64), (1100, 192), (2069, 72)])
def test_sorting_columns_keeps_every_code(bits, n, k, monkeypatch):
    monkeypatch.setattr("quantlinear.weight.build.SLAB_WEIGHTS", 4096)
    codes, g_idx = torch.randint(2**bits, (n, k)), torch.randperm(k) // 16
    words, scales = writers.stream(codes, bits), torch.ones(n, -(-k // 16))
    for layout in (words, words.T.contiguous().T):
        weight = from_words(layout, scales, bits=bits, in_features=k, g_idx=g_idx)
        assert torch.equal(weight.codes().long(), codes)
    assert torch.equal(unpack_codes(words, bits, k).long(), codes)  # the input is untouched


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("style", "label"), [("v1", "gptq_v2"), ("v2", "gptq"), ("old", "gptq")])
def test_a_symmetric_file_is_right_under_the_wrong_label(read, bits, style, label):
    tensors, matrix = gptq(96, 64, bits, zero_style=style, sym=True)
    weight = read(tensors, {"bits": bits, "sym": True, "checkpoint_format": label})
    assert weight.format.offsets == Offsets.SYMMETRIC
    assert_means(weight, matrix)


def test_an_asymmetric_layer_is_right_in_a_symmetric_model(read):
    tensors, matrix = gptq(32, 64)
    assert_means(read(tensors, {"bits": 4, "sym": True, "dynamic": {"layer": {"sym": False}}}), matrix)


@pytest.mark.parametrize(
    ("release", "top_bits", "bits", "written"),
    [
        ("2.2.0", 3, 3, {"zero_style": "old"}),
        ("6.9.9-dev", 3, 4, {"zero_style": "old", "top_bits": 3}),
        ("2.2.0", 4, 3, {"top_bits": 4}),
        ("7.0.0", 3, 3, {}),
        ("7.3.1", 4, 8, {"top_bits": 4}),
        ("7.3.1", 8, 2, {"top_bits": 8}),
        ("7.3.2", 4, 8, {}),
        ("7.10.0", 4, 2, {}),
    ],
)
def test_old_gptqmodel_offsets_on_asymmetric_layers(read, release, top_bits, bits, written):
    tensors, matrix = gptq(96, 64, bits, **written)
    meta = {"quantizer": ["optimum:1.24.0", f"gptqmodel:{release}"]}
    settings = {"bits": top_bits, "sym": False, "meta": meta, "dynamic": {"layer": {"bits": bits}}}
    assert_means(read(tensors, settings), matrix)


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("keep_g_idx", [False, True])
def test_alpaca_v2_zero_points_do_not_wrap(read, bits, keep_g_idx):
    tensors, matrix = gptq(48, 288, bits, 64, "unwrapped", dtype=torch.float32)
    weight = read({part: tensor for part, tensor in tensors.items() if keep_g_idx or part != "g_idx"})
    assert int(weight.qzeros.max()) == 2**bits
    assert_means(weight, matrix)


def test_alpaca_v1(read):
    tensors, matrix = writers.alpaca_v1(13, 40)
    assert_means(read(tensors), matrix)


@pytest.mark.parametrize(("n", "k", "group"), [(8, 64, 32), (200, 100, 20), (24, 96, -1), (4104, 512, 128)])
def test_awq(read, n, k, group):
    tensors, matrix = awq(n, k, group)
    assert_means(read(tensors, {"quant_method": "awq", "group_size": group}), matrix)
    for _ in range(2):  # the arguments are left as they were
        assert_means(from_awq(**tensors, group_size=group), matrix)


@pytest.mark.parametrize(
    ("bits", "options"),
    [
        *((bits, {}) for bits in (2, 3, 4, 8)),
        (4, {"sym": True, "shuffled": True, "dtype": torch.bfloat16}),
        (4, {"unpacked_zeros": True}),
        (3, {"by_tens": True}),
    ],
)
@pytest.mark.parametrize(("n", "k", "group"), [(64, 128, 32), (21, 100, -1), (100, 40, 16)])
def test_compressed_tensors(read, bits, options, n, k, group):
    tensors, matrix = compressed(n, k, bits, group, **options)
    settings = compressed_settings((["Linear"], bits, group, options.get("sym", False)))
    assert_means(read(tensors, settings), matrix)


def test_compressed_tensors_with_an_unset_g_idx(read):
    tensors, matrix = compressed(16, 64, sym=True)
    tensors["weight_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    assert_means(read(tensors, compressed_settings((["Linear"], 4, 32, True))), matrix)


@pytest.mark.parametrize(
    ("n", "k", "block"), [(40, 512, 64), (9, 224, 64), (6, 48, 128), (5, 100, 64), (3, 7, 64)]
)
@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("fp4", False), ("nf4", True)])
def test_bitsandbytes_4bit_also_with_blocks_across_rows(read, n, k, block, kind, nested):
    tensors, matrix = bnb_4bit(n, k, kind, block, nested)
    weight = read(tensors)
    assert_means(weight, matrix, HALF_ROUNDING if nested else 0)
    stored = torch.cat((tensors["weight"] >> 4, tensors["weight"] & 15), 1).flatten()
    assert torch.equal(weight.codes().flatten(), stored[: n * k])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("k", [1024, 1056, 1040])
def test_bitsandbytes_scales_of_16_bit_weights_take_16_bits(read, dtype, k):
    tensors, _ = bnb_4bit(64, k)
    tensors["weight.absmax"] = absmax = tensors["weight.absmax"].to(dtype).float()
    weight = read(tensors)
    levels = tensors["weight.quant_map"].double()[weight.codes().int()]
    assert_means(weight, levels * absmax.repeat_interleave(64).view(64, k))
    assert weight.format.nbytes <= 1.2 * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32])
def test_bitsandbytes_storage_types_are_only_labels(read, storage):
    tensors, matrix = bnb_4bit(16, 128, storage=storage)
    assert_means(read(tensors), matrix)


def test_bitsandbytes_int8(read):
    tensors, matrix = bnb_int8(9, 101)
    assert_means(read(tensors), matrix, 1e-7)


@pytest.mark.parametrize(("bits", "group"), [(2, 8), (2, 16), (2, 32), (4, 32)])
@pytest.mark.parametrize("variant", ["qstatistic", "runs", "groups", "v1"])
def test_greenbit(read, bits, group, variant):
    tensors, matrix = greenbit(48, 96, bits, group, variant, shuffled=group == 16)
    weight = read(tensors)
    assert (weight.format.offsets == Offsets.CODED) == (variant == "qstatistic")
    assert_means(weight, matrix, 0 if variant == "qstatistic" else HALF_ROUNDING * 1.001)


@pytest.mark.parametrize("factor", [1e-6, 1e8])
def test_derived_scales_keep_float32_outside_float16s_range(read, factor):
    tensors, matrix = greenbit(16, 64, variant="v1")
    tensors["qscales_scales"] = tensors["qscales_scales"].float() * factor
    assert_means(read(tensors), matrix * factor, 1e-6)


@pytest.mark.parametrize(
    ("writer", "options"),
    [
        (gptq, {"bits": 2, "group": 8}),
        (gptq, {"bits": 2, "group": 16, "shuffled": True}),
        (gptq, {"bits": 3, "group": 32, "dtype": torch.float32}),
        (greenbit, {"group": 8, "run": 64}),
        (greenbit, {"variant": "groups"}),
        (greenbit, {"bits": 4, "variant": "runs", "run": 256}),
        (bnb_4bit, {"nested": True}),
        (bnb_4bit, {"block": 2048}),
        (bnb_int8, {}),
    ],
)
def test_a_layer_takes_at_most_a_fifth_more_than_in_its_checkpoint(read, writer, options):
    tensors, _ = writer(512, 1024, **options)
    packed_bytes = sum(tensor.nbytes for part, tensor in tensors.items() if part not in ("bias", "g_idx"))
    assert read(tensors).format.nbytes <= 1.2 * packed_bytes

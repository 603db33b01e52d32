"""The packed format: its bits, its slices and its size."""

import pytest
import torch

from quantlinear.weight import (
    BIT_WIDTHS,
    PackedWeight,
    WeightFormat,
    from_codes,
    pack_codes,
    slice_columns,
    unpack_codes,
)
from tests.layer.helpers import stream
from tests.oracle import RECIPES, Recipe, generator, random_weight


@pytest.mark.parametrize("bits", BIT_WIDTHS)
@pytest.mark.parametrize("count", [1, 11, 32, 101])
def test_codes_form_a_bit_stream(bits, count):
    codes = torch.randint(2**bits, (3, count), generator=generator(0)).to(torch.uint8)
    assert torch.equal(pack_codes(codes, bits), stream(codes, bits))
    assert torch.equal(unpack_codes(stream(codes, bits), bits, count), codes)


def test_the_stored_bytes_do_not_change():
    codes = torch.arange(16).view(1, 16)
    scales, zeros = torch.tensor([[1.0, -2.0]]).half(), torch.tensor([[16, 0]])
    weight = from_codes(codes, scales, bits=4, g_idx=torch.arange(16).flip(0) // 8, zero_points=zeros)
    assert weight.qweight[0, :2].tolist() == [0xFEDCBA98 - 2**32, 0x76543210]
    assert weight.columns.tolist() == [*range(8, 16), *range(8), *[-1] * 16]
    assert weight.scales[0, :2].tolist() == [0x3C00, 0xC000 - 2**16]
    assert weight.qzeros[0, :2].tolist() == [16, 0]
    assert weight.format.to_record().tolist() == [1, 16, 1, 32, 4, 8, 0, 1, 0, 1, 1]


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_format_round_trips_and_slices(recipe):
    weight, dense = random_weight(recipe, 96, 300)
    assert WeightFormat.from_record(weight.format.to_record()) == weight.format
    assert PackedWeight.from_operands(weight.format.code, *weight.operands).format == weight.format
    assert weight.format.nbytes == sum(tensor.nbytes for tensor in weight.tensors().values())
    torch.testing.assert_close(weight.dequantize(torch.float64), dense, rtol=0, atol=1e-15)
    whole = weight.dequantize()
    assert torch.equal(weight.rows(32, 96).dequantize(), whole[32:])
    for start, stop in ((0, 128), (128, 300), (13, 277), (299, 300)):
        assert torch.equal(slice_columns(weight, start, stop).dequantize(), whole[:, start:stop])


@pytest.mark.parametrize(
    ("recipe", "bits_per_weight"),
    [
        (Recipe(4, 128), 4 + 24 / 128),
        (Recipe(4, -1, "symmetric"), 4 + 16 / 1024),
        (Recipe(3, 32), 3 + 24 / 32),
        (Recipe(2, 8, "coded"), 2 + (8 + 64 / 32) / 8),
    ],
    ids=str,
)
def test_bits_per_weight(recipe, bits_per_weight):
    assert random_weight(recipe, 64, 1024)[0].format.bits_per_weight == bits_per_weight


def test_the_largest_zero_point_at_8_bits():
    weight = from_codes(
        torch.tensor([[0, 255]]), torch.tensor([[0.5]]).half(), bits=8, zero_points=torch.tensor([[256]])
    )
    assert weight.dequantize().tolist() == [[-128.0, -0.5]]


def test_slices_outside_the_weight_are_refused():
    weight, _ = random_weight(Recipe(2, 8, "coded"), 64, 64)
    with pytest.raises(ValueError, match="cut statistics that 32 outputs share"):
        weight.rows(0, 16)
    with pytest.raises(ValueError, match="outside the 64 outputs"):
        weight.rows(32, 96)
    with pytest.raises(ValueError, match="outside the 64 inputs"):
        slice_columns(weight, 8, 65)


def test_columns_must_name_each_input_once():
    weight, _ = random_weight(Recipe(4, 8, act_order=True), 4, 32)
    weight.columns[weight.columns == 7] = 3
    with pytest.raises(ValueError, match="input 3 2 times"):
        weight.check()

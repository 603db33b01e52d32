"""Layers from float weights and from GPTQ's tensors."""

import pytest
import torch
from torch import nn

from quantlinear import QuantConfig, QuantLinear
from quantlinear.weight import TABLES
from tests.layer.helpers import gptq_tensors
from tests.oracle import generator, random_input


def linear_with(weight):
    linear = nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
    linear.weight.data = weight
    return linear


def relative_error(layer, weight):
    return ((layer.dequantize(torch.float64) - weight.double()).norm() / weight.double().norm()).item()


@pytest.mark.parametrize(
    ("config", "bound"),
    [
        (QuantConfig(2, 16), 0.36),
        (QuantConfig(3, 100), 0.22),
        (QuantConfig(4, 64), 0.095),
        (QuantConfig(4, 32, symmetric=True), 0.1),
        (QuantConfig(4, 64, "nf4"), 0.095),
        (QuantConfig(4, 64, "fp4"), 0.125),
        (QuantConfig(8, -1), 0.007),
        (QuantConfig(8, 4096), 0.007),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [1e-12, 1e-4, 0.02, 1e9])
def test_rounding_error_of_normal_weights_at_any_size(config, bound, size):
    weight = size * random_input(50, 333)
    linear = linear_with(weight.clone())
    layer = QuantLinear.from_linear(linear, config)
    assert relative_error(layer, weight) < bound
    assert torch.equal(linear.weight, weight) and torch.equal(layer.bias, linear.bias)
    assert layer.bias.data_ptr() != linear.bias.data_ptr()
    fresh = QuantLinear(333, 50, config=config)
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh.dequantize(), layer.dequantize())


@pytest.mark.parametrize("codebook", TABLES)
def test_weights_on_a_tables_levels_are_kept(codebook):
    weight = 0.5 * torch.tensor(TABLES[codebook]).repeat(3, 4)
    assert torch.equal(
        QuantLinear.from_linear(linear_with(weight), QuantConfig(4, 16, codebook)).dequantize(), weight
    )


def test_zero_constant_and_one_signed_groups():
    weight = torch.stack(
        [torch.zeros(64), torch.full((64,), 0.75), -random_input(64).abs(), random_input(64).abs()]
    )
    dense = QuantLinear.from_linear(linear_with(weight), QuantConfig(4, 32)).dequantize()
    assert not dense[0].any()
    assert ((dense - weight).abs().amax(1) <= weight.abs().amax(1) / 15).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(value):
    weight = random_input(8, 64)
    weight[5, 17] = value
    with pytest.raises(ValueError, match=rf"weight holds {value} at \[5, 17\]"):
        QuantLinear.from_linear(linear_with(weight), QuantConfig())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 5}, "bits.*5"),
        ({"bits": 4.0}, "bits.*4.0"),
        ({"group_size": 4}, "group_size.*4"),
        ({"group_size": 0}, "group_size.*0"),
        ({"group_size": "64"}, "group_size.*'64'"),
        ({"codebook": "nf3"}, "codebook.*nf3"),
        ({"codebook": "nf4", "bits": 2}, "nf4.*bits=2"),
        ({"symmetric": "no"}, "symmetric.*no"),
        ({"skip": [3]}, "skip.*3"),
    ],
)
def test_impossible_configs_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        QuantConfig(**settings)


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 4), (4, 0), (2**40, 4)])
def test_impossible_shapes_are_named(inputs, outputs):
    with pytest.raises(ValueError, match=r"_features must be"):
        QuantLinear(inputs, outputs)


def gptq_case(bits, inputs, outputs, group_size, version=1):
    groups = -(-inputs // group_size)
    codes = torch.randint(2**bits, (inputs, outputs), generator=generator(0))
    zeros = torch.randint(2**bits, (groups, outputs), generator=generator(1))
    scales = (0.5 + torch.rand(groups, outputs, generator=generator(2))).half()
    qweight, qzeros = gptq_tensors(codes, zeros, bits, version)
    arguments = {"qweight": qweight, "qzeros": qzeros, "scales": scales, "bits": bits, "version": version}
    return arguments, lambda g_idx: (scales.float()[g_idx] * (codes - zeros[g_idx])).T


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
def test_gptq_with_ragged_shapes(bits, version):
    arguments, dense = gptq_case(bits, 101, 37, 32, version)
    natural = torch.arange(101) // 32
    layer = QuantLinear.from_gptq(**arguments, group_size=32, in_features=101)
    assert torch.equal(layer.dequantize(torch.float32), dense(natural))
    uneven = torch.randint(4, (101,), generator=generator(3))
    for g_idx in (natural, natural[torch.randperm(101, generator=generator(4))], uneven):
        layer = QuantLinear.from_gptq(**arguments, g_idx=g_idx.int())
        assert torch.equal(layer.dequantize(torch.float32), dense(g_idx))


@pytest.mark.parametrize(("inputs", "group_size"), [(256, 64), (576, 128), (96, 96), (480, 160)])
def test_gptq_group_size_is_inferred_where_it_is_certain(inputs, group_size):
    arguments, dense = gptq_case(4, inputs, 8, group_size)
    assert torch.equal(
        QuantLinear.from_gptq(**arguments).dequantize(torch.float32),
        dense(torch.arange(inputs) // group_size),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": None}, r"\(96 or 128\): pass group_size or g_idx"),
        ({"group_size": 32}, "make 9 groups, but scales has 3"),
        ({"g_idx": torch.full((288,), 3)}, "g_idx must be from 0 to 2, found 3"),
        ({"g_idx": torch.full((288,), -1)}, "found -1"),
        ({"g_idx": torch.zeros(100, dtype=torch.int32)}, "36 words a row do not hold 100 codes"),
        ({"bits": 2}, r"qzeros must have shape \[3, 1\]"),
        ({"version": 3}, "version must be 1 or 2, got 3"),
        ({"scales": torch.ones(3, 15)}, r"\[groups, 16\], got \[3, 15\]"),
        ({"scales": torch.full((3, 16), torch.nan)}, "scales holds nan"),
        ({"qweight": torch.zeros(36, 16)}, "qweight must be an int32 matrix"),
        ({"bias": torch.zeros(3)}, r"bias must be 16 floats, got \[3\]"),
    ],
)
def test_bad_gptq_tensors_are_named(change, message):
    arguments, _ = gptq_case(4, 288, 16, 96)
    with pytest.raises(ValueError, match=message):
        QuantLinear.from_gptq(**{**arguments, "group_size": 96, **change})


@pytest.mark.parametrize("symmetric", [False, True])
def test_an_outlier_in_a_long_two_bit_group_survives(symmetric):
    weight = 0.02 * random_input(2, 14336)
    weight[:, 5] = torch.tensor([1.0, -1.0])
    dense = QuantLinear.from_linear(linear_with(weight), QuantConfig(2, -1, symmetric=symmetric)).dequantize()
    torch.testing.assert_close(dense[:, 5], weight[:, 5], rtol=0.3, atol=0)

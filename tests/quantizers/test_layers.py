"""One weight at a time: the search without data, and the solver against a Hessian."""

import pytest
import torch
from torch.nn import functional as F

from quantlinear import QuantConfig, QuantLinear
from quantlinear.quantizers import feedback, quantize_weight
from quantlinear.quantizers.grid import Grid
from quantlinear.quantizers.moments import Moments, cholesky
from quantlinear.weight import TABLES
from tests.models import relative_error
from tests.oracle import generator

CONFIGS = [
    *(QuantConfig(2, 16), QuantConfig(3, 24), QuantConfig(4, 64), QuantConfig(8, 32), QuantConfig(4, -1)),
    *(QuantConfig(2, 16, symmetric=True), QuantConfig(4, 32, symmetric=True)),
    *(QuantConfig(4, 64, "nf4"), QuantConfig(4, 64, "fp4")),
]
each_config = pytest.mark.parametrize("config", CONFIGS, ids=lambda c: str(c.weight_format(300, 8)))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=generator(seed))


def correlated(tokens, width, seed):
    return normal(tokens, width // 8, seed=seed) @ normal(width // 8, width, seed=9) + normal(
        tokens, width, seed=seed + 1
    )


def calibrated(weight, config, inputs, dense_inputs=None):
    moments, grid = Moments(weight.shape[1], weight.device), Grid(config, weight.shape[1], weight.device)
    moments.add(inputs, dense_inputs)
    return grid.pack(weight, *feedback.solve(*moments.problem(weight), grid))


def both_ways(weight, config):
    return quantize_weight(weight, config), calibrated(weight, config, correlated(200, weight.shape[1], 1))


def rounded_on_full_range(weight, config):
    size = weight.shape[1] if config.group_size == -1 else config.group_size
    groups, top = F.pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size)), 2**config.bits - 1
    largest = groups.abs().amax(-1, keepdim=True)
    if config.codebook != "int":
        table = torch.tensor(TABLES[config.codebook])
        rounded = largest * table[((groups / largest)[..., None] - table).abs().argmin(-1)]
    else:
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scale = (2 * largest if config.symmetric else high - low) / top
        zero = (top + 1) / 2 if config.symmetric else (-low / scale).round()
        rounded = scale * (((groups / scale).round() + zero).clamp(0, top) - zero)
    return rounded.flatten(1)[:, : weight.shape[1]]


@each_config
def test_the_search_beats_rounding_on_the_full_range(config):
    weight = normal(64, 300)
    error = relative_error(quantize_weight(weight, config).dequantize(), weight)
    assert error < 0.99 * relative_error(rounded_on_full_range(weight, config), weight)


@each_config
def test_a_row_does_not_depend_on_the_others(config):
    weight = normal(64, 300)
    whole, part = (quantize_weight(rows, config).dequantize() for rows in (weight, weight[32:]))
    assert torch.equal(whole[32:], part)


@each_config
def test_calibration_cuts_the_error_on_other_inputs(config):
    weight, unseen = normal(24, 300), correlated(500, 300, 5)
    packed = calibrated(weight, config, correlated(4000, 300, 1))
    plain, tuned = (
        relative_error(unseen @ result.dequantize().T, unseen @ weight.T)
        for result in (quantize_weight(weight, config), packed)
    )
    assert tuned < 0.6 * plain
    assert packed.format == config.weight_format(300, 24)


@each_config
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_weights_at_the_end_of_their_dtype_stay_finite(config, dtype):
    largest = torch.finfo(dtype).max
    weight = (2 * torch.rand(16, 96, generator=generator(0)) - 1) * largest
    weight[:8, ::5], weight[4:12, 1::5], weight[15] = largest, -largest, largest
    weight = weight.to(dtype)
    for packed in both_ways(weight, config):
        assert QuantLinear.from_packed(packed).dequantize(dtype).isfinite().all()
        assert relative_error(packed.dequantize(), weight) < (0.7 if config.bits == 2 else 0.35)


@each_config
def test_groups_of_zeros_stay_zero(config):
    weight = normal(8, 200)
    weight[0], weight[1, :192] = 0, 0
    plain, tuned = both_ways(weight, config)
    assert not plain.dequantize()[1, :192].any()
    assert not plain.dequantize()[0].any() and not tuned.dequantize()[0].any()
    assert not any(packed.dequantize().any() for packed in both_ways(torch.zeros(3, 40), config))


@pytest.mark.parametrize("rows", [1, 40])
def test_every_kernel_takes_the_scales_whatever_their_sign(rows, device):
    config = QuantConfig(4, 32, symmetric=True)
    packed, x = quantize_weight(normal(32, 128), config), normal(rows, 128, seed=1)
    result = QuantLinear.from_packed(packed).to(device)(x.to(device)).cpu()
    assert relative_error(result, x.double() @ packed.dequantize(torch.float64).T) < 1e-5


POOR_INPUTS = {
    "one token": lambda: normal(1, 128),
    "one token repeated": lambda: normal(1, 128).expand(5000, -1),
    "all zero": lambda: torch.zeros(300, 128),
    "dead channels": lambda: normal(2000, 128) * (torch.arange(128) % 64 > 40),
    "twin channels": lambda: normal(2000, 64).repeat(1, 2),
    "one huge channel": lambda: normal(2000, 128) * torch.tensor([1e6] + [1.0] * 127),
    "tiny": lambda: 1e-15 * normal(2000, 128),
    "huge": lambda: 1e15 * normal(2000, 128),
}


@pytest.mark.parametrize("config", [QuantConfig(2, 16), QuantConfig(4, 32)], ids=["2", "4"])
@pytest.mark.parametrize("kind", POOR_INPUTS)
def test_poor_inputs_leave_every_weight_close(config, kind):
    weight, inputs = normal(16, 128, seed=3), POOR_INPUTS[kind]()
    packed = calibrated(weight, config, inputs, 1.01 * inputs)
    plain = relative_error(quantize_weight(weight, config).dequantize(), weight)
    assert relative_error(packed.dequantize(), weight) < 1.6 * plain


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_inputs_that_are_not_finite_are_refused(value):
    inputs = normal(50, 32)
    inputs[3, 4] = value
    with pytest.raises(ValueError, match="not finite"):
        calibrated(normal(4, 32), QuantConfig(), inputs)


def test_a_hessian_that_rounding_made_indefinite_is_damped_more():
    hessian = torch.ones(8, 8) - 0.1 * torch.eye(8)
    factor = cholesky(hessian)
    torch.testing.assert_close(factor @ factor.T, hessian)
    assert 1 < hessian[0, 0] < 1.5


def test_the_target_undoes_the_error_of_the_inputs():
    weight, dense = normal(8, 400), normal(20000, 400, seed=1)
    inputs = 0.8 * dense
    by_inputs, by_outputs = Moments(400, weight.device), Moments(400, weight.device)
    for part, dense_part in zip(inputs.split(7000), dense.split(7000), strict=True):
        by_inputs.add(part, dense_part)
        by_outputs.add_outputs(part, dense_part @ weight.T)
    for moments in (by_inputs, by_outputs):
        assert relative_error(moments.problem(weight)[0], weight / 0.8) < 0.01


def test_sweeps_only_gain_and_slabs_change_nothing(monkeypatch):
    weight, inputs, config = normal(16, 100), correlated(3000, 100, 1), QuantConfig(2, 16)
    losses = []
    for sweeps in range(3):
        monkeypatch.setattr(feedback, "_SWEEPS", sweeps)
        whole = calibrated(weight, config, inputs).dequantize()
        losses.append(relative_error(inputs @ whole.T, inputs @ weight.T))
    assert losses[0] > losses[1] > losses[2]
    monkeypatch.setattr(feedback, "_SLAB_VALUES", 1500)
    assert relative_error(calibrated(weight, config, inputs).dequantize(), whole) < 1e-3

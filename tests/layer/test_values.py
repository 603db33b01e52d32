"""The numbers that a layer gives, on every back end."""

import pytest
import torch

from quantlinear import QuantConfig, QuantLinear
from tests.layer.helpers import gptq_tensors, known_layer
from tests.oracle import DTYPES, Recipe, assert_matches, generator, random_input

TUNED = [Recipe(4, 128), Recipe(2, 32), Recipe(4, 64, "nf4")]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_identity_returns_the_weights_for_every_zero_point_at_every_position(bits, version, device):
    levels, outputs = 2**bits, 32
    zeros = (torch.arange(levels)[:, None] + torch.arange(outputs)) % levels
    codes = torch.randint(levels, (8 * levels, outputs), generator=generator(0))
    scales = (0.5 + torch.rand(levels, outputs, generator=generator(1))).half()
    layer = QuantLinear.from_gptq(
        *gptq_tensors(codes, zeros, bits, version), scales, bits=bits, version=version
    )
    weights = scales.double().repeat_interleave(8, 0) * (codes - zeros.repeat_interleave(8, 0))
    layer.to(device)
    assert torch.equal(layer.dequantize(torch.float32).cpu(), weights.T.float())
    for dtype in DTYPES:
        identity = torch.eye(len(codes), dtype=dtype, device=device)
        assert torch.equal(layer(identity).cpu(), weights.to(dtype))
        assert torch.equal(layer(identity[9]).cpu(), weights[9].to(dtype))


@pytest.mark.parametrize(("recipe", "dtype"), list(zip(TUNED, DTYPES[::-1], strict=True)), ids=str)
def test_both_sides_of_every_threshold_with_outliers(recipe, dtype, device):
    layer, dense = known_layer(device, recipe)
    for rows in (
        1,
        2,
        3,
        4,
        5,
        6,
        7,
        8,
        9,
        12,
        13,
        16,
        17,
        24,
        25,
        32,
        33,
        64,
        65,
        128,
        129,
        256,
        257,
        384,
        385,
    ):
        x = random_input(rows, 128, seed=rows)
        x[::3, 5], x[-1, 77] = 1000, -997
        x = x.to(dtype)
        assert_matches(layer(x.to(device)), x.double() @ dense.T)


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("group_size", [8, 16, 32, 64, 128, -1])
def test_neighbouring_scales_far_apart(bits, group_size, device):
    layer, dense = known_layer(device, Recipe(bits, group_size), inputs=384, scale_spread=100)
    for rows, dtype in ((1, torch.float32), (1, torch.bfloat16), (9, torch.float16)):
        x = random_input(rows, 384, dtype=dtype)
        assert_matches(layer(x.to(device)), x.double() @ dense.T)


@pytest.mark.parametrize("rows", [1, 8])
def test_halves_that_overflow_float16_cancel(rows, device):
    linear = torch.nn.Linear(16384, 16, bias=False)
    linear.weight.data.fill_(1.875)  # 15 steps of 1/8
    x = torch.full((rows, 16384), 6.5, dtype=torch.float16)
    x[:, 8192:] *= -1
    y = QuantLinear.from_linear(linear, QuantConfig()).to(device)(x.to(device))
    assert y.abs().max() <= 0.1  # a millionth of either half


@pytest.mark.parametrize("recipe", TUNED, ids=str)
@pytest.mark.parametrize("rows", [2, 9])
def test_nan_and_infinity_stay_in_their_row(recipe, rows, device):
    layer, dense = known_layer(device, recipe, inputs=100)
    for dtype, value in zip(DTYPES, (torch.nan, -torch.inf, torch.inf), strict=True):
        x = random_input(rows, 100, dtype=dtype)
        x[1, 0] = value
        y = layer(x.to(device)).cpu()
        assert not y[1].isfinite().any()
        clean = torch.arange(rows) != 1
        assert_matches(y[clean], x[clean].double() @ dense.T)


@pytest.mark.parametrize("inputs", [100, 576, 7392, 10944])
def test_ragged_shapes(inputs, device):
    for outputs, rows in ((1, 256 if inputs < 1000 else 16), (32, 8), (100, 3), (100, 1)):
        layer, dense = known_layer(device, Recipe(4, 128), outputs, inputs)
        x = random_input(rows, inputs)
        assert_matches(layer(x.to(device)), x.double() @ dense.T)


def test_row_counts_in_turn_need_no_set_up(device):
    layer, dense = known_layer(device, inputs=64)
    for rows in (1, 2960, 9000, 1):
        x = random_input(rows, 64, dtype=torch.bfloat16)
        assert_matches(layer(x.to(device)), x.double() @ dense.T)


def test_more_than_two_billion_outputs(device, request):
    if request.node.callspec.params["device"] not in ("avx512", "avx2", "portable", "gpu"):
        pytest.skip("too slow for plain torch or an emulator")
    layer, dense = known_layer(device, Recipe(4, 32), 2**14, 32)
    x = random_input(2**17 + 3, 32, dtype=torch.bfloat16)
    assert_matches(layer(x.to(device))[-5:], x[-5:].double() @ dense.T)


@pytest.mark.parametrize("scale_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_of_output_and_gradient(scale_dtype, dtype, device):
    layer, dense = known_layer(device, Recipe(4, 64, scale_dtype=scale_dtype))
    x = random_input(3, 128, dtype=dtype).to(device).requires_grad_()
    assert layer(x).dtype == dtype
    assert_matches(layer(x), x.cpu().double() @ dense.T)
    for cast in (torch.bfloat16, torch.float16):
        with torch.autocast(device.type, cast):
            y = layer(x)
        assert y.dtype == cast
        assert_matches(y, x.to(cast).cpu().double() @ dense.T)
        (grad,) = torch.autograd.grad(y.sum(), x)
        assert grad.dtype == dtype
        coarser = torch.bfloat16 if torch.bfloat16 in (cast, dtype) else cast
        assert_matches(grad.to(coarser), dense.sum(0).expand(3, 128))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("ratio", [100, 1000])
def test_large_inputs_that_make_up_for_small_scales(ratio, dtype, device):
    layer, dense = known_layer(device, Recipe(4, 32, "symmetric"), inputs=512, scale_spread=ratio)
    for rows in (1, 4):
        x = (random_input(rows, 512) * torch.where(torch.arange(512) // 32 % 2 == 0, 1, 1 / ratio)).to(dtype)
        assert_matches(layer(x.to(device)), x.double() @ dense.T)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("config", "outlier"),
    [(QuantConfig(4, 64, "nf4"), 0.02), (QuantConfig(4, -1, symmetric=True), 1.0)],
    ids=str,
)
def test_long_one_signed_rows_on_really_quantized_weights(config, outlier, dtype, device):
    """A rounded table's bias adds up along the row; the outlier leaves most codes at the zero point."""
    linear = torch.nn.Linear(14336, 256, bias=False)
    linear.weight.data = 0.02 * random_input(256, 14336).index_fill(1, torch.tensor(5), outlier / 0.02)
    layer = QuantLinear.from_linear(linear, config)
    dense = layer.dequantize(torch.float64)
    for rows in (1, 3):
        x = torch.rand(rows, 14336, generator=generator(rows)).to(dtype)
        assert_matches(layer.to(device)(x.to(device)), x.double() @ dense.T)

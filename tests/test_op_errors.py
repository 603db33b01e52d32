"""The registered ops check their own arguments: on each back end, a bad one is named and nothing crashes."""

import pytest
import torch

from quantlinear.ops import Projection
from quantlinear.ops.operands import flatten, read_weights
from tests.oracle import RECIPES, Recipe, random_input, random_weight

registered = torch.ops.quantlinear
SLOTS = ("qweight", "scales", "qzeros", "table", "columns", "bias", "lora_a", "lora_b")


def arguments(recipe, device):
    weight = random_weight(recipe, 32, 128)[0].to(device)
    dense = [random_input(*shape).to(device) for shape in ((32,), (4, 128), (32, 4))]
    return random_input(2, 128).to(device), *flatten([Projection(weight, *dense)])


@pytest.mark.parametrize(
    ("slot", "damage", "message"),
    [
        ("qweight", lambda t: None, "qweight must be a matrix, got none"),
        ("qweight", lambda t: t.flatten(), r"qweight must be a matrix, got \[512\]"),
        ("qweight", lambda t: t[:, :12], "128 inputs at 4 bits are not stored in rows of 96"),
        ("qweight", lambda t: t[:0], "out_features must be at least 1, got 0"),
        ("qweight", lambda t: t.short(), "qweight must be .*int32.*got .*int16"),
        ("scales", lambda t: t[:, :3], r"scales must be \[32, 4\].*got \[32, 3\]"),
        ("scales", lambda t: t.view(torch.float16), "scales must be .*int16.*got .*float16"),
        ("qzeros", lambda t: None, r"qzeros must be \[32, 4\].*got none"),
        ("table", lambda t: torch.zeros(16, dtype=torch.int32), "table must be absent"),
        ("columns", lambda t: t[:100], r"columns must be \[128\].*got \[100\]"),
        ("bias", lambda t: t[:31], r"bias must be \[32\].*got \[31\]"),
        ("bias", lambda t: t.long(), "bias must be .*got.* torch.int64"),
        ("lora_a", lambda t: t[:, :64], r"lora_a must be \[4, 128\].*got \[4, 64\]"),
        ("lora_a", lambda t: t[:0], r"lora_a must be \[1, 128\].*got \[0, 128\]"),
        ("lora_b", lambda t: t[:, :3], r"lora_b must be \[32, 4\].*got \[32, 3\]"),
        ("lora_b", lambda t: None, "must be given together"),
    ],
)
def test_a_bad_operand_is_named(slot, damage, message, device):
    x, operands, formats, scales = arguments(Recipe(4, 32, act_order=True), device)
    operands[SLOTS.index(slot)] = damage(operands[SLOTS.index(slot)])
    with pytest.raises(ValueError, match=message):
        registered.linear_forward(x, operands, formats, scales, 0)


def test_bad_lists_and_activations_are_named(device):
    x, operands, formats, scales = arguments(Recipe(4, 32), device)
    weight, grad = operands[:5], x[:, :32]
    narrow = flatten([Projection(random_weight(Recipe(4, 32), 32, 64)[0].to(device))])
    calls = {
        "8 operands for each of 1 formats, got 7": (
            registered.linear_forward,
            x,
            operands[:7],
            formats,
            scales,
            0,
        ),
        "for each of 0 formats": (registered.linear_forward, x, [], [], [], 0),
        "1 LoRA scales, got 0": (registered.linear_forward, x, operands, formats, [], 0),
        "9 is not a valid Activation": (registered.linear_forward, x, operands, formats, scales, 9),
        r"two weights with equal outputs, got \[32\]": (
            registered.linear_forward,
            x,
            operands,
            formats,
            scales,
            1,
        ),
        "5 is not the code": (registered.linear_forward, x, operands, [5], scales, 0),
        "64 features": (
            registered.linear_forward,
            x,
            operands + narrow[0],
            formats + narrow[1],
            scales * 2,
            0,
        ),
        "1 gradients, got 2": (registered.linear_backward, [grad, grad], weight, formats),
        r"grad must have 32 features.*\[2, 128\]": (registered.linear_backward, [x], weight, formats),
        "must agree": (registered.linear_backward, [grad, grad[:1]], weight * 2, formats * 2),
        "got 128 and 64": (
            registered.linear_backward,
            [grad] * 2,
            weight + narrow[0][:5],
            formats + narrow[1],
        ),
        "dtype must be .*got torch.int32": (registered.dequantize, weight, formats[0], torch.int32),
    }
    for message, (op, *values) in calls.items():
        with pytest.raises(ValueError, match=message):
            op(*values)


@pytest.mark.parametrize("recipe", RECIPES[::3], ids=str)
def test_no_format_code_reaches_outside_the_tensors(recipe, device):
    """A code with one bit flipped is refused, or describes the same tensors."""
    x, operands, (code,), scales = arguments(recipe, device)
    refused = 0
    for bit in range(63):
        try:
            assert registered.linear_forward(x, operands, [code ^ 1 << bit], scales, 0)[0].shape == (2, 32)
        except ValueError:
            refused += 1
    assert refused >= 55


def test_packed_tensors_may_be_views(device):
    x, operands, formats, scales = arguments(Recipe(4, 32, act_order=True), device)
    expected = registered.linear_forward(x, operands, formats, scales, 0)[0]
    stepped = [None if t is None else t.repeat_interleave(2, -1)[..., ::2] for t in operands]
    shifted = [
        None if t is None else torch.cat((t.flatten()[:1], t.flatten()))[1:].view_as(t) for t in operands
    ]
    for views in (stepped, shifted):
        torch.testing.assert_close(registered.linear_forward(x, views, formats, scales, 0)[0], expected)


def test_a_format_is_built_once_but_its_tensors_are_checked_every_time():
    _, operands, formats, _ = arguments(Recipe(4, 32), "cpu")
    weight = operands[:5]
    assert read_weights(weight, formats)[0].format is read_weights(weight, formats)[0].format
    for damaged, message in (
        (weight[1][:, :3], "scales must be"),
        (weight[1].to("meta"), "scales is on meta"),
    ):
        with pytest.raises(ValueError, match=message):
            read_weights([weight[0], damaged, *weight[2:]], formats)

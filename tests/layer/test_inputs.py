"""Inputs of every shape and layout, and bad ones, on every back end."""

import pytest
import torch
from torch.nn import functional as F

from tests.layer.helpers import known_layer
from tests.oracle import assert_matches, random_input

VIEWS = {
    "transposed": lambda values: values.T.contiguous().T,
    "stepped": lambda values: values.repeat_interleave(2, 1).repeat_interleave(3, 0)[::3, ::2],
    "expanded": lambda values: values[:1].expand_as(values),
    "odd offset": lambda values: F.pad(values.flatten(), (1, 0))[1:].view_as(values),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("rows", [1, 5])
def test_views_act_as_their_copies(view, rows, device):
    layer, _ = known_layer(device)
    x, grad = (view(random_input(rows, width, dtype=torch.float16).to(device)) for width in (128, 256))
    results = []
    for inputs, grads in (
        (x, grad),
        (x.clone(memory_format=torch.contiguous_format), grad.contiguous().clone()),
    ):
        y = layer(inputs.requires_grad_())
        results.append((y, *torch.autograd.grad(y, inputs, grads)))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 1, 3)], ids=str)
def test_shapes_act_as_in_linear(leading, device):
    layer, dense = known_layer(device, bias=True)
    x = random_input(*leading, 128).to(device).requires_grad_()
    exact_x, exact_bias = (leaf.detach().cpu().double().requires_grad_() for leaf in (x, layer.bias))
    y, exact_y = layer(x), F.linear(exact_x, dense, exact_bias)
    for result in (y, exact_y):
        result.mul_(2).square().sum().backward()  # in place, as models do
    assert_matches(y, exact_y)
    assert_matches(x.grad, exact_x.grad)
    assert_matches(layer.bias.grad, exact_bias.grad)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(2, 127), r"128 features.*\[2, 127\]"),
        (torch.zeros(2, 256), r"128 features.*\[2, 256\]"),
        (torch.zeros(0, 3), r"128 features.*\[0, 3\]"),
        (torch.zeros(()), r"128 features.*\[\]"),
        (torch.zeros(2, 128, dtype=torch.float64)[:, :5], r"128 features.*\[2, 5\]"),
        (torch.zeros(2, 128, dtype=torch.int64), "float32, got torch.int64"),
        (torch.zeros(2, 128, dtype=torch.bool), "(?i)float32, got .*bool"),
        (torch.zeros(2, 128, dtype=torch.complex64), "(?i)float32, got .*complex"),
    ],
)
def test_bad_inputs_are_named(x, message, device):
    layer, _ = known_layer(device)
    with pytest.raises(ValueError, match=message):
        layer(x.to(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_another_device_is_named(dtype, device):
    layer, _ = known_layer(device)
    with pytest.raises(ValueError, match=f"x is on meta but the weight is on {device.type}"):
        layer(torch.zeros(2, 128, dtype=dtype, device="meta"))
    with pytest.raises(ValueError, match=f"x is on {device.type}.* but the weight is on meta"):
        layer.to("meta")(torch.zeros(2, 128, dtype=dtype, device=device))


def test_no_dense_weight_is_kept_for_backward(device):
    layer, _ = known_layer(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        layer(random_input(4, 128).to(device).requires_grad_())
    assert saved and not any(tensor.is_floating_point() for tensor in saved)

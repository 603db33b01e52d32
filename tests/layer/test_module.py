"""QuantLinear as a module: casts, state, copies, and its stand-in weight."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

from quantlinear import QuantConfig, QuantLinear
from tests.layer.helpers import known_layer
from tests.oracle import RECIPES, Recipe, assert_matches, random_input


def snapshot(module):
    return {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()}


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "recipe", [Recipe(4, 32, "offset"), Recipe(4, 32, "nf4", True, torch.float32)], ids=str
)
def test_casts_and_moves_leave_codes_and_scales(recipe, device):
    layer, dense = known_layer("cpu", recipe)
    before = snapshot(layer)
    nn.Sequential(layer).bfloat16().half().double().type(torch.float16).to(device).cpu().float()
    assert_same_state(snapshot(layer), before)
    x = random_input(2, 128)
    assert_matches(layer.to(device)(x.to(device)), x.double() @ dense.T)


def test_weight_has_the_floating_type_of_the_last_cast(device):
    layer, _ = known_layer(device, bias=True)
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.float32):
        layer.to(dtype)
        assert (layer.weight.dtype, layer.bias.dtype, layer.weight.shape) == (dtype, dtype, (256, 128))
        assert layer(random_input(1, 128).to(device).to(layer.weight.dtype)).dtype == dtype


def test_use_leaves_state_and_gradients_as_after_a_fresh_load(device):
    used, fresh = (known_layer(device, bias=True)[0] for _ in range(2))
    x = random_input(4, 128).to(device)
    with torch.inference_mode():
        used.eval()(x[0]), used(x), used.dequantize()
    torch.save(used.state_dict(), io.BytesIO())
    assert_same_state(snapshot(used), snapshot(fresh))
    x.requires_grad_()
    grads = [torch.autograd.grad(layer.train()(x).square().sum(), (x, layer.bias)) for layer in (used, fresh)]
    assert_same_state(*grads)


@pytest.mark.parametrize("target", ["fresh", "meta", "emptied", "used"])
@pytest.mark.parametrize("recipe", [Recipe(4, 64), Recipe(4, 64, "coded", True, torch.float32)], ids=str)
def test_load_state_dict_gives_the_new_results(target, recipe, device):
    source, dense = known_layer(device, recipe, seed=1, bias=True)
    x = random_input(2, 128).to(device)
    if target == "used":
        layer, _ = known_layer(device, Recipe(4, 64, "symmetric", True), bias=True)
        layer(x)
    else:
        layer = QuantLinear(
            128, 256, config=QuantConfig(4, 64), device=device if target == "fresh" else "meta"
        )
    if target == "emptied":
        layer.to_empty(device=device)
    nn.Sequential(layer).load_state_dict(nn.Sequential(source).state_dict(), assign=target == "meta")
    assert_matches(layer(x), x.cpu().double() @ dense.T + source.bias.cpu())
    assert_same_state(snapshot(layer), snapshot(source))


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_every_format_survives_saving(recipe):
    source, _ = known_layer("cpu", recipe, 32, 200)
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    layer = QuantLinear(200, 32, False, source.format)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(layer.dequantize(), source.dequantize())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda state: state.update(known_layer("cpu", Recipe(4, 64, "nf4"))[0].state_dict()),
            "codebook=nf4.*codebook=int",
        ),
        (
            lambda state: state.update(known_layer("cpu", Recipe(4, 32))[0].state_dict()),
            "group_size=32.*group_size=64",
        ),
        (
            lambda state: state.update(known_layer("cpu", inputs=120)[0].state_dict()),
            "in_features=120.*in_features=128",
        ),
        (lambda state: state.pop("record"), "without their format record"),
        (lambda state: state.pop("scales"), "lacks scales"),
        (lambda state: state["record"][0].add_(1), "format version 2.*upgrade"),
        (lambda state: state["scales"][3, 1].fill_(0x7E00), r"scales holds nan at \[3, 1\]"),
        (lambda state: state.update(scales=state["scales"].view(torch.float16)), "scales must be .*int16"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(damage, message):
    layer, _ = known_layer("cpu")
    before, state = snapshot(layer), snapshot(known_layer("cpu", seed=1)[0])
    damage(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_same_state(snapshot(layer), before)


def test_a_dense_state_is_refused():
    with pytest.raises(RuntimeError, match="from_linear"):
        QuantLinear(128, 8).load_state_dict(nn.Linear(128, 8).state_dict(), strict=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_outlive_the_original(duplicate, device):
    layer, _ = known_layer(device, Recipe(2, 16, act_order=True), bias=True)
    x = random_input(2, 128).to(device)
    expected, twin = layer(x), duplicate(layer)
    layer.qweight.zero_()
    del layer
    assert torch.equal(twin(x), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.5)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5), "use_buffers": True},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},  # a GPU's default
    ],
    ids=["swa", "ema", "ema with buffers", "swa in lists"],
)
def test_averaging_a_model_averages_its_floats_alone(options):
    layer, _ = known_layer("cpu", Recipe(4, 64, "coded", True, torch.float32), bias=True)
    model = nn.Sequential(layer)
    averaged = copy.deepcopy(swa_utils.AveragedModel(model, **options))
    expected = snapshot(model) | {"0.bias": torch.full((256,), 2.0)}
    for value in (1.0, 3.0):
        layer.bias.data.fill_(value)
        averaged.update_parameters(model)
    assert_same_state(snapshot(averaged.module), expected)
    assert_same_state(snapshot(model), expected | {"0.bias": layer.bias.data})


def test_a_new_layer_is_all_zeros(device):
    for config in (
        QuantConfig(),
        QuantConfig(codebook="nf4"),
        QuantConfig(3, 100),
        QuantConfig(2, -1, symmetric=True),
    ):
        layer = QuantLinear(300, 7, config=config, device=device)
        assert not layer(random_input(2, 300, dtype=torch.bfloat16).to(device)).any()


def test_weight_reads_as_the_dense_matrix():
    layer, dense = known_layer("cpu")
    assert isinstance(layer, nn.Linear)
    assert_matches(nn.functional.linear(torch.eye(128), layer.weight).T, dense)
    assert_matches(layer.weight.data.T[3].clone(), dense[:, 3])
    assert_matches(torch.from_numpy(layer.weight.detach().numpy()), dense)
    layer.weight = layer.weight


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: layer.weight.share_memory_(),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: torch.ones(256, 128, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.zeros(256, 128)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(256, 128))),
        lambda layer: setattr(layer, "weight", known_layer("cpu", seed=1)[0].weight),
    ],
)
def test_writes_to_weight_are_refused(write):
    with pytest.raises(RuntimeError, match="cannot be written"):
        write(known_layer("cpu")[0])


def test_inference_mode_leaves_the_layer_and_its_weight_usable():
    layer, dense = known_layer("cpu")
    weight = layer.weight
    with torch.inference_mode():
        layer.cpu().float()
        assert_matches(weight[:2].clone(), dense[:2])
        assert_matches(layer.weight.half().mul_(2), 2 * dense)
    layer.load_state_dict(snapshot(layer))
    assert_matches(safetensors.torch.load(safetensors.torch.save({"w": weight.contiguous()}))["w"], dense)

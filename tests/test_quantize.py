"""`quantize` and `explain` on models that are in memory."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

import quantlinear as ql
from tests.models import assert_same_state, dense_twin, logits, packed_layers, relative_error, tiny_model

CONFIG = ql.QuantConfig(4, 32)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 64, bias=False), nn.Linear(64, 10))


def test_a_plain_module_is_quantized_in_place():
    model, x = mlp(), torch.randn(3, 40)
    expected = [ql.QuantLinear.from_linear(m, CONFIG) if isinstance(m, nn.Linear) else m for m in model]
    bias = model[0].bias
    assert ql.quantize(model, CONFIG) is model
    assert list(packed_layers(model)) == ["0", "2", "3"]
    assert torch.equal(model(x), nn.Sequential(*expected)(x))
    assert model[0].bias is bias


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gemma", "gpt2", "gpt_neox", "falcon", "phi3"])
def test_transformers_models_keep_their_head_and_their_function(model_type):
    model = tiny_model(model_type)
    before, head = logits(model), model.get_output_embeddings()
    ql.quantize(model, ql.QuantConfig(8, 32))
    assert model.get_output_embeddings() is head
    assert [layer.name for layer in ql.explain(model).layers if not layer.packed] in (
        ["lm_head"],
        ["embed_out"],
    )
    assert 0 < relative_error(logits(model), before) < 0.03
    assert relative_error(logits(model), logits(dense_twin(model))) < 1e-4


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_refused_layer_is_named_and_nothing_changes(value):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[5, 7] = value
    modules = list(model.modules())
    with pytest.raises(ValueError, match=rf"model\.layers\.1\.mlp\.up_proj: .*{value} at \[5, 7\]"):
        ql.quantize(model, CONFIG)
    assert list(model.modules()) == modules
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("skip", "left"),
    [("down_proj", 11), ("layers.1", 7), ("model.layers.1.mlp.up_proj", 1), ("layers.*.[qk]_proj", 22)],
)
def test_skip_matches_whole_parts_of_names(skip, left):
    model = ql.quantize(tiny_model(num_hidden_layers=11), ql.QuantConfig(skip=[skip, "lm_head"]))
    assert len(packed_layers(model)) == 77 - left


def test_a_second_call_takes_what_the_first_skipped():
    model = ql.quantize(tiny_model(), ql.QuantConfig(2, 16, skip="mlp"))
    ql.quantize(model, CONFIG)
    assert {("mlp" in name, layer.format.bits) for name, layer in packed_layers(model).items()} == {
        (True, 4),
        (False, 2),
    }
    with pytest.raises(ValueError, match="no float linear layer left"):
        ql.quantize(model, CONFIG)


def test_calls_that_would_do_nothing_are_refused():
    with pytest.raises(ValueError, match="skip names 'proj'"):
        ql.quantize(tiny_model(), ql.QuantConfig(skip=["proj"]))
    with pytest.raises(ValueError, match="from_linear"):
        ql.quantize(nn.Linear(8, 8), CONFIG)
    with pytest.raises(TypeError, match="QuantConfig"):
        ql.quantize(mlp(), {"bits": 4})
    with pytest.raises(ValueError, match=r"0: .*meta device"):
        ql.quantize(mlp().to("meta"), CONFIG)


def test_tied_weights_stay_tied_and_a_reused_layer_stays_one():
    reused = nn.Linear(32, 32)
    model = nn.Sequential(nn.Embedding(50, 32), reused, reused, nn.Linear(32, 50))
    model[3].weight = model[0].weight
    ql.quantize(model, CONFIG)
    assert isinstance(model[1], ql.QuantLinear) and model[1] is model[2]
    assert model[3].weight is model[0].weight


def test_layers_with_other_maths_are_left_alone():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    assert list(packed_layers(ql.quantize(nn.Sequential(Doubling(32, 32), normed, nn.Linear(32, 8))))) == [
        "2"
    ]


def test_modules_that_read_the_weight_directly_are_right():
    torch.manual_seed(0)
    block, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    ql.quantize(block, CONFIG)
    assert list(packed_layers(block)) == ["linear1", "linear2"]
    with torch.no_grad():
        assert relative_error(block(x), dense_twin(block)(x)) < 1e-5
    mamba = ql.quantize(tiny_model("mamba"), CONFIG)
    assert relative_error(logits(mamba), logits(dense_twin(mamba))) < 1e-4


def test_hooks_and_mode_carry_over():
    model, seen = mlp().eval(), []
    handle = model[2].register_forward_hook(lambda module, args, output: seen.append(module))
    ql.quantize(model, CONFIG)(torch.randn(40))
    handle.remove()
    model(torch.randn(40))
    assert seen == [model[2]] and not model[2].training


def test_adapters_stay_in_floating_point():
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["q_proj"]))
    names = packed_layers(ql.quantize(model, CONFIG))
    assert len(names) == 14 and not any("lora" in name for name in names)


def test_stacked_experts_are_reported():
    with pytest.warns(UserWarning, match=r"\d+% of the weights stay in floating point"):
        ql.quantize(tiny_model("mixtral"), CONFIG)


def test_a_quantized_model_can_be_cast_copied_and_pickled():
    model = ql.quantize(tiny_model(), CONFIG)
    assert_same_state(pickle.loads(pickle.dumps(model)), model)
    half = copy.deepcopy(model).half()
    assert half.dtype == torch.float16 and relative_error(logits(half), logits(model)) < 0.01


def test_explain_gives_format_size_and_kernel():
    model = ql.quantize(mlp(), ql.QuantConfig(4, 32, skip="3"))
    explanation = ql.explain(model)
    kernel = ql.kernels.describe(model[2].packed, torch.float32)
    assert explanation.layers[1][:7] == ("2", 64, 64, True, "int4 g32 zero-point", 4.75, kernel)
    assert explanation.layers[2][:7] == ("3", 64, 10, False, "float32", 32, "torch")
    assert explanation.weight_bytes == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert f"2 64 x 64 int4 g32 zero-point 4.75 {kernel}" in " ".join(explanation.split())
    assert "2 of 3 linear layers are packed" in explanation

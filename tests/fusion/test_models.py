"""Fused transformers models give the unfused results, in fewer calls, and stay the same modules."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch

import quantlinear as ql
from quantlinear.ops import Activation
from tests.adapters import (
    FUSED_CALLS,
    UNFUSED_CALLS,
    KernelCalls,
    adapted,
    assert_as_dense,
    assert_close,
    calls_of,
    quantized,
)
from tests.models import IDS, assert_same_state, logits, tiny_model
from tests.oracle import Recipe, random_weight


def fusion_of(model, suffix):
    return next(layer.fusion for layer in ql.explain(model).layers if layer.name.endswith(suffix))


@pytest.mark.parametrize(
    ("model_type", "activation"),
    [
        *((name, Activation.SILU) for name in ("llama", "mistral", "qwen2", "qwen3", "olmo2", "granite")),
        *((name, Activation.GELU_TANH) for name in ("gemma", "gemma2", "gemma3_text")),
    ],
)
def test_a_block_makes_four_calls(model_type, activation):
    model = quantized(model_type)
    expected = logits(model)
    assert ql.fuse(model) is model
    calls = calls_of(model)
    assert calls.weights == FUSED_CALLS and calls.activations[2] == activation
    assert_close(logits(model), expected)
    assert calls_of(ql.unfuse(model)).weights == UNFUSED_CALLS
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64},
        {"head_dim": 24, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ],
)
def test_unequal_widths_and_some_biases(device, sizes):
    model = ql.fuse(quantized(config=ql.QuantConfig(4, 128), num_hidden_layers=1, **sizes)).to(device)
    model.model.layers[0].self_attn.k_proj.bias = model.model.layers[0].mlp.up_proj.bias = None
    assert calls_of(model).weights == FUSED_CALLS[:4]
    assert_as_dense(model)


def test_a_group_may_mix_formats_and_float_layers(device):
    model = quantized(config=ql.QuantConfig(4, 32, skip=["model.layers.1.self_attn.k_proj"]))
    block = model.model.layers[0]
    layers = [*block.self_attn.children(), *block.mlp.children()]
    recipes = [Recipe(4, 16, act_order=True), Recipe(2, 32, act_order=True), Recipe(8, 64), Recipe(3, 32)]
    for seed, (layer, recipe) in enumerate(
        zip(layers, [*recipes, Recipe(4, 64, "nf4"), Recipe(2, 16)], strict=False)
    ):
        layer.set_packed(random_weight(recipe, layer.out_features, layer.in_features, seed)[0])
    assert calls_of(ql.fuse(model.to(device))).weights == [3, 1, 2, 1, 2, 1, 2, 1]
    assert_as_dense(model)
    assert fusion_of(model, "1.self_attn.v_proj") == "fused q_proj+v_proj"
    assert fusion_of(model, "1.self_attn.k_proj") == ""
    assert fusion_of(model, "o_proj").startswith("alone: no other")


def test_names_classes_and_tensors_stay():
    def outline(model):
        modules = [(name, type(module).__name__, id(module)) for name, module in model.named_modules()]
        return modules, {key: value.data_ptr() for key, value in model.state_dict().items()}, repr(model)

    model = quantized()
    before, classes = outline(model), [type(module) for module in model.modules()]
    assert outline(ql.fuse(ql.fuse(model))) == before
    assert all(map(isinstance, model.modules(), classes))
    assert [type(module) for module in ql.unfuse(model).modules()] == classes
    assert fusion_of(model, "q_proj") == "unfused: ql.fuse has not been called"


def test_load_fuses_unless_told_not_to(tmp_path):
    tiny_model().save_pretrained(tmp_path / "float")
    model = ql.load(tmp_path / "float", ql.QuantConfig(4, 32))
    assert calls_of(model).weights == FUSED_CALLS
    model.save_pretrained(tmp_path / "packed")
    unfused = ql.load(tmp_path / "packed", fuse=False)
    assert calls_of(unfused).weights == UNFUSED_CALLS
    assert_same_state(unfused, model)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_left_padded_prompts_match_single_runs(attention):
    model = ql.fuse(adapted(quantized(eos_token_id=None, pad_token_id=0)))
    model.set_attn_implementation(attention)
    prompts = [IDS.flatten()[:length] for length in (3, 9, 17)]
    batch = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    together = torch.stack(model.generate(batch, attention_mask=batch != 0, **options).logits, 1)
    for row, prompt in enumerate(prompts):
        assert_close(together[row], torch.cat(model.generate(prompt[None], **options).logits))


@torch.no_grad()
def test_every_way_to_decode_matches_unfused():
    def decode(model):
        results = [logits(model)]
        for options in ({}, {}, {"num_beams": 3}, {"cache_implementation": "static"}):
            results.append(model.generate(IDS, max_new_tokens=5, **options))
        first = model(IDS[:, :7], use_cache=True)
        key = "cache" if "cache" in first else "past_key_values"
        return [*results, model(IDS[:, 7:], **{key: first[key]}).logits]

    model = adapted(quantized(eos_token_id=None))
    expected = decode(model)
    torch.testing.assert_close(decode(ql.fuse(model)), expected, rtol=1e-4, atol=1e-5)
    assert_close(expected[-1], expected[0][:, 7:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_outlives_the_original(duplicate):
    model = ql.fuse(adapted(quantized()))
    expected, twin = logits(model), duplicate(model)
    randomized = model.base_model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight
    randomized.data.zero_()
    original = weakref.ref(randomized)
    del model, randomized
    gc.collect()
    assert original() is None
    assert torch.equal(logits(twin), expected) and calls_of(twin).loras == FUSED_CALLS


def test_fusion_makes_no_reference_cycle():
    model = ql.fuse(quantized())
    logits(model)
    gc.disable()
    try:
        attention = weakref.ref(model.model.layers[0].self_attn)
        del model.model.layers[0]
        assert attention() is None
    finally:
        gc.enable()


def test_moving_a_used_model_frees_its_weights():
    model = ql.fuse(quantized())
    logits(model)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.qweight)
    model.to("meta")
    assert weight() is None


def test_threads_share_a_model():
    model = ql.fuse(adapted(quantized()))
    inputs = [IDS.roll(shift, 1) for shift in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: logits(model, ids), inputs))
    assert all(torch.equal(result, logits(model, ids)) for result, ids in zip(results, inputs, strict=True))


def test_new_weights_and_casts_take_effect():
    model, other = ql.fuse(quantized()), quantized(seed=1)
    logits(model)
    model.load_state_dict(other.state_dict(), assign=True)
    assert_close(logits(model), logits(other))
    assert_close(logits(model.half()), logits(other.float()), 5e-3)
    with torch.inference_mode(), KernelCalls() as calls:
        model(IDS)
    assert calls.weights == FUSED_CALLS


def test_an_offloaded_model_runs_unfused():
    model = ql.fuse(quantized())
    expected = logits(model)
    accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=True)
    with torch.no_grad():
        assert_close(model(IDS).logits, expected)
    assert "offloaded" in fusion_of(model, "q_proj")


def test_accelerates_device_hooks_keep_the_groups():
    model = quantized()
    expected = logits(model)
    accelerate.hooks.attach_execution_device_hook(model, torch.device("cpu"))
    assert calls_of(ql.fuse(model)).weights == FUSED_CALLS
    assert_close(logits(model), expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert calls_of(model).activations[2] == Activation.SILU
    assert calls_of(ql.unfuse(model)).weights == UNFUSED_CALLS


def test_fuse_wants_a_module():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got str"):
        ql.fuse("model")

"""`inject_lora` and PEFT's own calls give what PEFT gives on the dequantized model."""

import copy

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from torch import nn

import quantlinear as ql
from quantlinear.cli import main
from tests.adapters import (
    FUSED_CALLS,
    UNFUSED_CALLS,
    adapted,
    assert_as_dense,
    assert_close,
    calls_of,
    quantized,
    randomize,
    save_adapter,
)
from tests.models import IDS, assert_same_state, dense_twin, edited, logits, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")

# Each kind of adapter, and the LoRAs in each call of one fused block.
KINDS = {
    "all": ({}, [3, 1, 2, 1]),
    "ranks": ({"use_rslora": True, "rank_pattern": {"k_proj": 1, "up_proj": 33}}, [3, 1, 2, 1]),
    "q and v": ({"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.05}, [2, 0, 0, 0]),
    "gate": ({"target_modules": ["gate_proj"], "alpha_pattern": {"0.mlp.gate_proj": 64}}, [0, 0, 1, 0]),
    "bias": ({"target_modules": ["q_proj", "k_proj", "v_proj"], "lora_bias": True}, [3, 0, 0, 0]),
    "dora": ({"target_modules": ["q_proj", "up_proj", "down_proj"], "use_dora": True}, [0, 0, 0, 0]),
    "embeddings": ({"target_modules": ["embed_tokens", "lm_head", "v_proj"]}, [1, 0, 0, 0]),
    "saved modules": ({"modules_to_save": ["lm_head", "input_layernorm"]}, [3, 1, 2, 1]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_matches_peft_before_and_after_fusing(kind, tmp_path):
    options, loras = KINDS[kind]
    expected = save_adapter(tmp_path, "qwen2", **options)
    model = ql.inject_lora(quantized("qwen2"), tmp_path)
    assert calls_of(model).weights == UNFUSED_CALLS
    assert_close(logits(model), expected)
    for fused in (ql.fuse(model), ql.inject_lora(ql.fuse(quantized("qwen2")), tmp_path)):
        assert_close(logits(fused), expected)
        calls = calls_of(fused)
        assert (calls.weights, calls.loras) == (FUSED_CALLS, loras * 2)


def test_plain_peft_is_fast_on_a_fused_model(device, tmp_path):
    expected = save_adapter(tmp_path)
    model = peft.PeftModel.from_pretrained(ql.fuse(quantized()), tmp_path).to(device)
    assert_close(logits(model), expected)
    assert calls_of(model).loras == FUSED_CALLS
    assert "fused gate_proj+up_proj with silu; LoRA in the kernel" in ql.explain(model)


def test_layers_without_a_group_take_their_adapter_too():
    model = ql.fuse(adapted(quantized("phi3"), target_modules="all-linear"))
    assert calls_of(model).loras == [1] * 8
    assert_as_dense(model)
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))
    assert calls_of(ql.unfuse(model)).loras == [0] * 8


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_float32_adapters_on_a_16_bit_model(dtype, bound, tmp_path):
    expected = save_adapter(tmp_path)
    model = ql.inject_lora(ql.fuse(quantized().to(dtype)), tmp_path)
    assert {p.dtype for name, p in model.named_parameters() if "lora_" in name} == {torch.float32}
    assert_close(logits(model), expected, bound)


def test_switching_combining_and_removing(tmp_path):
    first = save_adapter(tmp_path / "a")
    second = save_adapter(tmp_path / "b", seed=2, r=7, target_modules=["k_proj", "up_proj", "o_proj"])
    model = ql.fuse(quantized())
    base = logits(model)
    model = ql.inject_lora(model, tmp_path / "a", name="first")
    assert ql.inject_lora(model, tmp_path / "b", name="second") is model
    assert_close(logits(model), second)
    model.set_adapter("first")
    assert_close(logits(model), first)
    with model.disable_adapter():
        assert torch.equal(logits(model), base)
    with torch.no_grad():
        mixed = model(IDS, adapter_names=["second", "__base__"]).logits
    assert_close(mixed, torch.stack([second[0], base[1]]))

    model.base_model.set_adapter(["first", "second"])
    both = logits(model)
    assert_as_dense(model)
    assert calls_of(model).loras == FUSED_CALLS
    model.add_weighted_adapter(["first", "second"], [1.0, 1.0], "sum", combination_type="cat")
    model.set_adapter("sum")
    assert_close(logits(model), both)

    model.set_adapter("second")
    model.delete_adapter("first")
    model = ql.inject_lora(model, tmp_path / "b", name="first")
    assert_close(logits(model), second)
    assert torch.equal(logits(model.unload()), base)


def test_no_factor_or_scale_is_stale():
    model = ql.fuse(adapted(quantized()))
    layer = model.base_model.model.model.layers[1].mlp.up_proj
    changes = [
        lambda: randomize(model, seed=2),
        lambda: layer.lora_A["default"].weight.data.mul_(3),
        lambda: setattr(layer.lora_B["default"], "weight", nn.Parameter(torch.ones(96, 4))),
        lambda: layer.lora_A.update({"default": nn.Linear(64, 4, bias=False)}),
        lambda: setattr(layer.lora_A["default"], "bias", nn.Parameter(torch.ones(4))),
        lambda: setattr(layer.lora_A["default"], "bias", None),
        lambda: layer.set_scale("default", 0.1),
        lambda: setattr(layer, "scaling", {"default": 3.0}),
        lambda: layer.base_layer.reset_parameters(),
        lambda: layer.set_adapter([]),
        lambda: layer.active_adapters.append("default"),
        lambda: layer.enable_adapters(False),
    ]
    for change in changes:
        before = logits(model)
        change()
        assert not torch.allclose(logits(model), before)
        assert_as_dense(model)
    with rescale_adapter_scale(model, 2):
        assert_as_dense(model)


def test_dropout_follows_the_training_mode():
    model = ql.fuse(adapted(quantized(), lora_dropout=0.5))
    expected = logits(model)
    assert not torch.allclose(logits(model.train()), expected)
    assert torch.equal(logits(model.eval()), expected)


@pytest.fixture
def adapter(tmp_path):
    save_adapter(tmp_path)
    return tmp_path


KEY = "base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FAULTS = [
    (CONFIG, {"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
    (CONFIG, {"init_lora_weights": "loftq"}, "LoftQ"),
    (CONFIG, {"init_lora_weights": "OLoRA"}, "OLoRA"),
    (CONFIG, {"kasa_config": {}}, "KaSA"),
    (CONFIG, {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    (CONFIG, {"use_qalora": True}, "QA-LoRA"),
    (CONFIG, {"peft_type": "IA3"}, "peft_type 'IA3'"),
    (CONFIG, {"use_newer_maths": True}, "sets use_newer_maths"),
    (CONFIG, {"target_modules": ["c_attn"]}, "c_attn.* not found"),
    (CONFIG, {"target_modules": ["q_proj"]}, "unexpected adapter keys"),
    (CONFIG, {"modules_to_save": ["lm_head"]}, "lacks the tensor.*lm_head"),
    (CONFIG, {"r": 5}, "size mismatch"),
    (WEIGHTS, {KEY: None}, "missing adapter keys.*up_proj"),
    (WEIGHTS, {KEY.replace(".1.", ".2."): torch.ones(4, 64)}, r"unexpected adapter keys.*layers\.2"),
    (WEIGHTS, {KEY: torch.full((4, 64), torch.nan)}, "up_proj.lora_A.weight holds NaN"),
    (WEIGHTS, {KEY: None, "base_model.model.model.norm.weight": torch.zeros(64)}, "missing adapter keys"),
]


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize(("file", "change", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_refused_adapter_leaves_the_model_as_it_was(adapter, has_adapter, file, change, message):
    model = ql.fuse(adapted(quantized()) if has_adapter else quantized())
    before, original = copy.deepcopy(model), (adapter / file).read_bytes()
    with edited(adapter / file) as content:
        for key, value in change.items():
            content.pop(key) if value is None else content.update({key: value})
    with pytest.raises(ValueError, match=message):
        ql.inject_lora(model, adapter, name="new")
    assert_same_state(model, before)
    assert torch.equal(logits(model), logits(before))
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    (adapter / file).write_bytes(original)
    assert_as_dense(ql.inject_lora(model, adapter, name="new"))


def test_files_that_are_not_an_adapter(adapter):
    with pytest.raises(ValueError, match="already has an adapter named 'default'"):
        ql.inject_lora(ql.inject_lora(quantized(), adapter), adapter)
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot load the adapter"):
        ql.inject_lora(quantized(), adapter)
    for file in (WEIGHTS, CONFIG):
        (adapter / file).unlink()
        with pytest.raises(FileNotFoundError, match=f"has no {file}"):
            ql.inject_lora(quantized(), adapter)
    with pytest.raises(FileNotFoundError, match="neither a folder nor"):
        ql.inject_lora(quantized(), adapter / "absent")


def test_a_config_from_a_windows_editor_or_a_newer_peft(adapter):
    expected = logits(ql.inject_lora(quantized(), adapter))
    with edited(adapter / CONFIG) as content:
        content["unset_newer_option"] = None
    text = (adapter / CONFIG).read_text().replace(",", ",\r\n")
    (adapter / CONFIG).write_bytes(text.encode("utf-8-sig"))
    assert torch.equal(logits(ql.inject_lora(quantized(), adapter)), expected)


def test_an_adapter_that_replaces_base_tensors(tmp_path):
    source = adapted(dense_twin(quantized("qwen2")), bias="lora_only")
    source.base_model.model.model.layers[0].self_attn.v_proj.bias.data += 1
    source.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="does not bring them back"):
        assert_close(logits(ql.inject_lora(ql.fuse(quantized("qwen2")), tmp_path)), logits(source))
    model = adapted(quantized("qwen2"))
    before = logits(model)
    with pytest.raises(ValueError, match="would change the adapter 'default'"):
        ql.inject_lora(model, tmp_path, name="second")
    assert torch.equal(logits(model), before)


def test_the_generate_command_takes_an_adapter(adapter, capsys):
    tiny_model(eos_token_id=None).save_pretrained(adapter / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(adapter / "base")
    command = ["generate", str(adapter / "base"), "--group-size=32", "--prompt=Hi", "--max-new-tokens=12"]
    assert main([*command, "--device=cpu", f"--lora={adapter}"]) == 0
    ids, base = torch.tensor([tokenizer("Hi").input_ids]), quantized(eos_token_id=None)
    models = base, peft.PeftModel.from_pretrained(dense_twin(base), adapter)
    plain, expected = (model.generate(ids, max_new_tokens=12)[0, 2:] for model in models)
    assert not torch.equal(plain, expected)
    assert capsys.readouterr().out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"

"""Saving adapters beside their base, and merging them without losing the fine-tune."""

import copy
import json
import weakref

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import quantlinear as ql
from quantlinear.cli import main
from quantlinear.lora import updates
from tests.adapters import (
    FUSED_CALLS,
    adapted,
    assert_close,
    calls_of,
    lora_config,
    quantized,
    randomize,
    save_adapter,
)
from tests.models import (
    assert_same_state,
    dense_twin,
    edited,
    logits,
    packed_layers,
    relative_error,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
NF4 = ql.QuantConfig(4, 64, "nf4")


def tuned(std=0.05, model=None, **options):
    model = ql.prepare_for_training(model or quantized(), lora_config(**options), checkpointing=False)
    return randomize(model, std=std).eval()


def read_dense(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


KINDS = {
    "plain": ("llama", {"use_rslora": True, "rank_pattern": {"up_proj": 9}}),
    "dora": ("llama", {"use_dora": True}),
    "bias": ("qwen2", {"lora_bias": True, "target_modules": ["q_proj", "k_proj"]}),
    "tied embedding": ("gemma", {"target_modules": ["embed_tokens", "v_proj"]}),
    "tied head": ("gemma", {"target_modules": ["lm_head", "v_proj"]}),
    "saved modules": ("gemma", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tokens": ("gemma", {"trainable_token_indices": list(range(40))}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_merges_and_saves_beside_its_base(kind, tmp_path, capsys):
    model_type, options = KINDS[kind]
    model = tuned(model=quantized(model_type), **options)
    before, expected = copy.deepcopy(model), logits(model)
    report = ql.export(model, tmp_path / "dense", format="dense")
    assert report.written_as == "float32" and report.relative_error == 0 and report.tensors
    assert str(report) in capsys.readouterr().err
    assert {t.dtype for t in load_file(tmp_path / "dense/model.safetensors").values()} == {torch.float32}
    assert_close(logits(read_dense(tmp_path / "dense")), expected)
    model.save_pretrained(tmp_path / "both")
    assert torch.equal(logits(ql.load(tmp_path / "both")), expected)
    assert_same_state(model, before)
    assert torch.equal(logits(model), expected) and model.config.to_dict() == before.config.to_dict()


def test_several_adapters_reload_and_merge_as_they_are_active(tmp_path):
    model = tuned()
    for seed, name in enumerate(("second", "third"), 2):
        model.add_adapter(name, lora_config(r=seed))
        randomize(model, name, seed)
    model.base_model.set_adapter(["third", "default"])
    model.eval().save_pretrained(tmp_path / "both")
    loaded = ql.load(tmp_path / "both")
    assert_same_state(loaded, model)
    assert torch.equal(logits(loaded), logits(model)) and calls_of(loaded).loras == FUSED_CALLS
    ql.export(model, tmp_path / "merged", format="dense")
    assert_close(logits(read_dense(tmp_path / "merged")), logits(model))
    with model.disable_adapter():
        assert "no active adapter" in str(ql.export(model, tmp_path / "base", format="dense"))
        assert_close(logits(read_dense(tmp_path / "base")), logits(model))


@pytest.mark.parametrize("format", ["gptq", "quantlinear"])
def test_packed_exports_keep_the_adapter_beside(format, tmp_path):
    model = adapted(quantized())
    assert ql.export(model, tmp_path, format=format) is None
    assert_close(logits(ql.load(tmp_path)), logits(model))
    assert_close(logits(peft.PeftModel.from_pretrained(dense_twin(quantized()), tmp_path)), logits(model))


def test_an_adapter_alone_finds_its_base_and_overwrites_no_model(tmp_path):
    tiny_model().save_pretrained(tmp_path / "float")
    weights = (tmp_path / "float/model.safetensors").read_bytes()
    model = tuned(model=ql.load(tmp_path / "float", NF4))
    model.save_pretrained(tmp_path / "adapter", base=False)
    assert not (tmp_path / "adapter/config.json").exists()
    assert torch.equal(logits(ql.load(tmp_path / "adapter")), logits(model))
    with pytest.warns(UserWarning, match="holds another model"):
        model.save_pretrained(tmp_path / "float")
    assert torch.equal(logits(ql.load(tmp_path / "float", NF4)), logits(model))
    with pytest.raises(FileExistsError, match="saving would destroy it"):
        model.save_pretrained(tmp_path / "float", base=True)
    assert (tmp_path / "float/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("target", ["alone", "base"])
def test_named_adapters_saved_alone_reload_as_they_were_active(target, tmp_path):
    quantized().save_pretrained(tmp_path / "base")
    model = ql.load(tmp_path / "base")
    for seed, name in enumerate(("chat", "code", "default")):
        model = randomize(ql.prepare_for_training(model, lora_config(), name), name, seed).eval()
        model.save_pretrained(tmp_path / target, base=False)
        assert torch.equal(logits(ql.load(tmp_path / target)), logits(model))
    model.save_pretrained(tmp_path / target, base=False, selected_adapters=["code"])
    model.set_adapter("code")
    loaded = ql.load(tmp_path / target)
    assert list(loaded.peft_config) == ["code"] and torch.equal(logits(loaded), logits(model))


def test_publishing_sends_named_adapters_with_their_list_and_no_base(tmp_path, monkeypatch):
    quantized().save_pretrained(tmp_path / "base")
    model = randomize(ql.prepare_for_training(ql.load(tmp_path / "base"), lora_config(), "chat"), "chat")
    # transformers saves to a folder and uploads that.
    monkeypatch.setattr(
        peft.PeftModel, "push_to_hub", lambda self, name: self.save_pretrained(tmp_path / name)
    )
    model.push_to_hub("sent")
    assert not (tmp_path / "sent/model.safetensors").exists()
    assert torch.equal(logits(ql.load(tmp_path / "sent")), logits(model.eval()))


def test_a_saved_adapter_names_the_base_that_it_is_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quantized().save_pretrained("base")
    save_adapter("old")
    with edited(tmp_path / "old/adapter_config.json") as config:
        config.update(base_model_name_or_path=str(tmp_path / "gone"), revision="old-branch")
    model = ql.inject_lora(ql.load("base"), "old")
    model.save_pretrained("new", base=False)
    monkeypatch.chdir(tmp_path / "old")
    assert torch.equal(logits(ql.load(tmp_path / "new")), logits(model))
    assert peft.PeftConfig.from_pretrained(tmp_path / "new").revision is None
    model.config._commit_hash = "a" * 40  # as after a load from the hub
    model.save_pretrained(tmp_path / "pinned", base=False, save_embedding_layers=False)
    assert peft.PeftConfig.from_pretrained(tmp_path / "pinned").revision == "a" * 40


def test_the_inner_model_is_not_saved_with_wrappers_in_it(tmp_path):
    with pytest.raises(ValueError, match="save the PEFT model"):
        tuned().get_base_model().save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_bad_list_of_adapters_is_refused(tmp_path):
    tuned().save_pretrained(tmp_path)
    (tmp_path / "quantlinear_adapters_config.json").write_text(
        json.dumps({"adapters": ["../x"], "active": []})
    )
    with pytest.raises(ValueError, match="must list"):
        ql.load(tmp_path)


def test_a_light_fine_tune_survives_by_default_and_the_report_tells_when_not(tmp_path):
    model = tuned(std=0.004)
    base = logits(quantized())
    gain = logits(model) - base
    assert relative_error(logits(model), base) < 0.02

    def lost(name, **options):
        report = ql.export(model, tmp_path / name, **options)
        return report, relative_error(logits(ql.load(tmp_path / name, dtype="float32")) - base, gain)

    for name, dtype in (("default", None), ("auto", "auto")):
        report, error = lost(name, format="dense", dtype=dtype)
        assert report.written_as == "float32" and error < 1e-2
    for name, options in {
        "bfloat16": {"format": "dense", "dtype": torch.bfloat16},
        "4-bit nf4": {"format": "quantlinear", "requantize": NF4},
    }.items():
        with pytest.warns(UserWarning, match=f"rounding to {name} left an error"):
            report, error = lost(name, **options)
        assert not report.survived and error / 3 < report.relative_error < error * 3


def test_float16_is_chosen_for_an_update_that_survives_it(tmp_path):
    model = tuned()
    report = ql.export(model, tmp_path, format="dense", dtype="auto")
    key, layer = "model.layers.1.mlp.up_proj.weight", model.base_model.model.model.layers[1].mlp.up_proj
    written, update = (
        load_file(tmp_path / "model.safetensors")[key],
        layer.get_delta_weight("default").detach(),
    )
    assert report.written_as == "float16" and written.dtype == torch.float16 and report.survived
    measured = relative_error(written.double() - layer.base_layer.dequantize(), update)
    assert report.tensors[key] == pytest.approx(measured, rel=1e-2)


def test_merging_holds_one_layer_at_a_time(tmp_path, monkeypatch):
    merged, alive, most = updates._merged, [], []

    def watched(*arguments):
        most.append(sum(reference() is not None for reference in alive))
        pair = merged(*arguments)
        alive.extend(weakref.ref(tensor.untyped_storage()) for tensor in pair)
        return pair

    monkeypatch.setattr(updates, "_merged", watched)
    ql.export(tuned(), tmp_path, format="dense")
    assert most == [0] * 14


@pytest.mark.parametrize("kind", ["plain", "transposed"])
def test_merging_into_the_float_base(kind, tmp_path):
    model_type, options = KINDS[kind]
    model = tuned(model=quantized(model_type, ql.QuantConfig(2, 32)), **options | {"layers_to_transform": 1})
    model.save_pretrained(tmp_path / "adapter", base=False)
    for seed in (0, 1):
        tiny_model(model_type, seed=seed).save_pretrained(tmp_path / f"float{seed}")
    ql.export(model, tmp_path / "merged", format="dense", base=tmp_path / "float0")
    expected = logits(peft.PeftModel.from_pretrained(tiny_model(model_type), tmp_path / "adapter"))
    assert_close(logits(read_dense(tmp_path / "merged")), expected)
    with pytest.raises(ValueError, match="is not this model's float base"):
        ql.export(model, tmp_path / "wrong", format="dense", base=tmp_path / "float1")
    assert not (tmp_path / "wrong").exists()


def test_a_base_whose_norms_were_rescaled_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path / "float")
    model = tuned()
    model.base_model.model.model.layers[0].input_layernorm.weight.data *= 1.2
    with pytest.raises(ValueError, match=r"input_layernorm\.weight is another"):
        ql.export(model, tmp_path / "merged", format="dense", base=tmp_path / "float")


@pytest.mark.parametrize("format", ["gptq", "quantlinear"])
def test_requantizing_a_strong_update(format, tmp_path):
    model = tuned(std=0.1, target_modules=["q_proj", "down_proj", "lm_head"])
    before = copy.deepcopy(model)
    report = ql.export(model, tmp_path, format=format, requantize=ql.QuantConfig(8, 32))
    loaded = ql.load(tmp_path)
    assert report.survived and not isinstance(loaded, peft.PeftModel)
    assert [layer.format.bits for layer in packed_layers(loaded).values()] == [8, 4, 4, 4, 4, 4, 8] * 2
    assert_close(logits(loaded), logits(model), 0.03)
    assert_same_state(model, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "dense", "requantize": NF4}, "requantize takes"),
        ({"format": "gptq", "base": "anything"}, "base is for merging"),
        ({"format": "gptq", "dtype": "auto"}, "dtype is for the dense format"),
        ({"format": "dense"}, "NaN or infinity in model.layers.0.mlp.up_proj.weight"),
    ],
)
def test_a_refused_export_writes_nothing(options, message, tmp_path):
    model = tuned()
    model.base_model.model.model.layers[0].mlp.up_proj.lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=message):
        ql.export(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: adapted(quantized()),
        lambda: adapted(quantized(), use_dora=True),
        lambda: tuned(target_modules=["embed_tokens", "q_proj"]),
    ],
)
def test_pefts_merge_names_the_call_to_use_and_changes_nothing(build, safe_merge):
    model = build()
    before = copy.deepcopy(model)
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(RuntimeError, match=r'quantlinear.export\(model, folder, format="dense"\)'):
            merge(safe_merge=safe_merge)
    assert_same_state(model, before)
    assert torch.equal(logits(model), logits(before))


def test_the_export_command_merges(tmp_path):
    quantized().save_pretrained(tmp_path / "base")
    expected = save_adapter(tmp_path / "adapter")
    command = ["export", str(tmp_path / "base"), str(tmp_path / "out"), "--format=dense"]
    assert main([*command, f"--lora={tmp_path / 'adapter'}"]) == 0
    assert_close(logits(read_dense(tmp_path / "out")), expected)


def test_a_model_saved_over_an_adapted_one_does_not_get_its_adapters(tmp_path):
    tuned().save_pretrained(tmp_path)
    plain = ql.load(tmp_path).unload()
    plain.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="saved over"):
        assert torch.equal(logits(ql.load(tmp_path)), logits(plain))

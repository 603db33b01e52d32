"""Quantizing while a float checkpoint loads, by `ql.load` and by `from_pretrained`."""

import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.modeling_utils import get_total_byte_count

import quantlinear as ql
from quantlinear.hf import pages, quantizer
from tests.models import assert_same_state, edited, logits, packed_layers, relative_error, tiny_model

CONFIG = ql.QuantConfig(4, 32)
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(params=["load", "from_pretrained"])
def load(request):
    if request.param == "load":
        return partial(ql.load, fuse=False)
    return lambda path, config, **kwargs: AutoModelForCausalLM.from_pretrained(
        path, quantization_config=config, **kwargs
    )


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", ql.QuantConfig(2, 16, skip=["layers.0.mlp"])),
        ("qwen2", ql.QuantConfig(4, 64, "nf4")),
        ("gemma", ql.QuantConfig(3, 20, symmetric=True)),
        ("gpt2", ql.QuantConfig(8, -1)),
        ("gpt_neox", CONFIG),
    ],
)
def test_it_equals_quantizing_afterwards(load, tmp_path, model_type, config):
    model = tiny_model(model_type, torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    loaded = load(tmp_path, config)
    assert_same_state(loaded, ql.quantize(model, config))
    assert {type(layer) for layer in packed_layers(loaded).values()} == {ql.QuantLinear}
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.dtype == torch.bfloat16 and not loaded.training
    assert loaded.name_or_path == str(tmp_path)


def test_scales_that_need_float32_get_it(load, folder):
    with edited(folder / "model.safetensors") as tensors:
        tensors[f"{UP}.weight"] *= 1e-6
    layer = load(folder, CONFIG).get_submodule(UP)
    assert layer.format.scale_dtype == torch.float32
    assert relative_error(layer.dequantize(), tensors[f"{UP}.weight"]) < 0.1


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (UP, lambda weight: weight / 0, rf"{UP}: the weight holds -?inf"),
        (UP, lambda weight: weight * torch.nan, rf"{UP}: the weight holds nan"),
        (UP, lambda weight: weight[:80], rf"{UP}.* shape is \[80, 64\].* \[96, 64\]"),
        (UP, None, rf"lacks {UP}\.weight,"),
        ("model.norm", None, r"lacks model\.norm\.weight"),
        ("lm_head", None, r"lacks lm_head\.weight"),
        ("lm_head", lambda weight: weight[:80], r"lm_head\.weight has shape \[80, 64\]"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(load, folder, key, change, message):
    with edited(folder / "model.safetensors") as tensors:
        weight = tensors.pop(f"{key}.weight")
        if change:
            tensors[f"{key}.weight"] = change(weight)
    with pytest.raises(ValueError, match=message):
        load(folder, CONFIG)


def test_a_model_for_another_task_gets_a_new_float_head(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, quantization_config=CONFIG
    )
    assert type(model.score) is torch.nn.Linear and len(packed_layers(model)) == 14


def test_load_without_a_config_keeps_the_model_as_it_is(folder):
    model = ql.load(folder, attn_implementation="eager", rms_norm_eps=1e-3)
    assert_same_state(model, tiny_model())
    assert not hasattr(model.config, "quantization_config")
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 1e-3)


def test_disk_offload(load, folder, tmp_path):
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu"
    )
    device_map |= {"model.layers.1": "disk", "lm_head": "cpu"}
    model = load(folder, CONFIG, device_map=device_map, offload_folder=tmp_path / "offload")
    assert model.get_submodule(UP).qweight.is_meta
    assert torch.equal(logits(model), logits(load(folder, CONFIG)))


def test_transformers_plans_for_the_packed_size():
    model = tiny_model().to("meta")
    method = quantizer.QuantLinearQuantizer(CONFIG, pre_quantized=False)
    method.preprocess_model(model)
    planned = get_total_byte_count(model, dict.fromkeys(model.state_dict(), "gpu"), method)["gpu"]
    assert planned == sum(tensor.nbytes for tensor in ql.quantize(tiny_model(), CONFIG).state_dict().values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_the_float_checkpoint_does_not_stay_resident(load, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_RELEASE_BYTES", 1)
    tiny_model(hidden_size=512, intermediate_size=2048).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    model = load(tmp_path, CONFIG)
    resident = sum(entry.rss for entry in psutil.Process().memory_maps() if entry.path == str(file.resolve()))
    assert resident < file.stat().st_size / 4
    assert logits(model).isfinite().all()


def test_releasing_pages_keeps_changes_to_another_model_of_the_same_file(load, folder, monkeypatch):
    monkeypatch.setattr(pages, "_RELEASE_BYTES", 1)
    other = AutoModelForCausalLM.from_pretrained(folder)
    other.lm_head.weight.data.fill_(3)
    load(folder, CONFIG)
    assert (other.lm_head.weight == 3).all()


def test_import_is_light_and_the_config_registers_itself(folder):
    script = f"""
import sys
import quantlinear as ql
config = ql.QuantConfig()
assert not {{"transformers", "peft", "safetensors", "accelerate"}} & sys.modules.keys()
from transformers import AutoModelForCausalLM
assert "quantlinear.hf" not in sys.modules
model = AutoModelForCausalLM.from_pretrained({str(folder)!r}, quantization_config=config)
assert isinstance(model.get_submodule({UP!r}), ql.QuantLinear)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

"""`save_pretrained`, and the exports for other libraries."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import quantlinear as ql
from quantlinear.cli import main
from quantlinear.formats import writing
from quantlinear.formats.files import StoredTensor
from tests import oracle
from tests.adapters import quantized
from tests.formats import writers
from tests.formats.writers import FOLDERS
from tests.models import (
    IDS,
    assert_same_state,
    dense_twin,
    edited,
    logits,
    packed_layers,
    relative_error,
    tiny_model,
    tiny_tokenizer,
)

UP = "model.layers.1.mlp.up_proj"


def with_recipes(model, recipes):
    for layer, recipe in zip(packed_layers(model).values(), recipes, strict=False):
        layer.set_packed(oracle.random_weight(recipe, layer.out_features, layer.in_features)[0])
    return model


def assert_same_weights(actual, expected):
    expected_layers = packed_layers(expected)
    assert packed_layers(actual).keys() == expected_layers.keys()
    for name, layer in packed_layers(actual).items():
        assert torch.equal(layer.dequantize(torch.float64), expected_layers[name].dequantize(torch.float64))


@pytest.mark.parametrize("load", [ql.load, AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize("fuse", [False, True])
def test_every_format_survives_saving(tmp_path, load, fuse):
    model = with_recipes(quantized("qwen2", num_hidden_layers=3, dtype=torch.bfloat16), oracle.RECIPES)
    if fuse:
        ql.fuse(model)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    loaded = load(tmp_path)
    assert_same_state(loaded, model)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert saved.items() >= {"quant_method": "quantlinear", "format_version": 1, "bits": 4}.items()
    assert loaded.config.quantization_config.to_dict() == saved


@pytest.mark.filterwarnings("ignore:.*stacked experts")
@pytest.mark.parametrize("model_type", ["gemma", "gpt2", "gpt_neox", "mixtral"])
def test_tied_transposed_renamed_and_stacked_weights_survive_saving(tmp_path, model_type):
    tiny_model(model_type).save_pretrained(tmp_path / "float")
    model = ql.load(tmp_path / "float", ql.QuantConfig(4, 32))
    model.save_pretrained(tmp_path)
    loaded = ql.load(tmp_path)
    assert_same_state(loaded, model)
    assert torch.equal(logits(loaded), logits(model))
    ql.export(loaded, tmp_path / "dense", "dense")
    assert (
        relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")), logits(model)) < 1e-5
    )


def test_an_encoder_decoder_survives_saving(tmp_path):
    config = transformers.T5Config(vocab_size=128, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    model = ql.load(tmp_path, ql.QuantConfig(4, 32))
    model.save_pretrained(tmp_path / "saved")
    outputs = [m(IDS, decoder_input_ids=IDS).logits for m in (model, ql.load(tmp_path / "saved"))]
    assert torch.equal(*outputs) and len(packed_layers(model)) == 14


def test_a_model_quantized_in_parts_exports_as_a_packed_one(tmp_path):
    model = tiny_model()
    ql.quantize(model.model.layers[1].mlp)
    model.save_pretrained(tmp_path / "unmarked")
    assert_same_state(ql.load(tmp_path / "unmarked"), model)
    ql.export(model, tmp_path / "marked", "quantlinear")
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path / "marked"), model)


@pytest.mark.parametrize("source", ["float", "shards", "gptq", "no config"])
def test_saving_destroys_no_float_or_foreign_model(tmp_path, source):
    if source == "gptq":
        writers.write_model(tmp_path, writers.every(writers.gptq), {"bits": 4})
        models = [ql.load(tmp_path)]
    else:
        tiny_model().save_pretrained(tmp_path, max_shard_size="30KB" if source == "shards" else "1GB")
        config = ql.QuantConfig(4, 32)
        models = [
            ql.load(tmp_path, config),
            AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config),
            pickle.loads(pickle.dumps(quantized())),
        ]
    if source == "no config":
        (tmp_path / "config.json").unlink()
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for model in (*models, models[0].model):
        with pytest.raises(FileExistsError, match="saving would destroy it"):
            model.save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_packed_model_saves_beside_other_files_and_over_its_own(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    (tmp_path / "training_args.bin").touch()
    quantized().save_pretrained(tmp_path)
    model = ql.load(tmp_path)
    model.save_pretrained(tmp_path)
    assert_same_state(ql.load(tmp_path), quantized())


def test_a_dtype_for_a_packed_format_is_refused_before_loading(tmp_path, capsys):
    assert main(["export", str(tmp_path / "absent"), str(tmp_path / "out"), "--dtype=float16"]) == 1
    assert "dtype is for the dense format: gptq keeps each tensor's own type" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"dtype must be torch\.float32, .* got 'float16'"):
        ql.export(quantized(), tmp_path, "dense", dtype="float16")


@pytest.mark.parametrize("load", [ql.load, AutoModelForCausalLM.from_pretrained])
def test_a_newer_version_or_a_missing_tensor_is_refused(tmp_path, load):
    quantized().save_pretrained(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        del tensors[f"{UP}.scales"]
    with pytest.raises(ValueError, match=f"lacks {UP}.scales"):
        load(tmp_path)
    with edited(tmp_path / "config.json") as config:
        config["quantization_config"]["format_version"] = 2
    with pytest.raises(ValueError, match=r"format version 2 .* upgrade quantlinear"):
        load(tmp_path)


def test_transformers_alone_refuses_a_saved_model_and_loads_a_dense_export(tmp_path):
    model = quantized()
    model.save_pretrained(tmp_path / "packed")
    ql.export(model, tmp_path / "dense", "dense")
    script = """
import sys
sys.modules["quantlinear"] = None
import pytest, torch, transformers
for auto in (transformers.AutoModelForCausalLM, transformers.AutoModel):
    with pytest.raises(RuntimeError, match="mismatched"):
        auto.from_pretrained("packed")
torch.save(transformers.AutoModelForCausalLM.from_pretrained("dense").state_dict(), "state.pt")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    torch.testing.assert_close(
        torch.load(tmp_path / "state.pt"), dense_twin(model).state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", [name for name in FOLDERS if name.startswith(("gptq", "awq", "ct"))])
def test_integer_checkpoints_export_to_gptq_exactly(tmp_path, name):
    model = ql.load(FOLDERS[name])
    ql.export(model, tmp_path, "gptq")
    exported = ql.load(tmp_path)
    assert_same_weights(exported, model)
    assert torch.equal(logits(exported), logits(model))


@pytest.mark.parametrize(("sym", "style", "label"), [(True, "v1", "gptq"), (False, "v2", "gptq_v2")])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_gptq_export_has_the_bytes_of_an_independent_writer(tmp_path, bits, sym, style, label):
    settings = {
        "quant_method": "gptq",
        "checkpoint_format": label,
        "bits": bits,
        "group_size": 64,
        "sym": sym,
    }
    writer = writers.every(writers.gptq, bits=bits, group=64, zero_style=style, sym=sym, shuffled=True)
    writers.write_model(
        tmp_path, writer, settings, tiny_model(hidden_size=160, intermediate_size=96, head_dim=32)
    )
    ql.export(ql.load(tmp_path), tmp_path / "out")
    files = [load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "out")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    written = json.loads((tmp_path / "out" / "quantize_config.json").read_text())
    assert written == settings | {"desc_act": True, "lm_head": False}


def test_the_gptq_export_describes_layers_that_differ(tmp_path):
    model = quantized(config=ql.QuantConfig(4, 16, skip=[UP, "layers.0.mlp.down_proj"]))
    ql.quantize(model, ql.QuantConfig(8, 48, symmetric=True, skip=[UP]))
    ql.export(model, tmp_path, shard_bytes=20_000)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["dynamic"] == {
        r"-:^model\.layers\.1\.mlp\.up_proj$": {},
        r"+:^model\.layers\.0\.mlp\.down_proj$": {
            "bits": 8,
            "group_size": 16,
            "sym": True,
            "desc_act": False,
        },
    }
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    assert_same_weights(ql.load(tmp_path), model)


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (oracle.Recipe(4, 32, "nf4"), "nf4 table"),
        (oracle.Recipe(4, 32, "offset"), "offsets are floats"),
        (oracle.Recipe(2, 16, "coded"), "offsets are floats"),
        (oracle.Recipe(2, 32), "zero point of 4"),
        (oracle.Recipe(4, 8, "symmetric"), "groups of 8"),
        (oracle.Recipe(4, 20, "symmetric"), "groups are uneven"),
    ],
)
def test_what_gptq_cannot_hold_is_refused_and_dense_holds_it(tmp_path, recipe, reason):
    model = with_recipes(quantized(), [recipe])
    with pytest.raises(
        ValueError, match=rf"layers\.0\.self_attn\.q_proj cannot be exported as gptq.*{reason}"
    ):
        ql.export(model, tmp_path / "new" / "out", "gptq")
    assert not list(tmp_path.iterdir())
    ql.export(model, tmp_path / "new" / "out", "dense")
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path / "new" / "out"), dense_twin(model))


@pytest.mark.parametrize("format", ["gptq", "dense"])
def test_a_bias_that_the_architecture_lacks_is_refused(tmp_path, format):
    model = quantized()
    model.get_submodule(UP).bias = torch.nn.Parameter(torch.ones(96))
    with pytest.raises(ValueError, match=rf"{UP}\.bias"):
        ql.export(model, tmp_path, format)


def test_a_dense_export_rounds_only_on_request(tmp_path):
    model = quantized(dtype=torch.bfloat16)
    exact = model.get_submodule(UP).dequantize(torch.float32)
    for dtype in (None, torch.float16):
        ql.export(model, tmp_path / str(dtype), "dense", dtype=dtype)
        dense = AutoModelForCausalLM.from_pretrained(tmp_path / str(dtype))
        assert torch.equal(dense.get_submodule(UP).weight, exact.to(dtype))
    model.lm_head.weight.data[0, 0] = 1e6
    with pytest.raises(ValueError, match=r"lm_head\.weight has values beyond float16"):
        ql.export(model, tmp_path / "overflow", "dense", dtype=torch.float16)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch, exists):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    model = quantized()
    monkeypatch.setattr(type(model.generation_config), "to_json_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ql.export(model, tmp_path if exists else tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_writer_holds_one_tensor_at_a_time(tmp_path):
    alive = []

    def read():
        assert all(storage.expired() for storage in alive)
        tensor = torch.full((3,), len(alive), dtype=torch.bfloat16)
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor

    writing.write_tensors(tmp_path, dict.fromkeys("abc", StoredTensor((3,), torch.bfloat16, read)))
    assert [tensor.tolist() for tensor in load_file(tmp_path / "model.safetensors").values()] == [
        [value] * 3 for value in range(3)
    ]


@pytest.mark.parametrize("format", ["gptq", "dense", "quantlinear"])
def test_the_command_copies_the_tokenizer_and_overwrites_nothing(tmp_path, capsys, format):
    source, target = tmp_path / "source", tmp_path / "target"
    tiny_model().save_pretrained(source)
    tiny_tokenizer("{{ messages }}").save_pretrained(source)
    before = {file: file.read_bytes() for file in source.iterdir()}
    (tmp_path / "link").symlink_to(source)
    for taken in (source, tmp_path / "link", source / "config.json", tmp_path):
        assert main(["export", str(source), str(taken), "--format", format]) == 1
        assert "nothing is overwritten" in capsys.readouterr().err
    assert main(["export", str(source), "--format", format, "--bits", "4", "--output", str(target)]) == 0
    assert {file: file.read_bytes() for file in source.iterdir()} == before
    assert transformers.AutoTokenizer.from_pretrained(target).chat_template == "{{ messages }}"
    assert relative_error(logits(ql.load(target)), logits(ql.load(source, ql.QuantConfig()))) < 1e-5
    assert main(["generate", str(target), "--prompt", "Hi", "--raw", "--max-new-tokens", "2"]) == 0

"""`ql.load` on whole checkpoints: those of the real writers, and generated mixtures and layouts."""

import json
import shutil
import sys
from itertools import cycle

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

import quantlinear as ql
from quantlinear.hf import source
from tests.formats import writers
from tests.formats.writers import FOLDERS, OWN_FOLDERS, every, gptq, write_model
from tests.models import assert_same_state, edited, logits, packed_layers, relative_error, tiny_model

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
UP = "model.layers.1.mlp.up_proj"


def assert_loads_as(folder, expected, bound=1e-5, **kwargs):
    model = ql.load(folder, dtype=torch.float32, **kwargs)
    assert packed_layers(model)
    assert relative_error(logits(model), logits(expected)) < bound
    return model


@pytest.mark.parametrize("name", FOLDERS)
def test_the_real_writers_checkpoints_give_their_logits_and_save_losslessly(name, tmp_path):
    expected = load_file(FOLDERS[name] / "expected.safetensors")
    model = ql.load(FOLDERS[name], dtype=torch.float32)
    assert relative_error(logits(model, expected["input_ids"]), expected["logits"]) < 3e-3
    for key in expected.keys() - {"input_ids", "logits"}:
        weight = model.get_submodule(key.removeprefix("weight.")).weight
        torch.testing.assert_close(weight + 0, expected[key], rtol=2**-11, atol=1e-7)

    layers = packed_layers(model)
    assert len(layers) >= 13
    (file,) = {*FOLDERS[name].glob("*.[bps][ita]*")} - {FOLDERS[name] / "expected.safetensors"}
    stored = load_file(file) if file.suffix == ".safetensors" else torch.load(file, weights_only=True)
    packed_bytes = sum(
        t.nbytes for key, t in stored.items() if key.startswith(tuple(f"{n}." for n in layers))
    )
    held = [tensor for layer in layers.values() for tensor in layer.state_dict().values()]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) <= 1.2 * packed_bytes

    model.save_pretrained(tmp_path)
    again = ql.load(tmp_path)
    assert_same_state(again, model)
    assert torch.equal(logits(again), logits(model))


def test_the_checkpoints_dtype_is_the_default():
    model = ql.load(OWN_FOLDERS / "alpaca_v1")
    assert {p.dtype for p in model.parameters() if p.is_floating_point()} == {torch.float16}
    assert all(layer.bias is None for layer in packed_layers(model).values())
    assert model.get_submodule(UP).format.scale_dtype == torch.float32


@pytest.mark.parametrize(
    "model_type", ["qwen2", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "falcon", "opt"]
)
def test_other_architectures(tmp_path, model_type):
    model = tiny_model(model_type, **({"ffn_dim": 96} if model_type == "opt" else {}))
    assert_loads_as(tmp_path, write_model(tmp_path, every(gptq, shuffled=True), GPTQ, model))


def test_keys_without_the_models_prefix(tmp_path):
    expected = write_model(tmp_path, every(gptq), GPTQ, tiny_model("gpt2"))
    with edited(tmp_path / "model.safetensors") as tensors:
        for key in list(tensors):
            tensors[key.removeprefix("transformer.")] = tensors.pop(key)
        tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    assert_loads_as(tmp_path, expected)
    assert {p.dtype for p in ql.load(tmp_path, dtype="float16").parameters() if p.is_floating_point()} == {
        torch.float16
    }


def test_gptq_layers_of_every_width_in_one_model(tmp_path):
    kinds = cycle(
        [{"bits": 2, "group": 16}, {"bits": 3, "shuffled": True}, None, {"bits": 8, "group": -1}, {}]
    )

    def writer(name, n, k):
        return None if (kind := next(kinds)) is None else gptq(n, k, **kind)

    model = tiny_model(hidden_size=72, intermediate_size=100)
    assert_loads_as(tmp_path, write_model(tmp_path, writer, GPTQ | {"dynamic": {"+:.*": {}}}, model))


def test_greenbit_variants_in_one_model(tmp_path):
    kinds = cycle([{"group": 8}, {"bits": 4, "variant": "runs"}, {"variant": "v1"}, {"bits": 4, "run": 32}])
    expected = write_model(
        tmp_path, lambda _, n, k: writers.greenbit(n, k, **next(kinds)), file="pytorch_model.bin"
    )
    assert_loads_as(tmp_path, expected, 3e-3)


def test_compressed_tensors_groups_in_one_model(tmp_path):
    groups = (["Linear"], 4, 32, True), (["re:.*down_proj"], 8, -1, True), ([UP], 4, 32, False)

    def writer(name, n, k):
        _, bits, group, sym = groups[2 if name == UP else "down" in name]
        return writers.compressed(n, k, bits, group, sym=sym)

    assert_loads_as(tmp_path, write_model(tmp_path, writer, writers.compressed_settings(*groups)))
    with edited(tmp_path / "model.safetensors") as tensors:
        del tensors[f"{UP}.weight_zero_point"]
    with pytest.raises(ValueError, match=f"{UP}: weight_zero_point is missing"):
        ql.load(tmp_path)


def test_the_same_weights_as_gptq_and_gptq_v2(tmp_path):
    write_model(tmp_path / "v1", every(gptq), GPTQ)
    write_model(tmp_path / "v2", every(gptq, zero_style="v2"), GPTQ | {"checkpoint_format": "gptq_v2"})
    assert_same_state(ql.load(tmp_path / "v1"), ql.load(tmp_path / "v2"))


def test_no_g_idx_no_group_size_spare_biases_and_stray_buffers(tmp_path):
    expected = write_model(tmp_path, every(gptq, group=64), {"quant_method": "gptq", "bits": 4})
    with edited(tmp_path / "model.safetensors") as tensors:
        for key in [key for key in tensors if key.endswith("g_idx")]:
            del tensors[key]
            tensors[key.replace("g_idx", "bias")] = torch.zeros_like(
                tensors[key.replace("g_idx", "scales")][0]
            )
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    with pytest.raises(ValueError, match=r"down_proj: .*group size open \(48 or 64\)"):
        ql.load(tmp_path)
    with edited(tmp_path / "config.json") as config:
        config["quantization_config"]["group_size"] = 64
    assert assert_loads_as(tmp_path, expected).get_submodule(UP).bias is None


def test_no_group_size_where_the_shapes_tell_it(tmp_path):
    expected = write_model(tmp_path, every(gptq), {"quant_method": "gptq", "bits": 4})
    with edited(tmp_path / "model.safetensors") as tensors:
        for key in [key for key in tensors if key.endswith("g_idx")]:
            del tensors[key]
    assert_loads_as(tmp_path, expected)


def test_a_real_bias_is_added_though_the_architecture_has_none(tmp_path):
    expected = write_model(tmp_path, every(writers.alpaca_v1), file="llama-4bit.pt")
    expected.get_submodule(UP).bias = torch.nn.Parameter(torch.randn(96))
    with edited(tmp_path / "llama-4bit.pt") as tensors:
        tensors[f"{UP}.bias"] = expected.get_submodule(UP).bias.data
    assert_loads_as(tmp_path, expected).save_pretrained(tmp_path / "saved")
    assert_loads_as(tmp_path / "saved", expected)


def test_a_packed_head_is_used_though_the_config_ties_it(tmp_path):
    expected = write_model(
        tmp_path, every(gptq), GPTQ | {"lm_head": True}, tiny_model(tie_word_embeddings=True)
    )
    head, matrix = gptq(128, 64)
    expected.lm_head.weight = torch.nn.Parameter(matrix.float())
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors |= {f"lm_head.{part}": tensor for part, tensor in head.items()}
    model = assert_loads_as(tmp_path, expected)
    model.tie_weights()
    model.save_pretrained(tmp_path / "saved")
    assert_loads_as(tmp_path / "saved", expected)


@pytest.mark.parametrize(
    ("pattern", "index"),
    [
        ("model-{}.safetensors", "model.safetensors.index.json"),
        ("pytorch_model-{}.bin", "pytorch_model.bin.index.json"),
        ("gptq_model-4bit-32g-{}.safetensors", "gptq_model-4bit-32g.safetensors.index.json"),
        ("yi-{}.bin", None),
    ],
)
@pytest.mark.parametrize("writer", [every(gptq), every(writers.bnb_4bit, nested=True)], ids=["gptq", "nf4"])
def test_shards_that_split_every_layer(tmp_path, pattern, index, writer):
    write_model(tmp_path, writer, {"bits": 4})
    whole, tensors = ql.load(tmp_path), load_file(tmp_path / "model.safetensors")
    names = [pattern.format(f"0000{number}-of-00003") for number in (1, 2, 3)]
    weight_map = dict(zip(tensors, cycle(names), strict=False))
    for name in names:
        shard = {key: tensors[key].clone() for key in tensors if weight_map[key] == name}
        (torch.save if name.endswith(".bin") else save_file)(shard, tmp_path / name)
    (tmp_path / "model.safetensors").unlink()
    if index:
        (tmp_path / index).write_text(json.dumps({"weight_map": weight_map}))
    assert_same_state(ql.load(tmp_path), whole)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_of_views_in_either_layout(tmp_path, zipped):
    expected = write_model(tmp_path, every(gptq), GPTQ, file="weights.pth")
    tensors = torch.load(tmp_path / "weights.pth")
    tensors[f"{UP}.qweight"] = tensors[f"{UP}.qweight"].T.contiguous().T
    tensors[f"{UP}.scales"] = tensors[f"{UP}.scales"].repeat(2, 2)[2:, 96:]
    tensors["lm_head.weight"] = torch.nn.Parameter(tensors["lm_head.weight"])
    torch.save(tensors, tmp_path / "weights.pth", _use_new_zipfile_serialization=zipped)
    assert_loads_as(tmp_path, expected)


def test_what_the_float_model_and_the_trainer_left_is_passed_over(tmp_path):
    tiny_model(seed=1).save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "gone.bin"}}')
    torch.save(range(3), tmp_path / "training_args.bin")
    assert_loads_as(tmp_path, write_model(tmp_path, every(gptq), GPTQ, file="llama-4bit.pt"))


def test_of_several_checkpoints_the_user_or_the_config_names_one(tmp_path):
    first = write_model(tmp_path, every(gptq), GPTQ, file="a[1].safetensors")
    second = write_model(tmp_path, every(gptq, group=16), GPTQ, file="b.safetensors")
    with pytest.raises(ValueError, match=r"several checkpoints \(a\[1\].safetensors, b.safetensors\)"):
        ql.load(tmp_path)
    assert_loads_as(tmp_path / "b.safetensors", second)
    (tmp_path / "quantize_config.json").write_text('{"model_file_base_name": "a[1]"}')
    assert_loads_as(tmp_path, first)


def write_as_on_windows(path, content):
    path.write_text(json.dumps(content, indent=2), encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    ("writer", "file", "settings"),
    [
        (every(gptq, zero_style="v2"), None, {"Quant_Method": "GPTQ", "Bits": "4", "format": " GPTQ_V2"}),
        (
            every(gptq, zero_style="v2"),
            "quantize_config.json",
            {"wbits": 4.0, "CHECKPOINT_FORMAT": "gptq_v2"},
        ),
        (every(gptq), "quant_config.json", {"method": "gptq", "w_bit": 4, "sym": "False", "dynamic": None}),
        (every(writers.awq), None, {"quant_method": "AWQ", "bits": 4, "version": "GEMM"}),
        (every(writers.awq), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}),
        (every(writers.bnb_int8), None, {"load_in_8bit": True}),
        (
            every(writers.compressed),
            None,
            json.loads(json.dumps(writers.compressed_settings((["Linear"], 4, 32, "false"))).upper()),
        ),
    ],
)
def test_configs_as_people_save_and_edit_them(tmp_path, writer, file, settings):
    expected = write_model(tmp_path, writer, None if file else settings)
    write_as_on_windows(tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()))
    write_as_on_windows(tmp_path / "generation_config.json", {"eos_token_id": [5, 6]})
    if file:
        write_as_on_windows(tmp_path / file, settings)
    assert assert_loads_as(tmp_path, expected).generation_config.eos_token_id == [5, 6]


def test_the_models_own_settings_as_people_edit_them(tmp_path):
    expected = write_model(tmp_path, every(gptq), GPTQ, tiny_model(rms_norm_eps=0.01, hidden_act="gelu"))
    with edited(tmp_path / "config.json") as config:
        config |= {"model_type": "LLaMA", "architectures": ["LLaMAForCausalLM"], "hidden_act": " GELU"}
        config |= {
            "RMS_norm_eps": config.pop("rms_norm_eps"),
            "num_key_value_heads": 2.0,
            "vocab_size": 128.0,
        }
        config["Quantization_Config"] = config.pop("quantization_config")
    assert "Quantization_Config" not in assert_loads_as(tmp_path, expected).config.to_dict()


def test_a_file_of_settings_overrides_config_json(tmp_path):
    expected = write_model(tmp_path, every(gptq, zero_style="v2"), GPTQ | {"format": "gptq"})
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert_loads_as(tmp_path, expected)


def test_a_foreign_checkpoint_can_be_offloaded_and_exported(tmp_path):
    expected = write_model(tmp_path, every(gptq, shuffled=True), GPTQ)
    device_map = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.rotary_emb"], "cpu")
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    model = assert_loads_as(tmp_path, expected, device_map=device_map, offload_folder=tmp_path / "offload")
    assert model.get_submodule(UP).qweight.is_meta
    for format in ("gptq", "quantlinear"):
        ql.export(model, tmp_path / format, format)
        assert_loads_as(tmp_path / format, expected)


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    expected = write_model(tmp_path, every(gptq), GPTQ)
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class Own(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    with edited(tmp_path / "config.json") as config:
        config["model_type"] = "own"
        config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        ql.load(tmp_path)
    assert not (tmp_path / "modules").exists()
    assert type(assert_loads_as(tmp_path, expected, trust_remote_code=True)).__name__ == "Own"


def test_a_hub_name_downloads_only_the_files_that_load(tmp_path, monkeypatch):
    remote, snapshot, revisions = tmp_path / "remote", tmp_path / ("c" * 40), []
    expected = write_model(remote, every(gptq), GPTQ, file="gptq_model-4bit-32g.safetensors")
    write_model(remote, every(gptq), GPTQ, file="gptq_model-4bit-32g.bin")
    write_model(remote / "other", every(gptq), GPTQ)
    snapshot.mkdir()

    def snapshot_download(name, allow_patterns, ignore_patterns, revision):
        revisions.append(revision)
        files = [file.relative_to(remote).as_posix() for file in remote.rglob("*.*")]
        found = list(
            filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        )
        assert found, "the hub would print a warning"
        for file in found:
            shutil.copy(remote / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr(source, "snapshot_download", snapshot_download)
    assert assert_loads_as("someone/model", expected, revision="v1").name_or_path == "someone/model"
    assert {file.name for file in snapshot.iterdir()} == {"config.json", "gptq_model-4bit-32g.safetensors"}
    assert revisions[0] == "v1" and set(revisions[1:]) == {snapshot.name}

"""Checkpoints that must not load, and what the error says."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch

import quantlinear as ql
from tests.formats import writers
from tests.formats.writers import every, gptq, write_model
from tests.models import edited, tiny_model

UP = "model.layers.1.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
COMPRESSED = writers.compressed_settings((["Linear"], 4, 32, False))
COMPRESSED["config_groups"]["group_0"]["weights"]["actorder"] = "group"
KINDS = {
    "gptq": (every(gptq, shuffled=True), GPTQ),
    "alpaca_v1": (every(writers.alpaca_v1), None),
    "alpaca_v2": (every(gptq, zero_style="unwrapped", shuffled=True), None),
    "awq": (every(writers.awq), {"quant_method": "awq", "group_size": 32}),
    "compressed": (every(writers.compressed, shuffled=True), COMPRESSED),
    "nf4": (every(writers.bnb_4bit, nested=True), {"quant_method": "bitsandbytes"}),
    "int8": (every(writers.bnb_int8), {"quant_method": "bitsandbytes"}),
    "greenbit": (every(writers.greenbit, variant="runs", shuffled=True), None),
    "qstatistic": (every(writers.greenbit, shuffled=True), None),
    "quantlinear": (every(gptq, shuffled=True), GPTQ),
}


def write(folder, kind="gptq"):
    """A checkpoint with one packed layer beside the one that gets damaged, which keeps the loads short."""
    writer, settings = KINDS[kind]
    with tempfile.TemporaryDirectory() as scratch:
        foreign = Path(scratch) if kind == "quantlinear" else folder
        write_model(foreign, lambda name, n, k: writer(name, n, k) if "up_proj" in name else None, settings)
        if kind == "quantlinear":
            ql.load(foreign).save_pretrained(folder)
    return folder / "model.safetensors"


def refused(folder, message, error=ValueError, **kwargs):
    with pytest.raises(error, match=message):
        ql.load(folder, **kwargs)


DAMAGE = {
    "missing": None,
    "short": lambda tensor: tensor[:-1],
    "narrow": lambda tensor: tensor[..., :-1],
    "scalar": lambda tensor: tensor.flatten()[0].clone(),
    "empty": lambda tensor: tensor[:0],
    "retyped": lambda tensor: tensor.long() if tensor.is_floating_point() else tensor.double(),
    "nan": lambda tensor: tensor * torch.nan if tensor.is_floating_point() else None,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damage_to_any_tensor_names_the_layer(tmp_path, kind, damage):
    file = write(tmp_path, kind)
    with edited(file) as intact:
        keys = [key for key in intact if key.startswith(UP) and not key.endswith(("bias", "weight_format"))]
    assert len(keys) >= 2
    if damage == "retyped":  # the shifts are only compared
        keys = [key for key in keys if not key.endswith("wf")]
    for key in keys:
        damaged = DAMAGE[damage] and DAMAGE[damage](intact[key])
        if damaged is None and damage != "missing":
            continue
        with edited(file) as tensors:
            tensors.update(intact)
            del tensors[key]
            tensors.update({} if damaged is None else {key: damaged})
        try:
            ql.load(tmp_path)
        except ValueError as error:
            assert UP in str(error), key
        else:
            pytest.fail(f"{key} loaded")


@pytest.mark.parametrize(
    ("kind", "part", "value", "message"),
    [
        ("gptq", "g_idx", 2, "g_idx must be from 0 to 1, found 2"),
        ("gptq", "g_idx", -1, "g_idx must be from 0 to 1, found -1"),
        ("gptq", "g_idx", 0, "g_idx uses only 1 of the 2 groups"),
        ("gptq", "scales", torch.inf, "scales holds inf"),
        ("greenbit", "g_idx", 0, "g_idx uses only 1 of the 2 groups"),
        ("qstatistic", "g_idx", 7, "g_idx must be from 0 to 1"),
        ("compressed", "weight_g_idx", 0, "g_idx uses only 1 of the 2 groups"),
        ("compressed", "weight_shape", 2**40, "no num_bits and group_size in the config fit"),
        ("int8", "weight_format", 2, "weight_format 2 is an old GPU tiling"),
        ("quantlinear", "columns", 64, "columns must be from -1 to 63"),
        ("quantlinear", "scales", 0x7E00, "scales holds nan"),
    ],
)
def test_impossible_values(tmp_path, kind, part, value, message):
    with edited(write(tmp_path, kind)) as tensors:
        tensors[f"{UP}.{part}"].fill_(value)
    refused(tmp_path, f"{UP}: {message}")


@pytest.mark.parametrize("kind", ["gptq", "quantlinear"])
@pytest.mark.parametrize("prefix", [UP, "model.layers.1.", "model.norm", "lm_head", "model.embed_tokens"])
def test_a_missing_layer(tmp_path, kind, prefix):
    with edited(write(tmp_path, kind)) as tensors:
        for key in [key for key in tensors if key.startswith(prefix)]:
            del tensors[key]
    refused(tmp_path, f"the checkpoint lacks {prefix}")


@pytest.mark.parametrize("kind", ["gptq", "quantlinear"])
@pytest.mark.parametrize(
    "key", [f"{UP}.lora_A", f"{UP}.weight", "model.layers.0.mlp.act.scales", f"{UP}.table"]
)
def test_a_tensor_left_over(tmp_path, kind, key):
    with edited(write(tmp_path, kind)) as tensors:
        tensors[key] = torch.ones(96, 64)
    refused(tmp_path, f"{re.escape(key)} .*left over|{UP}: table must be absent")


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("gptq", {"is_marlin_format": True}, "Marlin"),
        *(
            ("gptq", {"checkpoint_format": name}, f"'{name.lower()}'")
            for name in ("Marlin", "bitblas", "gptq_p")
        ),
        ("gptq", {"format": "gptq_v2", "checkpoint_format": "gptq"}, "format and checkpoint_format differ"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq", {"dynamic": {".*": {"pack_dtype": "int8"}}}, "pack_dtype 'int8'"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"activation": {"bits": 8}}, "activations are quantized"),
        ("gptq", {"bits": 5}, "bits=5"),
        ("gptq", {"bits": 8}, "at 8 bits"),
        ("awq", {"version": "GEMV"}, "'gemv'"),
        ("awq", {"version": "marlin"}, "'marlin'"),
        ("awq", {"bits": 3}, "bits=3"),
        ("compressed", {"format": "marlin-24"}, "'marlin-24'"),
        *(
            ("compressed", {key: {"a": 1}}, key)
            for key in ("kv_cache_scheme", "transform_config", "sparsity_config")
        ),
        (
            "compressed",
            {"config_groups": {"g": {"weights": {}, "input_activations": {"a": 1}}}},
            "input_activ",
        ),
        ("compressed", {"config_groups": {"g": {"weights": {"type": "float"}}}}, "8-bit float weights"),
        ("compressed", {"config_groups": {"g": {"weights": {"strategy": "block"}}}}, "by block"),
    ],
)
def test_layouts_with_other_maths(tmp_path, kind, change, message):
    write(tmp_path, kind)
    with edited(tmp_path / "config.json") as config:
        config["quantization_config"] |= change
    refused(tmp_path, rf"up_proj: .*{message}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "aqlm"}}, "quant_method 'aqlm'"),
        ({"quantization_config": {"bits": "four"}}, "bits must be an integer, got 'four'"),
        ({"quantization_config": {"bits": 4, "wbits": 2}}, "gives bits twice"),
        ({"quantization_config": "gptq"}, "must be a JSON object"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"hidden_act": "silu."}, "hidden_act='silu.'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 1}, f"{UP}: cannot place"),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\."),
        # Each of these would take terabytes.
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({"intermediate_size": 2**40}, "up_proj: the checkpoint maps 64 to 96"),
        ({"vocab_size": 2**40}, r"embed_tokens\.weight has shape \[128, 64\]"),
        ({"head_dim": 2**36}, r"q_proj\.weight has shape \[64, 64\]"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, change, message):
    write(tmp_path)
    with edited(tmp_path / "config.json") as config:
        config |= change
    refused(tmp_path, message)


def test_a_size_inside_a_tensor_is_checked_before_it_is_allocated(tmp_path):
    key = f"{UP}.weight.quant_state.bitsandbytes__nf4"
    with edited(write(tmp_path, "nf4")) as tensors:
        state = json.loads(bytes(tensors[key].tolist())) | {"shape": [2**30, 2**20]}
        tensors[key] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    refused(tmp_path, f"{UP}: weight, in bytes, must have length")


@pytest.mark.parametrize("name", ["model.layers.0.block_sparse_moe.experts.0.w1", "model.embed_tokens"])
def test_layers_that_cannot_be_placed(tmp_path, name):
    write_model(tmp_path, every(gptq), GPTQ, tiny_model("mixtral"))
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors |= {f"{name}.{part}": tensor for part, tensor in gptq(96, 64)[0].items()}
    refused(tmp_path, f"{name}: cannot place .* MixtralForCausalLM")


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "llama-4bit.pt", "config.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6, 0.999])
def test_a_cut_off_file(tmp_path, file, kept):
    write_model(tmp_path, every(gptq), GPTQ, file="model.safetensors" if file == "config.json" else file)
    os.truncate(tmp_path / file, int(kept * (tmp_path / file).stat().st_size))
    refused(tmp_path, f"{file} is (cut off|not valid JSON)")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(tmp_path, zipped):
    write(tmp_path).unlink()
    content = {"a": MakesFolder(tmp_path / "made")}
    torch.save(content, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    refused(tmp_path, r"pytorch_model\.bin .* objects other than tensors")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "target", ["../outside.safetensors", "{}/outside.safetensors", r"..\a", "a/../../b", "C:a"]
)
def test_an_index_cannot_point_outside(tmp_path, target):
    write(tmp_path / "model").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": {"a": target.format(tmp_path)}}
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path / "model", "points outside its folder")


def test_missing_files(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="200KB")
    for shard in sorted(tmp_path.glob("*.safetensors")):
        shard.unlink()
        refused(tmp_path, r"model-00001-of-\d+\.safetensors, which is missing", FileNotFoundError)
    (tmp_path / "model.safetensors.index.json").unlink()
    refused(tmp_path, "holds no weights", FileNotFoundError)
    (tmp_path / "config.json").unlink()
    refused(tmp_path, r"has no config\.json", FileNotFoundError)


@pytest.mark.parametrize("name", ["smol-4bti", "models/smol-4bti", "./models/deep/smol-4bti"])
def test_a_mistyped_folder_is_named_offline(name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused(name, f"'{name}' is n.* folder", FileNotFoundError, cache_dir=tmp_path)


def test_nothing_is_quantized_twice(tmp_path):
    write(tmp_path)
    refused(tmp_path, "quantized already", quantize=ql.QuantConfig())

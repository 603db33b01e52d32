"""`device_map`, `max_memory` and offloading, for packed checkpoints and for quantizing on load."""

import io
import runpy
import sys

import accelerate
import pytest
import torch
from transformers.integrations import accelerate as integration

import quantlinear as ql
from tests.adapters import adapted, assert_close, lora_config, quantized
from tests.distributed.ranks import ROOT
from tests.formats.writers import every, gptq, write_model
from tests.models import IDS, assert_same_state, logits, tiny_model, tiny_tokenizer

NF4 = ql.QuantConfig(4, 64, "nf4")
SIZES = {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 128}
KINDS = ("on load", "on load, 2 bits, tied", "on load, packed head", "saved", "gptq")


@pytest.fixture(scope="module", params=KINDS)
def load(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("model"), request.param
    model, config = tiny_model(**SIZES, tie_word_embeddings="tied" in kind), None
    if kind == "gptq":
        write_model(folder, every(gptq, shuffled=True), {"quant_method": "gptq", "sym": False}, model)
    elif kind == "saved":
        ql.quantize(model, NF4).save_pretrained(folder)
    else:
        model.save_pretrained(folder)
        config = ql.QuantConfig(4, 32, overrides={"mlp": {"bits": 2}}) if "tied" in kind else NF4
        config = ql.QuantConfig(head_bits=8) if "head" in kind else config
    return lambda **options: ql.load(folder, config, dtype=torch.float32, **options)


def resident_bytes(module):
    return sum(t.nbytes for t in (*module.parameters(), *module.buffers()) if not t.is_meta)


@torch.no_grad()
def assert_runs_as(model, whole):
    assert_close(model(IDS).logits.cpu(), logits(whole))
    tokens = [one.generate(IDS, max_new_tokens=3, do_sample=False).cpu() for one in (model, whole)]
    assert torch.equal(*tokens)


def test_size_estimates_are_the_bytes_that_are_held(load, monkeypatch):
    estimates, estimate = [], integration.compute_module_sizes

    def recording(*args, **kwargs):
        estimates.append(estimate(*args, **kwargs))
        return estimates[-1]

    monkeypatch.setattr(integration, "compute_module_sizes", recording)
    model = load(device_map="auto", max_memory={"cpu": "1GiB"})
    for name in ("model", "model.layers.3", "model.layers.3.mlp.down_proj"):
        assert estimates[0][0][name] == resident_bytes(model.get_submodule(name))


def test_a_model_that_fits_only_when_packed_stays_in_memory(load):
    whole = load()
    budget = int(1.3 * resident_bytes(whole))
    assert budget < resident_bytes(tiny_model(**SIZES)) / 3
    assert_same_state(load(device_map="auto", max_memory={"cpu": budget}), whole)


@pytest.mark.parametrize("fraction", [0.6, 0.05])
def test_what_exceeds_max_memory_goes_to_disk(load, fraction, tmp_path):
    whole = load()
    budget = int(fraction * resident_bytes(whole))
    model = load(device_map="auto", max_memory={"cpu": budget}, offload_folder=tmp_path / "offload")
    assert set(model.hf_device_map.values()) == ({"cpu", "disk"} if fraction > 0.5 else {"disk"})
    assert_runs_as(model, whole)
    assert resident_bytes(model) <= budget
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(ql.load(tmp_path / "saved"), whole)


def test_offloading_to_the_cpu(load):
    model = load()
    accelerate.cpu_offload(model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    assert_runs_as(model, load())
    assert all(parameter.is_meta for parameter in model.parameters())


def test_an_adapter_on_an_offloaded_model(tmp_path):
    adapted(quantized(**SIZES)).save_pretrained(tmp_path / "model")
    quantized(**SIZES).save_pretrained(tmp_path / "model")
    whole = ql.load(tmp_path / "model")
    limits = {"max_memory": {"cpu": resident_bytes(whole) // 2}, "offload_folder": tmp_path / "offload"}
    model = ql.load(tmp_path / "model", device_map="auto", **limits)
    assert model.peft_config and any(parameter.is_meta for parameter in model.parameters())
    assert_close(logits(model), logits(whole))
    with pytest.raises(ValueError, match="use_dora needs a model that is not offloaded"):
        ql.prepare_for_training(model, lora_config(use_dora=True), "dora")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_spreading_over_gpus_and_the_cpu(load):
    whole, gpus = load(), range(min(2, torch.cuda.device_count()))
    limits = dict.fromkeys(gpus, resident_bytes(whole) * 2 // 5) | {"cpu": "1GiB"}
    model = load(device_map="sequential", max_memory=limits)
    assert set(model.hf_device_map.values()) == {*gpus, "cpu"}
    assert_close(logits(model), logits(whole), 1e-4)


def test_the_serving_example(tmp_path, monkeypatch, capsys):
    folder, tokenizer = tmp_path / "merged", tiny_tokenizer()
    ql.export(adapted(quantized(**SIZES)), folder, "dense")
    tokenizer.save_pretrained(folder)
    options = "--max-memory cpu=300KB --dtype float32 --max-new-tokens 4".split()
    monkeypatch.setattr(sys, "argv", ["serve_nf4.py", str(folder), *options])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\nBye\n"))
    capsys.readouterr()
    runpy.run_path(str(ROOT / "examples" / "serve_nf4.py"), run_name="__main__")
    output, model = capsys.readouterr(), ql.load(folder, NF4)
    prompts = (tokenizer(text, return_tensors="pt").input_ids for text in ("Hello", "Bye"))
    tokens = [model.generate(ids, max_new_tokens=4, do_sample=False)[0] for ids in prompts]
    assert output.out.splitlines() == tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert "'disk'" in output.err

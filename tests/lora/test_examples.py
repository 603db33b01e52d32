"""The examples that use adapters."""

import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch

import quantlinear as ql
from tests.adapters import FUSED_CALLS, calls_of, quantized, save_adapter
from tests.models import dense_twin, packed_layers, tiny_model, tiny_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out.splitlines()

    return run


def test_switch_adapters(run, tmp_path):
    tokenizer = tiny_tokenizer()
    ql.export(quantized(), tmp_path / "gptq", format="gptq")
    tokenizer.save_pretrained(tmp_path / "gptq")
    folders = tmp_path / "a", tmp_path / "b"
    for seed, folder in enumerate(folders):
        save_adapter(folder, seed=seed, lora_alpha=64)
    variables, lines = run(
        "switch_adapters.py", tmp_path / "gptq", *folders, "--prompt=Hi", "--max-new-tokens=8"
    )
    models = [peft.PeftModel.from_pretrained(dense_twin(quantized()), folder) for folder in folders]
    ids = torch.tensor([tokenizer("Hi").input_ids])
    answers = (model.generate(ids, max_new_tokens=8)[0] for model in (*models, dense_twin(quantized())))
    expected = [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
    assert [line.split(": ", 1)[1] for line in lines] == expected and len(set(expected)) == 3
    assert calls_of(variables["model"]).loras == FUSED_CALLS


def test_train_and_merge(run, tmp_path):
    tiny_model().save_pretrained(tmp_path / "float")
    tiny_tokenizer().save_pretrained(tmp_path / "float")
    options = f"--model={tmp_path / 'float'}", "--steps=40", "--learning-rate=0.003"
    variables, lines = run("train_and_merge.py", tmp_path / "out", *options)
    assert lines[-1] == "The lighthouse cat is named Pilchard."
    assert {layer.format.codebook for layer in packed_layers(variables["served"]).values()} == {"nf4"}

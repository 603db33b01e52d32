"""The examples that load checkpoints."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import quantlinear as ql
from tests.formats.writers import OWN_FOLDERS
from tests.models import logits, packed_layers, relative_error, tiny_model, tiny_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, folder):
        tiny_tokenizer().save_pretrained(folder)
        monkeypatch.setattr(sys, "argv", [name, str(folder), "--prompt", "Hello", "--max-new-tokens", "6"])
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        summary, text = capsys.readouterr().out.splitlines()
        assert summary.startswith("14 of 15") and text.startswith("Hello") and len(text) > len("Hello")
        return variables["model"]

    return run


def test_sample_greenbit(run, tmp_path):
    folder = shutil.copytree(OWN_FOLDERS / "greenbit2_qstat_g16", tmp_path / "model")
    model = run("sample_greenbit.py", folder)
    assert model.dtype == torch.float16
    assert relative_error(logits(model), logits(ql.load(folder, dtype=torch.float32))) < 0.01


def test_stream_to_8bit(run, tmp_path):
    dense = tiny_model("qwen2", tie_word_embeddings=True)
    dense.save_pretrained(tmp_path, max_shard_size="17KB")
    model = run("stream_to_8bit.py", tmp_path)
    assert {layer.format.bits for layer in packed_layers(model).values()} == {8}
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 28
    assert relative_error(logits(model), logits(dense)) < 0.03

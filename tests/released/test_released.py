"""What a release has saved, every later one opens."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import quantlinear as ql
import quantlinear.hf
from tests.models import logits, packed_layers, relative_error

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("load", [ql.load, AutoModelForCausalLM.from_pretrained])
def test_format_1_gives_its_logits(load):
    model, expected = load(FORMAT_1), load_file(FORMAT_1 / "expected.safetensors")
    assert relative_error(logits(model, expected["input_ids"]), expected["logits"]) < 1e-5
    formats = [layer.format for layer in packed_layers(model).values()]
    assert len(formats) == 21
    kinds = {"bits": 4, "codebook": 3, "offsets": 4, "scale_dtype": 3, "permuted": 2}
    assert {field: len({getattr(format, field) for format in formats}) for field in kinds} == kinds

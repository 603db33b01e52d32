"""Fused and adapted models compile to one graph, and follow their adapters afterwards."""

import pytest
import torch
from peft.helpers import rescale_adapter_scale

import quantlinear as ql
from tests.adapters import adapted, assert_close, lora_config, quantized, randomize
from tests.models import IDS, logits


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@torch.no_grad()
def test_a_compiled_model_follows_its_adapters():
    model = ql.fuse(adapted(quantized(num_hidden_layers=1)))
    model.add_adapter("other", lora_config(r=2, target_modules=["k_proj", "up_proj"]))
    randomize(model, "other", seed=2).eval()
    widths, seen = [], []

    def backend(graph, inputs):
        nodes = (node for node in graph.graph.nodes if "quantlinear" in str(node.target))
        widths.append([1 if "single" in str(node.target) else len(node.args[2]) for node in nodes])
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=backend)

    def check():
        result = compiled(IDS).logits
        assert_close(result, logits(model))
        assert not any(torch.allclose(result, earlier) for earlier in seen)
        seen.append(result)

    check()
    randomize(model, seed=3)
    check()
    assert widths == [[3, 1, 2, 1]]
    with rescale_adapter_scale(model, 0.5):
        check()
    with model.disable_adapter():
        check()
    model.base_model.set_adapter(["default", "other"])
    check()
    assert widths == [[3, 1, 2, 1]] * len(widths)

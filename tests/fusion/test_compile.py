"""Fused and adapted models compile to one graph, and follow their adapters afterwards."""

import pytest
import torch
from peft.helpers import rescale_adapter_scale

import quantlinear as ql
from quantlinear.hf.compiling import compile_arguments
from tests.adapters import adapted, assert_close, lora_config, quantized, randomize
from tests.models import IDS, logits


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_generate_under_inductor_with_a_static_cache():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ql.fuse(adapted(quantized(num_hidden_layers=1, eos_token_id=None))).to(device)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = model.generate(IDS[:1].to(device), **options, **compile_arguments(model, 5, compile=True))
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    assert_close(torch.cat(compiled.logits), torch.cat(model.generate(IDS[:1].to(device), **options).logits))


@torch.no_grad()
def test_a_compiled_model_follows_its_adapters():
    model = ql.fuse(adapted(quantized(num_hidden_layers=1)))
    model.add_adapter("other", lora_config(r=2, target_modules=["k_proj", "up_proj"]))
    randomize(model, "other", seed=2).eval()
    widths, seen = [], []

    def backend(graph, inputs):
        nodes = (node for node in graph.graph.nodes if "quantlinear" in str(node.target))
        widths.append([len(node.args[2]) for node in nodes])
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


def test_compiling_is_chosen_only_where_it_can_pay():
    model = quantized()
    assert compile_arguments(model, 10**6) == compile_arguments(model, 10, compile=False) == {}
    model.lm_head.to("meta")
    with pytest.raises(ValueError, match="several devices or offloaded"):
        compile_arguments(model, 10, compile=True)

"""`ql.generate` gives what transformers' own `generate` gives, eager and compiled."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers
from peft.helpers import rescale_adapter_scale
from torch.nn import functional as F

import quantlinear as ql
from quantlinear.hf import attention, compiling, packed_model
from quantlinear.hf.cache import TrimmedCache
from tests.adapters import adapted, assert_close, lora_config, quantized, randomize
from tests.models import IDS

OPTIONS = {"eos_token_id": None, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOWED,
}


def padding_of(ids):
    """The first row lacks a third of its tokens."""
    mask = torch.ones_like(ids)
    mask[0, : ids.shape[1] // 3] = 0
    return mask


def check(model, ids, mask=None, tokens=6, compile=True, **options):
    mask, options = torch.ones_like(ids) if mask is None else mask, OPTIONS | options
    actual = ql.generate(model, ids, mask, max_new_tokens=tokens, compile=compile, **options)
    with mock.patch.object(packed_model, "shortcuts", nullcontext):
        expected = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=tokens, **options)
    assert torch.equal(actual.sequences, expected.sequences) and not actual.sequences.is_inference()
    assert_close(torch.cat(actual.logits), torch.cat(expected.logits))
    return torch.cat(actual.logits)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that dynamo has traced. They run as they are, which spares Inductor's time."""
    traced = []

    def record(graph, inputs, **options):
        traced.append(graph)
        return graph

    monkeypatch.setattr(compiling, "_inductor", record)
    torch.compiler.reset()
    return traced


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 70), (129, 129), (192, 192), (150, 200), (5, 5)])
@pytest.mark.parametrize(("heads", "key_heads"), [(6, 2), (2, 2), (3, 1)])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
def test_attention_is_that_of_torch(queries, keys, heads, key_heads, dtype, bound):
    torch.manual_seed(0)
    query = torch.randn(2, queries, heads, 16, dtype=dtype).transpose(1, 2)
    key, value = torch.randn(2, 2, key_heads, keys, 16, dtype=dtype)
    module = torch.nn.Module()
    module.num_key_value_groups = heads // key_heads
    masks = [None, torch.rand(2, 1, queries, keys) < 0.7, torch.randn(2, heads, queries, keys, dtype=dtype)]
    for mask in masks:
        options = {"scale": 0.3, "is_causal": mask is None and queries > 1, "enable_gqa": True}
        expected = F.scaled_dot_product_attention(query, key, value, mask, **options).transpose(1, 2)
        result, _ = attention.attend(module, query, key, value, mask, scaling=0.3)
        assert_close(result, expected, bound)
        assert result.is_contiguous()


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_eager(model_type, options):
    model = ql.fuse(quantized(model_type, max_position_embeddings=256, **MODELS[model_type]))
    before, long = model.config._attn_implementation, IDS.repeat(1, 13)
    for ids, mask in ((IDS[:1, :1], None), (IDS, padding_of(IDS)), (long, None), (long, padding_of(long))):
        check(model, ids, mask, compile=None, **options)
    assert model.config._attn_implementation == before


@pytest.mark.parametrize("model_type", MODELS)
def test_one_graph_serves_every_length_and_passes_the_window(model_type, graphs):
    model = ql.fuse(quantized(model_type, **MODELS[model_type]))
    for length in (3, 12, 7):
        check(model, IDS[:, :length], padding_of(IDS[:, :length]), tokens=12)
    assert len(graphs) == 1
    for length in (3, 12, 1):
        check(model, IDS[:1, :length], tokens=12)
    assert len(graphs) <= 3


def test_inductor_with_an_adapter_padding_and_a_window():
    torch.compiler.reset()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ql.fuse(adapted(quantized("gemma3_text", **WINDOWED))).to(device)
    counters = torch._dynamo.utils.counters
    counters.clear()
    ids = IDS[:, :6].to(device)
    check(model, ids, padding_of(ids), tokens=8)
    assert counters["stats"]["unique_graphs"] >= 1 and not counters["graph_break"]


def test_a_run_may_outgrow_the_usual_capacity(graphs, monkeypatch):
    monkeypatch.setattr("quantlinear.hf.cache._USUAL_CAPACITY", 16)
    model = ql.fuse(quantized(num_hidden_layers=1))
    for tokens in (4, 9, 40, 70):
        check(model, IDS[:1], tokens=tokens)
    assert len(graphs) == 2


def test_attention_is_given_the_visible_slots_alone():
    config = quantized("gemma3_text", **WINDOWED).config
    cache, states = TrimmedCache(config, 10_000), torch.arange(21.0).view(1, 1, -1, 1)
    for part in (states[:, :, :20], states[:, :, 20:]):
        windowed, full = (cache.update(part, part, index)[0].flatten().tolist() for index in (0, 1))
    assert (windowed, full) == (list(range(13, 21)), list(range(21)))
    with pytest.raises(ValueError, match="room for 10000 tokens"):
        cache.update(*torch.zeros(2, 1, 1, 9980, 1), 0)


def test_a_graph_follows_the_model_between_calls(graphs):
    model = ql.fuse(adapted(quantized(num_hidden_layers=1)))
    model.add_adapter("other", lora_config(r=2, target_modules=["k_proj", "up_proj"]))
    randomize(model, "other", seed=2).eval()
    block, seen = model.base_model.model.model.layers[0], []

    def check_changed(model=model):
        result = check(model, IDS[:1], tokens=3)[1:]
        assert not any(torch.allclose(result, earlier) for earlier in seen)
        seen.append(result)

    check_changed()
    randomize(model, seed=3)
    check_changed()
    assert len(graphs) == 1
    check_changed(randomize(copy.deepcopy(model), seed=4))
    with rescale_adapter_scale(model, 0.5):
        check_changed()
    with model.disable_adapter():
        check_changed()
    model.set_adapter("other", inference_mode=True)
    check_changed()
    block.input_layernorm.variance_epsilon = 0.5
    check_changed()
    block.mlp.down_proj.register_forward_hook(lambda module, args, output: output * 2)
    check_changed()


def test_a_graph_follows_the_window_of_a_later_block(graphs):
    model = quantized("gemma3_text", sliding_window=8, layer_types=["full_attention", "sliding_attention"])
    wide = check(model, IDS[:1])
    model.config.sliding_window = 3
    assert not torch.allclose(check(model, IDS[:1]), wide)


def test_results_and_a_cache_of_ones_own_can_be_changed_afterwards():
    model = quantized()
    cache = transformers.StaticCache(model.config, max_cache_len=IDS.shape[1] + 2)
    ql.generate(model, IDS, max_new_tokens=2, **{compiling.cache_keyword(model): cache})
    cache.reset()
    result = ql.generate(model, IDS, max_new_tokens=2, **OPTIONS)
    assert not any(tensor.is_inference() for tensor in (result.sequences, *result.logits))


def test_a_packed_model_takes_the_shortcuts_by_itself():
    model, seen = adapted(quantized("llama")), set()
    head = model.get_output_embeddings()
    head.register_forward_hook(
        lambda *_: seen.add((model.config._attn_implementation, head.weight.requires_grad))
    )
    model.generate(input_ids=IDS, max_new_tokens=2, **OPTIONS)
    assert seen == {(attention.NAME, True)}
    assert model.config._attn_implementation == "sdpa" and not head.weight.requires_grad


def test_a_frozen_head_is_not_copied_and_stays_frozen():
    model = ql.fuse(adapted(quantized()))
    with torch.profiler.profile(record_shapes=True) as profile:
        ql.generate(model, IDS, max_new_tokens=1)
    # The head's products alone: transformers 5.17 has a bmm in its rotary embedding.
    head = [model.config.hidden_size, model.config.vocab_size]
    names = {event.name for event in profile.events() if head in (shape[-2:] for shape in event.input_shapes)}
    assert "aten::mm" in names and "aten::bmm" not in names
    assert not model.get_output_embeddings().weight.requires_grad


def test_only_a_long_run_compiles_by_default(graphs, monkeypatch):
    monkeypatch.setitem(compiling.COMPILE_FROM_TOKENS, "cpu", 5)
    model = quantized(num_hidden_layers=1)
    check(model, IDS, tokens=4, compile=None)
    check(model, IDS, tokens=5, compile=False)
    check(model, IDS, tokens=5, compile=None, num_beams=2)
    assert not graphs
    check(model, IDS, tokens=5, compile=None)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam_search has no compiled step"),
        ({"use_cache": False}, "use_cache is off"),
        ({"cache_implementation": "static"}, "cache_implementation is given"),
        ({"max_new_tokens": 0}, "max_new_tokens must be 1 or more"),
        ({"input_ids": IDS[0]}, r"shape \[batch, length\], got \[12\]"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ql.generate(quantized(), **{"input_ids": IDS, "max_new_tokens": 2, "compile": True} | options)


def test_a_model_that_cannot_be_one_graph_is_refused():
    stretched = quantized(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    offloaded = quantized()
    offloaded.lm_head.to("meta")
    for model, message in (
        (stretched, "rotary embedding"),
        (offloaded, "several devices or offloaded"),
        (quantized("bloom"), "attention interface"),
    ):
        with pytest.raises(ValueError, match=message):
            ql.generate(model, IDS, max_new_tokens=2, compile=True)

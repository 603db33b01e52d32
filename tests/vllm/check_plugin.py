"""vLLM against transformers on our saved checkpoints. It needs vLLM, so pytest runs it only by name:

pytest tests/vllm/check_plugin.py
"""

import os
from importlib import metadata

import pytest
import torch

import quantlinear as ql
from quantlinear.lora.saving import adopt
from tests.adapters import adapted, quantized
from tests.models import IDS, edited, packed_layers
from tests.oracle import RECIPES, Recipe, random_weight

os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # one engine after another, in this process
os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or each rank asks for a NUMA node of its own

import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest

SIZES = {"hidden_size": 128, "intermediate_size": 320, "head_dim": 32, "eos_token_id": None}
PROMPTS = [IDS[0, :3].tolist(), IDS[1].tolist()]
BIASES = {"attention_bias": True, "mlp_bias": True}


def model_of(recipes, model_type="llama", config=None, **overrides):
    model = quantized(model_type, config, **SIZES | overrides)
    for seed, layer in enumerate(packed_layers(model).values()):
        recipe = recipes[seed % len(recipes)]
        layer.set_packed(random_weight(recipe, layer.out_features, layer.in_features, seed)[0])
    return model


def mixture():
    """Every format, with a float k between a packed q and v, a float down projection and a packed head."""
    config = ql.QuantConfig(4, 32, skip=["layers.0.self_attn.k_proj", "layers.1.mlp.down_proj"], head_bits=8)
    recipes = [*RECIPES[:2], Recipe(4, 64, act_order=True), *RECIPES[3:]]
    return model_of(recipes, config=config, vocab_size=120, tie_word_embeddings=True, **BIASES)


@pytest.fixture
def serve(tmp_path):
    engines = []

    def serve(model, **options):
        if model is not None:
            model.save_pretrained(tmp_path)
        limits = {"max_model_len": 64, "max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 24}
        defaults = {"enforce_eager": True, "skip_tokenizer_init": True, "gpu_memory_utilization": 0.1}
        engines.append(vllm.LLM(str(tmp_path), dtype="float32", **limits | defaults | options))
        return engines[-1]

    yield serve
    for engine in engines:
        engine.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


@torch.no_grad()
def assert_same_tokens(engine, model, **options):
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=12, logprobs=0, detokenize=False, ignore_eos=True
    )
    results = engine.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling, **options)
    for ids, result in zip(PROMPTS, results, strict=True):
        tokens = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=12, do_sample=False)
        output = result.outputs[0]
        assert list(output.token_ids) == tokens[0, len(ids) :].tolist()
        # A small model may repeat one token whatever its weights are, so the probabilities count too.
        expected = model(tokens).logits[0, len(ids) - 1 : -1].log_softmax(-1).amax(-1)
        actual = [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]
        torch.testing.assert_close(torch.tensor(actual), expected, rtol=0, atol=1e-3)


def test_the_entry_point_is_installed():
    assert metadata.entry_points(group="vllm.general_plugins")["quantlinear"]


@pytest.mark.parametrize(
    ("model_type", "recipe"),
    [
        ("llama", Recipe(2, 32)),
        ("mistral", Recipe(4, 32, act_order=True)),
        ("qwen2", Recipe(4, 64, "nf4")),
        ("qwen3", Recipe(2, 16, "coded")),
        ("gemma2", Recipe(3, 32)),
        ("phi3", Recipe(2, 32, act_order=True)),
    ],
    ids=str,
)
def test_greedy_tokens(serve, model_type, recipe):
    model = model_of([recipe], model_type, attn_implementation="eager")
    assert_same_tokens(serve(model), model)


@pytest.mark.parametrize("options", [{}, {"enforce_eager": False}], ids=["eager", "compiled"])
def test_a_mixture_of_formats(serve, options):
    model = mixture()
    assert_same_tokens(serve(model, **options), model)


def with_one_key_value_head():
    """Both ranks hold it. Phi-3 stores q/k/v and gate/up as one layer each, which a rank takes parts of."""
    recipes = [Recipe(2, 16, "coded"), Recipe(4, 32, act_order=True), Recipe(4, 64, "nf4")]
    return model_of(recipes, "phi3", num_key_value_heads=1, attn_implementation="eager")


@pytest.mark.parametrize(
    ("build", "eager"), [(mixture, True), (with_one_key_value_head, True), (mixture, False)]
)
def test_two_ranks(serve, build, eager):
    model = build()
    layers = packed_layers(model).items()
    # Each kind of these is divided in its own way. Half of the hidden units is no whole number of groups.
    assert {m.format.permuted for name, m in layers if name.endswith(("o_proj", "down_proj"))} == {
        False,
        True,
    }
    assert_same_tokens(serve(model, tensor_parallel_size=2, enforce_eager=eager), model)


def test_vllms_own_lora(serve, tmp_path):
    model = mixture()
    engine = serve(model, enable_lora=True, max_lora_rank=8)
    model = adapted(model, r=8)
    model.save_pretrained(tmp_path / "adapter")
    assert_same_tokens(engine, model, lora_request=LoRARequest("adapter", 1, str(tmp_path / "adapter")))


def test_refusals(serve, tmp_path):
    model = model_of([Recipe(4, 32)])
    with pytest.raises(ValueError, match="is olmo2"):
        serve(model_of([Recipe(4, 32)], "olmo2"))
    model.save_pretrained(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        del tensors["model.layers.1.self_attn.k_proj.qzeros"]
    with pytest.raises(ValueError, match="k_proj: the packed weight lacks qzeros"):
        serve(None)
    with pytest.raises(ValueError, match="holds adapters beside its base"):
        serve(adopt(adapted(model)))

"""`ql.load(folder, tp_plan="auto")` on two ranks against one process."""

import copy
import os
import sys
from itertools import count
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import distributed as dist

import quantlinear as ql
from quantlinear.lora.saving import adopt
from quantlinear.parallel.shares import divide
from tests.adapters import FUSED_CALLS, PROJECTIONS, adapted, assert_close, calls_of, lora_config, quantized
from tests.distributed.ranks import Launch, checks_of
from tests.formats.writers import OWN_FOLDERS
from tests.models import IDS, SIZES, dense_twin, logits, packed_layers, tiny_model
from tests.oracle import Recipe, random_weight

RANK = int(os.environ.get("RANK", 0))
COUNTER = count()
BIASES = {"attention_bias": True, "mlp_bias": True}
ACT_ORDER = Recipe(4, 16, act_order=True)


def saved(folder, model):
    folder = folder / str(next(COUNTER))
    if RANK == 0:
        model.save_pretrained(folder)
    if dist.is_initialized():
        dist.barrier()
    return folder


def model_of(recipe, model_type="llama", **overrides):
    model = quantized(model_type, **overrides)
    for seed, layer in enumerate(packed_layers(model).values()):
        layer.set_packed(random_weight(recipe, layer.out_features, layer.in_features, seed)[0])
    return model


def sharded(folder, *args, **kwargs):
    return ql.load(folder, *args, tp_plan="auto", dtype=torch.float32, **kwargs)


def assert_as_one_process(folder, *args):
    model = sharded(folder, *args)
    assert_close(logits(model), logits(ql.load(folder, *args, dtype=torch.float32)))
    return model


def held_bytes(model):
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())


def check_foreign_checkpoints(folder):
    """It comes first, as `load` then has to start the process group."""
    for config in sorted(OWN_FOLDERS.glob("*/config.json")):
        assert_as_one_process(config.parent)
    assert dist.get_world_size() == 2


def check_formats_with_biases_stay_fused(folder):
    # Half of the 96 hidden units is a group and a half, and half of a key projection cuts coded statistics.
    recipes = Recipe(4, 32), ACT_ORDER, Recipe(4, 64, "nf4"), Recipe(2, 32), Recipe(2, 16, "coded")
    for recipe in (*recipes, Recipe(3, -1), Recipe(8, 20, "offset")):
        whole = model_of(recipe, **BIASES)
        model = sharded(saved(folder, whole))
        assert_close(logits(model), logits(dense_twin(whole)))
        calls = calls_of(model)
        assert calls.weights == FUSED_CALLS and calls.activations == [0, 0, 1, 0] * 2
        down = model.model.layers[0].mlp.down_proj
        by_outputs = whole.model.layers[0].mlp.down_proj.format.permuted
        assert (down.out_features, down.in_features) == ((32, 96) if by_outputs else (64, 48))


def check_architectures(folder):
    uneven = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96, "intermediate_size": 101}
    for model_type, overrides in (
        ("llama", {**uneven, "vocab_size": 127}),
        ("llama", {"num_key_value_heads": 1}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
        ("gemma2", {}),
        ("phi3", {}),
        ("olmo2", {}),
    ):
        assert_as_one_process(saved(folder, quantized(model_type, **overrides)))
    assert_as_one_process(saved(folder, model_of(ACT_ORDER, "phi3")))
    assert_as_one_process(saved(folder, model_of(ACT_ORDER, **uneven)))
    mixed = quantized(config=ql.QuantConfig(4, 32, skip=["layers.0.mlp.down_proj", "k_proj"]), **BIASES)
    assert_as_one_process(saved(folder, mixed))


def check_quantizing_on_load(folder):
    dense = saved(folder, tiny_model(tie_word_embeddings=True, **BIASES))
    for config in (ql.QuantConfig(4, 64, "nf4"), ql.QuantConfig(4, -1, head_bits=8), ql.QuantConfig(4, 20)):
        assert packed_layers(assert_as_one_process(dense, config))
    assert_as_one_process(dense)


def check_each_rank_holds_and_reads_its_share(folder):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "head_dim": 128, "vocab_size": 512}
    for recipe in (Recipe(4, 128), Recipe(4, 128, act_order=True)):
        whole = model_of(recipe, **sizes)
        checkpoint = saved(folder, whole)
        before = bytes_read()
        model = sharded(checkpoint)
        # Every rank also reads the headers, and checks all the scales.
        read = (bytes_read() - before) / (checkpoint / "model.safetensors").stat().st_size
        assert read < 0.58, read
        assert held_bytes(model) < 0.51 * held_bytes(whole)
        assert_close(logits(model), logits(whole))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1]) if sys.platform == "linux" else 0


def check_adapters(folder):
    for recipe, options in (
        (Recipe(4, 32), {"lora_bias": True}),
        (ACT_ORDER, {"use_dora": True}),
        (Recipe(2, 32), {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]}),
        (Recipe(4, 32), {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (Recipe(4, 32), {"bias": "all"}),
    ):
        assert_as_one_process(saved(folder, adopt(adapted(model_of(recipe, **BIASES), **options))))


def check_adapters_come_and_go(folder):
    base = saved(folder, quantized())
    twins = [adapted(dense_twin(quantized()), seed) for seed in (1, 2)]
    first, second = (saved(folder, twin) for twin in twins)
    model = sharded(base)
    plain = logits(model)
    model = ql.inject_lora(model, first)
    assert_close(logits(model), logits(twins[0]))
    calls = calls_of(model)
    assert calls.weights == FUSED_CALLS and calls.loras[::2] == [3, 2] * 2
    assert_close(logits(ql.inject_lora(model, second, "second")), logits(twins[1]))
    with model.disable_adapter():
        assert torch.equal(logits(model), plain)
    assert torch.equal(logits(model.unload()), plain)
    plain_peft = peft.PeftModel.from_pretrained(sharded(base), first)
    assert_close(logits(plain_peft), logits(twins[0]))
    for safetensors in (True, False):
        with pytest.raises(ValueError, match="load it without tp_plan"):
            plain_peft.save_pretrained(folder / f"part{RANK}", safetensors)

    model = sharded(base)
    with pytest.raises(ValueError, match="DoRA needs whole rows"):
        ql.inject_lora(model, saved(folder, adapted(dense_twin(quantized()), use_dora=True)))
    with pytest.raises(ValueError, match="the whole layer has 96 features"):
        ql.inject_lora(model, saved(folder, adapted(tiny_model(intermediate_size=48))))
    assert torch.equal(logits(model), plain)


def check_generating(folder):
    checkpoint = saved(folder, quantized())
    model = sharded(checkpoint)
    whole, ids = ql.load(checkpoint, device_map=model.device), IDS.to(model.device)
    for options in ({}, {"num_beams": 2}, {"cache_implementation": "static"}, {"do_sample": True}):
        options |= {"max_new_tokens": 6, "disable_compile": True}
        torch.manual_seed(0)
        expected = whole.generate(ids, **options)
        torch.manual_seed(RANK)
        assert torch.equal(model.generate(ids, **options), expected)
    assert_close(logits(copy.deepcopy(model)), logits(whole))
    assert_close(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(whole))


def check_refusals(folder):
    checkpoint = saved(folder, adopt(adapted(quantized())))
    model = sharded(checkpoint)
    target = folder / f"target{RANK}"
    for action in (
        lambda: model.save_pretrained(target),
        lambda: model.save_pretrained(target, base=False),
        lambda: model.get_base_model().save_pretrained(target),
        lambda: ql.export(model, target, "dense"),
        lambda: ql.export(sharded(saved(folder, quantized())), target),
        lambda: ql.prepare_for_training(model, lora_config(), "new"),
    ):
        with pytest.raises(ValueError, match="load it without tp_plan"):
            action()
    assert not target.exists()
    model.set_adapter("default")
    with pytest.raises(RuntimeError, match="is for inference"):
        model(IDS.to(model.device)).logits.sum().backward()

    plain = saved(folder, quantized())
    with pytest.raises(ValueError, match=r'quantlinear\.load\(.*tp_plan="auto"'):
        transformers.AutoModelForCausalLM.from_pretrained(plain, distributed_config={"tp_size": 2})
    for key in ("intermediate_size", "vocab_size"):
        with pytest.raises(ValueError, match=r"config\.json asks for"):
            sharded(plain, **{key: SIZES[key] - 2})


CHECKS = checks_of(globals())


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(__name__, tmp_path_factory.mktemp("ranks"), CHECKS)


def test_on_two_ranks(launch, subtests):
    for name in CHECKS:
        with subtests.test(name):
            launch.assert_passed(name)


def test_one_process_loads_the_whole_model(tmp_path):
    model = quantized()
    checkpoint = saved(tmp_path, model)
    assert_close(logits(sharded(checkpoint)), logits(model))
    for options, cause in (
        ({"tp_plan": "auto", "device_map": "auto"}, "cannot be combined with device_map"),
        ({"tp_plan": {"lm_head": "colwise"}}, 'must be "auto"'),
        ({"tp_size": 2}, "needs that many processes"),
    ):
        with pytest.raises(ValueError, match=cause):
            ql.load(checkpoint, **options)


def test_plans_for_more_ranks_and_for_models_that_cannot_be_divided():
    with torch.device("meta"):
        llama, gpt2, experts = tiny_model(), tiny_model("gpt2"), tiny_model("gpt_oss")
    division = divide(llama, {}, 4)
    assert division.shares["model.layers.0.self_attn.k_proj"].spans == ((0, 16), (0, 16), (16, 32), (16, 32))
    assert set(division.query_groups.values()) == {1}
    for model, world_size, cause in (
        (llama, 3, "self_attn cannot be divided among 3 ranks"),
        (gpt2, 2, "use device_map"),
        (experts, 2, "use device_map"),
    ):
        with pytest.raises(ValueError, match=cause):
            divide(model, {}, world_size)

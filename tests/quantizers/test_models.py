"""`quantize` with calibration, overrides and a packed head, on tiny random models."""

import copy

import peft
import pytest
import torch
from torch import nn

import quantlinear as ql
from quantlinear.model import calibrate
from quantlinear.model.lockstep import forward_by_blocks
from quantlinear.quantizers.moments import Moments
from tests.models import assert_same_state, dense_twin, logits, packed_layers, relative_error, tiny_model
from tests.oracle import generator

CONFIG = ql.QuantConfig(4, 32)
# Few distinct tokens give a random model the correlated inputs that a trained one has.
TEXT, UNSEEN = torch.randint(3, 15, (28, 48), generator=generator(1)).split(24)
ARCHITECTURES = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "olmo2", "granite", "cohere")},
    **{name: {} for name in ("gpt2", "gpt_neox", "falcon", "bloom", "phi", "mpt")},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.1},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma3n_text": {
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 128},
        **{"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 16},
        **{"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 8},
    },
}


def error(model, dense):
    return relative_error(logits(model, UNSEEN), logits(dense, UNSEEN))


@pytest.mark.filterwarnings("error::UserWarning:quantlinear")
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_calibration_beats_no_data_on_any_decoder(model_type):
    dense = tiny_model(model_type, **ARCHITECTURES[model_type])
    plain, tuned = (ql.quantize(copy.deepcopy(dense), CONFIG, ids) for ids in (None, TEXT))
    assert packed_layers(tuned).keys() == packed_layers(plain).keys()
    assert error(tuned, dense) < 0.8 * error(plain, dense)
    assert torch.equal(forward_by_blocks(dense, [UNSEEN], None)[0].logits, logits(dense, UNSEEN))


def test_layers_that_the_text_never_reaches_keep_four_bits():
    dense = tiny_model("mamba")
    with pytest.warns(UserWarning, match=r"never reached 2 layers, such as .*dt_proj"):
        model = ql.quantize(copy.deepcopy(dense), ql.QuantConfig(2, 16), TEXT)
    assert {("dt_proj" in name, layer.format.bits) for name, layer in packed_layers(model).items()} == {
        (True, 4),
        (False, 2),
    }


def test_stacked_experts_stay_float_and_the_rest_is_calibrated():
    dense = tiny_model("mixtral")
    with pytest.warns(UserWarning, match="stacked experts"):
        plain, tuned = (ql.quantize(copy.deepcopy(dense), CONFIG, ids) for ids in (None, TEXT))
    assert error(tuned, dense) < error(plain, dense)


class Routed(nn.Module):
    """Token t goes to expert t // 6, so a batch skips the experts that it has no token for."""

    def __init__(self):
        super().__init__()
        self.experts, self.after = nn.ModuleList(nn.Linear(32, 32) for _ in range(4)), nn.Linear(32, 32)

    def forward(self, hidden, ids):
        result = torch.zeros_like(hidden)
        for index in (ids // 6).unique().tolist():
            result[ids // 6 == index] = self.experts[index](hidden[ids // 6 == index])
        return hidden + self.after(result)


class RoutedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(24, 32), nn.ModuleList(Routed() for _ in range(2))

    def forward(self, ids):
        hidden = self.embedding(ids)
        for block in self.blocks:
            hidden = block(hidden, ids)
        return hidden


def test_batches_that_take_different_experts_all_count(monkeypatch):
    monkeypatch.setattr(calibrate, "_CPU_BATCH_TOKENS", 1)
    torch.manual_seed(0)
    dense, ids = RoutedModel(), TEXT.flatten().sort(descending=True).values.view(4, -1)
    with pytest.warns(UserWarning, match=r"never reached 2 layers, such as blocks\.0\.experts\.3"):
        tuned = ql.quantize(copy.deepcopy(dense), CONFIG, ids)
    plain = ql.quantize(copy.deepcopy(dense), CONFIG)
    assert relative_error(tuned(UNSEEN), dense(UNSEEN)) < 0.4 * relative_error(plain(UNSEEN), dense(UNSEEN))


@pytest.mark.parametrize(
    ("model_type", "adding"), [("llama", 4), ("gpt2", 4), ("qwen3", 4), ("gemma2", 0), ("gpt_neox", 0)]
)
def test_only_layers_that_add_to_the_stream_aim_at_it(model_type, adding, monkeypatch):
    aimed, add_outputs = set(), Moments.add_outputs
    monkeypatch.setattr(
        Moments, "add_outputs", lambda self, *given: aimed.add(self) or add_outputs(self, *given)
    )
    ql.quantize(tiny_model(model_type), CONFIG, TEXT[:4])
    assert len(aimed) == adding


def test_one_block_is_at_work_at_a_time_and_runs_twice():
    """A block is widened to float32 where it would be moved to a GPU."""
    model, seen = tiny_model(dtype=torch.bfloat16, num_hidden_layers=3), []
    norms = [block.input_layernorm for block in model.model.layers]
    floats = {name: p.data for name, p in model.named_parameters() if "proj" not in name}
    for norm in norms:
        norm.register_forward_hook(lambda *_: seen.append([n.weight.dtype == torch.float32 for n in norms]))
    model.lm_head.register_forward_hook(lambda *_: seen.append("logits"))
    ql.quantize(model, CONFIG, TEXT[:4], device="cpu")
    assert seen == [row for row in torch.eye(3).bool().tolist() for _ in range(2)]
    assert all(model.get_parameter(name).data_ptr() == data.data_ptr() for name, data in floats.items())
    assert {layer.compute_dtype for layer in packed_layers(model).values()} == {torch.bfloat16}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_holds_one_block_and_gives_as_good_a_model():
    dense, seen = tiny_model(num_hidden_layers=3), []
    on_cpu, model = ql.quantize(copy.deepcopy(dense), CONFIG, TEXT), copy.deepcopy(dense)
    norms = [block.input_layernorm for block in model.model.layers]
    for norm in norms:
        norm.register_forward_hook(lambda *_: seen.append(sum(n.weight.is_cuda for n in norms)))
    ql.quantize(model, CONFIG, TEXT, device="cuda")
    assert set(seen) == {1} and not any(tensor.is_cuda for tensor in model.state_dict().values())
    assert error(model, dense) < 1.2 * error(on_cpu, dense)


def test_the_result_is_repeatable_and_the_mode_is_kept():
    first = ql.quantize(tiny_model("gpt2"), CONFIG, TEXT)
    second = tiny_model("gpt2").train()
    state = torch.get_rng_state()
    ql.quantize(second, CONFIG, TEXT.tolist())
    assert_same_state(first, second)
    assert all(module.training for module in second.modules()) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_the_callers_mode_changes_nothing(mode):
    model, expected = (tiny_model(dtype=torch.bfloat16) for _ in range(2))
    with mode():
        ql.quantize(model, CONFIG, TEXT[:4])
    assert_same_state(model, ql.quantize(expected, CONFIG, TEXT[:4]))
    logits(model)


def test_adapted_and_partly_packed_models_are_calibrated():
    dense = tiny_model()
    partly = ql.fuse(ql.quantize(copy.deepcopy(dense), ql.QuantConfig(8, 32, skip="self_attn")))
    adapted = peft.get_peft_model(copy.deepcopy(dense), peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
    plain = ql.quantize(copy.deepcopy(dense), CONFIG)
    for model in (partly, adapted):
        assert len(packed_layers(ql.quantize(model, CONFIG, TEXT))) == 14
        assert error(model, dense) < 0.8 * error(plain, dense)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_failure_halfway_leaves_the_model_as_it_was(failure):
    model = tiny_model(dtype=torch.bfloat16)
    before = copy.deepcopy(model)

    def spoil(module, args, output):
        if failure is KeyboardInterrupt:
            raise KeyboardInterrupt
        return output * torch.inf

    message = r"layers\.1\.mlp\.gate_proj: .*not finite" if failure is ValueError else None
    with model.model.layers[1].post_attention_layernorm.register_forward_hook(spoil):
        with pytest.raises(failure, match=message):
            ql.quantize(model, CONFIG, TEXT)
    assert_same_state(model, before)
    assert not any("forward" in vars(m) or m._forward_pre_hooks for m in model.modules())
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (TEXT[0], r"\[rows, length\], got \[48\]"),
        (TEXT[:0], r"got \[0, 48\]"),
        (TEXT.float(), "float32"),
        ("some text", "this str is no such matrix"),
        ([[1, 2], [3]], "this list is no such matrix"),
        (TEXT + 120, "token id 134"),
        (-TEXT, "token id -14"),
        (TEXT.view(2, -1), "576 tokens, and the model's context is 128"),
    ],
)
def test_bad_calibration_is_named(ids, message):
    with pytest.raises(ValueError, match=message):
        ql.quantize(tiny_model(), CONFIG, ids)


@pytest.mark.parametrize("ids", [TEXT[:1, :1], TEXT[:1, :5], torch.full((8, 48), 90)], ids=["1", "5", "same"])
def test_too_little_text_does_no_harm(ids):
    dense = tiny_model()
    plain, tuned = (ql.quantize(copy.deepcopy(dense), CONFIG, given) for given in (None, ids))
    assert error(tuned, dense) < 1.25 * error(plain, dense)


def test_a_calibrated_mix_exports_to_gptq_exactly(tmp_path):
    config = ql.QuantConfig(2, 16, overrides={"v_proj": {"bits": 4, "group_size": 32}})
    model = ql.quantize(tiny_model(), config, TEXT)
    ql.export(model, tmp_path, "gptq")
    assert_same_state(dense_twin(ql.load(tmp_path, fuse=False)), dense_twin(model))


MIXED = ql.QuantConfig(
    *(4, 32, "nf4"),
    overrides={"mlp": {"bits": 2, "group_size": 16}, "layers.1.*.up_proj": ql.QuantConfig(8, -1)},
    head_bits=8,
)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("route", ["in place", "calibrated", "on load"])
def test_overrides_and_a_packed_head(route, tied, tmp_path):
    model = tiny_model(tie_word_embeddings=tied)
    embedding, head = model.model.embed_tokens.weight.clone(), model.lm_head.weight.clone()
    if route == "on load":
        model.save_pretrained(tmp_path / "float")
        model = ql.load(tmp_path / "float", MIXED, fuse=False)
        assert_same_state(model, ql.quantize(tiny_model(tie_word_embeddings=tied), MIXED))
    else:
        ql.quantize(model, MIXED, TEXT if route == "calibrated" else None)
    formats = {name.removeprefix("model.layers."): str(m.format) for name, m in packed_layers(model).items()}
    assert formats["0.self_attn.q_proj"] == "nf4 g32"
    assert formats["0.mlp.up_proj"] == formats["1.mlp.gate_proj"] == "int2 g16 zero-point"
    assert formats["1.mlp.up_proj"] == "int8 per-channel zero-point"
    assert formats["lm_head"] == "int8 g32 zero-point"
    if route != "calibrated":
        assert relative_error(model.lm_head.dequantize(), head) < 0.01
    model.tie_weights()
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    for format in ("quantlinear", "dense"):
        ql.export(model, tmp_path / format, format)
        assert relative_error(logits(ql.load(tmp_path / format)), logits(model)) < 1e-4


def test_a_calibrated_head_beats_one_without_data():
    dense, config = tiny_model(), ql.QuantConfig(4, 32, skip="model", head_bits=4)
    plain, tuned = (ql.quantize(copy.deepcopy(dense), config, ids) for ids in (None, TEXT))
    assert list(packed_layers(tuned)) == ["lm_head"] and error(tuned, dense) < 0.9 * error(plain, dense)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"overrides": ["mlp"]}, "must map module names"),
        ({"overrides": {"mlp": 2}}, "'mlp': 2"),
        ({"overrides": {"mlp": {"bit": 2}}}, "'bit'"),
        ({"overrides": {"mlp": {"bits": 5}}}, "override for 'mlp': bits.*5"),
        ({"overrides": {"proj": {"bits": 2}}}, "overrides names 'proj'"),
        ({"overrides": {"lm_head": {"bits": 8}}}, "overrides names 'lm_head'"),
        ({"head_bits": True}, "head_bits.*True"),
        ({"head_bits": 8, "skip": "lm_head"}, "skip names the head"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        ql.quantize(tiny_model(), ql.QuantConfig(**settings))

"""Training on packed weights is PEFT's training on the dequantized model."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch.utils.data import default_collate

import quantlinear as ql
from quantlinear.kernels import dense
from quantlinear.ops import Projection, autograd
from tests.adapters import (
    FUSED_CALLS,
    KernelCalls,
    adapted,
    assert_close,
    lora_config,
    quantized,
    randomize,
)
from tests.models import IDS, dense_twin, logits, packed_layers
from tests.oracle import Recipe, random_input, random_weight

RECIPES = Recipe(4, 64, "nf4"), Recipe(4, 16, act_order=True), Recipe(2, 16)


def model_of(recipe, **overrides):
    model = quantized(**overrides)
    for seed, layer in enumerate(packed_layers(model).values()):
        layer.set_packed(random_weight(recipe, layer.out_features, layer.in_features, seed)[0])
    return model


def twin_of(model):
    """PEFT on dense layers, with nothing of ours."""
    return ql.unfuse(dense_twin(model))


def gradients(model, ids=IDS, autocast=None):
    """The trainable tensors' gradients for one batch, with the same dropout each time."""
    torch.manual_seed(0)
    model.zero_grad()
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        loss = model(ids.to(model.device), use_cache=False).logits.float().logsumexp(-1).sum()
    loss.backward()
    return {
        name: p.grad.clone() for name, p in model.named_parameters() if "default" in name and p.requires_grad
    }


def assert_same_gradients(actual, expected, bound=2e-5):
    assert actual.keys() == expected.keys() and actual
    for name, gradient in actual.items():
        assert gradient.dtype == expected[name].dtype
        # With one token, attention ignores q and k.
        if expected[name].norm() > 1e-6:
            assert_close(gradient, expected[name], bound)


def checkpoint(model, reentrant):
    base = model.get_base_model()
    enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_gradients_match_peft_fused_unfused_and_after_generating(recipe, device):
    model = adapted(model_of(recipe), rank_pattern={"k_proj": 3, "up_proj": 17}).to(device).train()
    expected = gradients(twin_of(model))
    assert_same_gradients(gradients(model), expected)
    with KernelCalls() as calls:
        fresh = gradients(ql.fuse(model))
    assert_same_gradients(fresh, expected)
    # The first block's q/k/v need no dX.
    assert calls.loras == FUSED_CALLS and calls.backward == FUSED_CALLS[:0:-1]
    with torch.inference_mode():
        model.eval().generate(IDS.to(device), max_new_tokens=2)
    assert_same_gradients(gradients(model.train()), fresh, 0)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("shape", [(1, 1), (4, 64)])
def test_checkpointing_and_dropout_keep_no_dense_weight(shape, dropout, reentrant):
    model = ql.fuse(adapted(quantized(vocab_size=120), lora_dropout=dropout, r=5)).train()
    ids = torch.randint(120, shape, generator=torch.Generator().manual_seed(0))
    expected = gradients(twin_of(model), ids)
    if reentrant is not None:
        checkpoint(model, reentrant)
    weights = {tuple(sorted(layer.weight.shape)) for layer in packed_layers(model).values()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        with KernelCalls() as calls:
            assert_same_gradients(gradients(model, ids), expected)
    assert calls.weights[:8] == FUSED_CALLS and 3 in calls.backward
    assert saved and not [t for t in saved if t.is_floating_point() and tuple(sorted(t.shape)) in weights]


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"lora_bias": True, "target_modules": ["q_proj", "v_proj"]}, {"bias": "lora_only"}],
    ids=["dora", "lora_bias", "bias"],
)
def test_variants_train_as_in_peft(options):
    model = adapted(quantized("qwen2"), **options).train()
    twin = twin_of(model)
    assert_same_gradients(gradients(ql.fuse(model)), gradients(twin))
    ours, theirs = (m.base_model.model.model.layers[1].self_attn.v_proj.bias for m in (model, twin))
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_two_active_adapters_both_get_gradients():
    model = adapted(quantized())
    model.add_adapter("default_2", lora_config(r=2, lora_alpha=3))
    randomize(model, "default_2", seed=2).base_model.set_adapter(["default", "default_2"])
    expected = gradients(twin_of(model))
    assert len(expected) == 56
    assert_same_gradients(gradients(ql.fuse(model)), expected)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("adapter_dtype", [torch.bfloat16, torch.float32])
def test_the_usual_mix_under_autocast(attention, dropout, adapter_dtype):
    model = quantized(dtype=torch.bfloat16)
    model.set_attn_implementation(attention)
    model = randomize(ql.prepare_for_training(model, lora_config(lora_dropout=dropout)))
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.float()
        elif name.endswith(("lora_A", "lora_B")):
            module.to(adapter_dtype)
    exact = gradients(twin_of(copy.deepcopy(model).float()))
    ours, theirs = (gradients(m, autocast=torch.bfloat16) for m in (model, twin_of(model)))
    assert {gradient.dtype for gradient in ours.values()} == {adapter_dtype}
    ours, theirs, exact = (
        torch.cat([g.flatten().float() for g in found.values()]) for found in (ours, theirs, exact)
    )
    assert torch.dist(ours, exact) <= 1.5 * torch.dist(theirs, exact) <= 0.1 * exact.norm()


def test_the_16_bit_backward_of_gpus(monkeypatch):
    """Its arithmetic, with a CPU's stand-in for the product that sums in float32."""
    dtypes = []

    def product(left, right):
        dtypes.append((left.dtype, right.dtype))
        return dense.product(left.float(), right.float())

    monkeypatch.setattr(autograd, "_has_tensor_cores", lambda tensor: True)
    monkeypatch.setattr(autograd, "product", product)
    results = []
    for dtype in (torch.bfloat16, torch.float64):
        shapes = (40, 128), (8, 128), (96, 8), (3, 128), (96, 3)
        x, *factors = leaves = [
            (random_input(*shape, dtype=torch.bfloat16, seed=seed) / 8).to(dtype).requires_grad_()
            for seed, shape in enumerate(shapes)
        ]
        weights = [random_weight(Recipe(4, 32), 96, 128, seed)[0] for seed in (0, 1)]
        pair = [Projection(weights[i], None, *factors[2 * i : 2 * i + 2], 0.5 + i) for i in (0, 1)]
        grads = [random_input(40, 96, dtype=torch.bfloat16, seed=seed).to(dtype) for seed in (8, 9)]
        results.append(torch.autograd.grad(ql.ops.fused_linear(x, pair), leaves, grads))
    assert set(dtypes) == {(torch.bfloat16, torch.bfloat16)}
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 6e-3)


def test_prepare_for_training_upcasts_nothing():
    config = lora_config(target_modules="all-linear")
    model = ql.prepare_for_training(quantized(dtype=torch.bfloat16), config, checkpointing=False)
    assert isinstance(model, peft.PeftModel) and model.training and config.target_modules == "all-linear"
    floats = {(p.requires_grad, p.dtype) for p in model.parameters() if p.is_floating_point()}
    assert floats == {(True, torch.float32), (False, torch.bfloat16)}
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    with KernelCalls() as calls:
        assert len(gradients(ql.prepare_for_training(model, config, name="default_2"))) == 28
    # Checkpointing runs each block again, but for its last layer, whose result backward does not need.
    assert calls.loras == calls.weights == FUSED_CALLS + [3, 1, 2] * 2


def test_a_whole_model_can_be_frozen_and_thawed():
    model = ql.prepare_for_training(quantized("qwen2"), lora_config())
    for part in (model, model.get_base_model(), model.get_base_model().model):
        for wanted in (False, True):
            assert part.requires_grad_(wanted) is part
            assert all(p.requires_grad == (wanted and p.is_floating_point()) for p in part.parameters())


def test_an_average_of_an_adapted_model_has_the_mean_adapter():
    model = randomize(ql.prepare_for_training(quantized(), lora_config())).eval()
    averaged, expected = torch.optim.swa_utils.AveragedModel(model), logits(model)
    logits(averaged.module)  # which fills fusion's memos
    for factor in (0.5, 3):
        for key, parameter in model.named_parameters():
            parameter.data *= factor if "lora_B" in key else 1
        averaged.update_parameters(model)
    assert_close(logits(averaged.module), expected)


@pytest.mark.parametrize("prepare", [ql.prepare_for_training, peft.get_peft_model])
def test_distributed_data_parallel_takes_the_model(prepare):
    model = randomize(prepare(quantized(), lora_config()))
    expected = gradients(model)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            model.zero_grad()
            parallel(IDS, use_cache=False).logits.logsumexp(-1).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same_gradients({name: p.grad for name, p in model.named_parameters() if p.requires_grad}, expected)


def test_an_injected_adapter_can_go_on_training(tmp_path):
    source = adapted(quantized())
    source.save_pretrained(tmp_path)
    model = ql.prepare_for_training(ql.inject_lora(quantized(), tmp_path))
    assert_same_gradients(gradients(model), gradients(source))


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (None, ValueError, "pass a peft.LoraConfig"),
        ({"r": 4}, TypeError, "got dict"),
        (lora_config(init_lora_weights="pissa"), ValueError, "PiSSA"),
        (lora_config(target_modules=["q_proj", "input_layernorm"]), ValueError, "not supported"),
    ],
)
def test_a_refused_config_leaves_the_model_alone(config, error, message):
    model = quantized()
    keys = list(model.state_dict())
    with pytest.raises(error, match=message):
        ql.prepare_for_training(model, config)
    assert list(model.state_dict()) == keys and not hasattr(model, "peft_config")


def train(model, folder, **options):
    settings = {"max_steps": 12, "per_device_train_batch_size": 2, "learning_rate": 2e-2, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder, **settings | options, save_steps=12, use_cpu=True, report_to="none", disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in IDS]
    trainer = transformers.Trainer(model, arguments, default_collate, data)
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def plainly(model, config):
    return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config)


@pytest.mark.parametrize("prepare", [ql.prepare_for_training, plainly])
def test_a_run_follows_the_dense_run_and_peft_alone_loads_it(prepare, tmp_path):
    base, curves = model_of(Recipe(2, 16)), []
    reader = dense_twin(base)
    for folder, wrap, model in (("dense", peft.get_peft_model, dense_twin(base)), ("packed", prepare, base)):
        torch.manual_seed(0)
        model = wrap(model, lora_config(target_modules="all-linear", lora_dropout=0.1))
        curves.append(train(model, tmp_path / folder))
    assert curves[0][-1] < 0.7 * curves[0][0]
    torch.testing.assert_close(curves[1], curves[0], rtol=1e-3, atol=0)
    saved = tmp_path / "packed" / "checkpoint-12"
    assert not (saved / "model.safetensors").exists()
    assert_close(logits(peft.PeftModel.from_pretrained(reader, saved)), logits(model.eval()))


def test_trainer_in_bfloat16(tmp_path):
    model = ql.prepare_for_training(quantized(dtype=torch.bfloat16), lora_config())
    curve = train(model, tmp_path, bf16=True)
    assert curve[-1] < 0.7 * curve[0]

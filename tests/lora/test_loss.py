"""The loss that `prepare_for_training` installs is transformers' own, in less memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.loss.loss_utils import ForCausalLMLoss

import quantlinear as ql
from quantlinear.lora import loss
from tests.adapters import lora_config, quantized
from tests.models import IDS
from tests.oracle import generator


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 5 * 128)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_items_in_batch": torch.tensor(50)}, {"num_items_in_batch": 7, "shift_labels": IDS}],
    ids=["mean", "accumulated", "shifted"],
)
@pytest.mark.parametrize("ignored", [4, 12])
def test_values_and_gradients_are_transformers(dtype, options, ignored):
    logits = (8 * torch.randn(2, 12, 128, generator=generator(0))).to(dtype).requires_grad_()
    labels = IDS.masked_fill(torch.arange(12) < ignored, -100)
    results = []
    for function in (loss.causal_loss, ForCausalLMLoss):
        value = function(logits, labels, 128, **options)
        results.append((value, *torch.autograd.grad(3 * value, logits)))
    torch.testing.assert_close(*results, equal_nan=True)  # the mean of no token is NaN
    assert results[0][1].isfinite().all()


def test_second_derivatives():
    logits = torch.randn(2, 12, 128, generator=generator(0), requires_grad=True)
    results = []
    for function in (loss.causal_loss, ForCausalLMLoss):
        (first,) = torch.autograd.grad(function(logits, IDS, 128), logits, create_graph=True)
        results.append(torch.autograd.grad(1e3 * first.square().sum(), logits))
    torch.testing.assert_close(*results)


def test_a_step_holds_no_float32_copy_of_the_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if getattr(result, "dtype", None) == torch.float32 and result.shape[-1:] == (128,):
                sizes.append(result.numel())
            return result

    model = ql.prepare_for_training(quantized(dtype=torch.bfloat16), lora_config())
    with Watch():
        model(IDS, labels=IDS).loss.backward()
    assert max(sizes) == 5 * 128


def test_a_loss_of_the_users_own_stays():
    model = quantized()
    model.loss_function = lambda logits, **kwargs: logits.sum()
    output = ql.prepare_for_training(model, lora_config())(IDS, labels=IDS)
    assert output.loss == output.logits.sum()

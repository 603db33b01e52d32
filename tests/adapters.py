"""Tiny quantized models, random adapters for them, and a count of the kernel calls that they make."""

import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import quantlinear as ql
from tests.models import dense_twin, logits, relative_error, tiny_model

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The weights in each call of a two-block model.
FUSED_CALLS = [3, 1, 2, 1] * 2
UNFUSED_CALLS = [1] * 14


class KernelCalls(TorchDispatchMode):
    """Records each forward call's number of weights, LoRAs and its activation, and each dX call's weights."""

    def __init__(self):
        super().__init__()
        self.weights, self.loras, self.activations, self.backward = [], [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.quantlinear.linear.default:  # not yet decomposed in inference mode
            with self:
                return function.decompose(*args)
        if function is torch.ops.quantlinear.linear_forward.default:
            self.weights.append(len(args[2]))
            self.loras.append(sum(factor is not None for factor in args[1][7::8]))
            self.activations.append(args[4])
        elif function is torch.ops.quantlinear.linear_single.default:
            self.weights.append(1)
            self.loras.append(0)
            self.activations.append(0)
        elif function is torch.ops.quantlinear.linear_backward.default:
            self.backward.append(len(args[2]))
        return function(*args, **(kwargs or {}))


def calls_of(model):
    with KernelCalls() as calls:
        logits(model)
    return calls


def quantized(model_type="llama", config=None, **overrides):
    return ql.quantize(tiny_model(model_type, **overrides), config or ql.QuantConfig(4, 32))


def lora_config(**options):
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**defaults | options)


def randomize(model, name="default", seed=1, std=0.05):
    """Give every tensor of an adapter its own values, so that none is a no-op."""
    rng = torch.Generator().manual_seed(seed)
    for key, parameter in model.named_parameters():
        if name in key.split("."):
            noise = torch.randn(parameter.shape, generator=rng).to(parameter) * std
            parameter.data = noise if "lora_A" in key or "lora_B" in key else parameter.data + noise
    return model


def adapted(model, seed=1, **options):
    return randomize(peft.get_peft_model(model, lora_config(**options)), seed=seed).eval()


def save_adapter(folder, model_type="llama", seed=1, **options):
    """An adapter that PEFT alone wrote, and the logits that PEFT gives with it on the dequantized model."""
    model = adapted(dense_twin(quantized(model_type)), seed, **options)
    model.save_pretrained(folder)
    return logits(model)


def assert_close(actual, expected, bound=1e-5):
    assert actual.shape == expected.shape
    assert relative_error(actual.detach().cpu(), expected.detach().cpu()) <= bound


def assert_as_dense(model, bound=1e-5):
    """The model gives what transformers and PEFT give on its dequantized weights."""
    assert_close(logits(model), logits(ql.unfuse(dense_twin(model))), bound)

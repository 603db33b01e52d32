"""Whatever a forward or a hook does, fusing does not change the result."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quantlinear as ql
from quantlinear.ops import Activation
from tests.adapters import FUSED_CALLS, KernelCalls, adapted, assert_close, calls_of, quantized
from tests.models import IDS, logits
from tests.oracle import random_input


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (ql.QuantLinear.from_linear(nn.Linear(32, 32)) for _ in range(3))
        self.act, self.dropout, self.limit, self.count = nn.SiLU(), nn.Dropout(0.5), None, 0

    def forward(self, x):
        return x


def gated(self, x):
    return self.c(self.act(self.a(x)) * self.b(x))


def gated_in_reverse(self, x):
    up, gate = self.a(x), self.b(x)
    return self.c(up * F.gelu(gate, approximate="tanh"))


def clamped(self, x):
    return self.c(self.act(self.a(x)) * self.b(x).clamp(max=0.3))


def scaled_input(self, x):
    x = x * 2
    return self.c(self.act(self.a(x)) * self.b(x))


def with_a_setting(self, x):
    hidden = self.act(self.a(x)) * self.b(x)
    return self.c(hidden if self.limit is None else hidden.clamp(max=self.limit))


def with_dropout(self, x):
    return self.c(self.dropout(self.act(self.a(x)) * self.b(x)))


def with_a_residual(self, x):
    return x + self.c(self.act(self.a(x)) * self.b(x))


def cross_attention(self, x):
    memory = x.flip(0)
    return self.a(x) + self.b(memory) * self.c(memory)


def changed_in_place(self, x):
    first = self.a(x)
    x.mul_(2)
    return first + self.b(x)


def changed_through_an_alias(self, x):
    alias = x[:1]
    first = self.a(x)
    alias += 1
    return first + self.b(x)


def rebound(self, x):
    first = self.a(x)
    x = x + 1
    return first + self.b(x)


def called_twice(self, x):
    return self.a(x).mul_(2) + self.a(x) + self.b(x) + self.b(x)


def under_autocast(self, x):
    with torch.autocast("cpu", torch.float16):
        first = self.a(x)
    return first + self.b(x)


def inspects_a_child(self, x):
    return self.a(x) + self.b(x) + self.c(x) * isinstance(self.c, nn.Linear)


def inspects_itself(self, x):
    return self.a(x) + self.b(x) * isinstance(self, Parent)


def keeps_state(self, x):
    self.count += 1
    return self.a(x) + self.b(x) * self.count


FORWARDS = {
    gated: ([2, 1], Activation.SILU),
    gated_in_reverse: ([2, 1], Activation.GELU_TANH),
    clamped: ([2, 1], 0),
    scaled_input: ([2, 1], 0),
    with_a_setting: ([2, 1], 0),
    with_dropout: ([2, 1], 0),
    with_a_residual: ([2, 1], 0),
    cross_attention: ([1, 2], 0),
    changed_in_place: ([1, 1], 0),
    changed_through_an_alias: ([1, 1], 0),
    rebound: ([1, 1], 0),
    called_twice: ([2, 2, 1], 0),
    under_autocast: ([1, 1], 0),
    inspects_a_child: ([2, 1], 0),
    inspects_itself: ([1, 1], 0),
    keeps_state: ([2], 0),
}


def parent_with(forward):
    return type("Parent", (Parent,), {"forward": forward})().eval()


def run(module):
    torch.manual_seed(0)
    return module(random_input(4, 32))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("forward", FORWARDS, ids=lambda forward: forward.__name__)
def test_only_what_is_proved_is_fused(forward, mode):
    plain, fused = parent_with(forward), ql.fuse(parent_with(forward))
    for module in (plain, fused):
        module.train().limit = 0.01
    with mode():
        with KernelCalls() as calls:
            result = run(fused)
        assert_close(result, run(plain))
        assert_close(run(fused), run(plain))
    assert (calls.weights, calls.activations[0]) == FORWARDS[forward]


@pytest.mark.parametrize("forward", [gated, cross_attention, inspects_a_child, inspects_itself, keeps_state])
@torch.no_grad()
def test_a_traced_forward_does_the_same(forward):
    plain, fused = parent_with(forward), ql.fuse(parent_with(forward))
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    for _ in range(2):
        assert_close(run(compiled), run(plain))
    assert fused.count == plain.count


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.PReLU(), nn.Hardswish(), nn.GELU(), nn.GELU("tanh")])
@pytest.mark.parametrize("replaced_later", [False, True])
@torch.no_grad()
def test_the_activation_is_the_modules_own(activation, replaced_later):
    plain, fused = parent_with(gated), ql.fuse(parent_with(gated))
    plain.act = fused.act = activation
    with KernelCalls() as calls:
        assert_close(run(fused if replaced_later else ql.fuse(fused)), run(plain))
    assert bool(calls.activations[0]) == (isinstance(activation, nn.GELU) and not replaced_later)


def test_explain_gives_the_obstacle():
    class Derived(Parent):
        def forward(self, x):
            return self.a(x) + self.b(x) + super().forward(x)

    assert "unfused: Derived uses super()" in ql.explain(ql.fuse(Derived()))
    module = ql.fuse(parent_with(gated))
    module.forward = lambda x: x
    assert "unfused: Parent has a replaced forward" in ql.explain(module)


def double_input_in_place(module, args, output):
    args[0].mul_(2)


INTERCEPTIONS = {
    "output": lambda module: module.register_forward_hook(lambda module, args, output: output * 2),
    "input": lambda module: module.register_forward_pre_hook(lambda module, args: (args[0] * 2,)),
    "input in place": lambda module: module.register_forward_hook(double_input_in_place),
    "keywords": lambda module: module.register_forward_hook(
        lambda module, args, kwargs, output: output * (2 + len(kwargs)), with_kwargs=True
    ),
    "forward": lambda module: setattr(module, "forward", lambda x: type(module).forward(module, x) * 2),
}
PLACES = [
    *("self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.act_fn"),
    *(f"mlp.gate_proj.{part}" for part in ("base_layer", "lora_A.default", "lora_B.default")),
    *("self_attn.q_proj.lora_dropout.default", "mlp.down_proj.base_layer"),
]


@pytest.fixture(scope="module")
def model():
    return adapted(quantized(), target_modules=["q_proj", "v_proj", "gate_proj", "down_proj"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", INTERCEPTIONS)
def test_a_hook_added_after_fusing_runs(model, kind, mode):
    untouched = logits(ql.fuse(model))
    for place in PLACES:
        module = model.base_model.model.model.layers[0].get_submodule(place)
        assert torch.equal(logits(model), untouched)
        handle = INTERCEPTIONS[kind](module)
        with mode():
            fused = model(IDS).logits
            assert_close(fused, ql.unfuse(model)(IDS).logits)
        ql.fuse(model)
        handle.remove() if handle else delattr(module, "forward")
        assert kind == "input in place" or not torch.allclose(fused, untouched)


def test_a_watched_layer_is_still_grouped_and_sees_its_own_values():
    model, seen = ql.fuse(quantized()), []
    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda module, args, output: seen.append((args[0], output)))
    assert calls_of(model).weights == FUSED_CALLS
    ((input, output),) = seen
    assert_close(output, layer.forward(input))
    assert "still called as modules: up_proj has a hook" in ql.explain(model)


def test_global_and_backward_hooks_run():
    model, seen = ql.fuse(quantized()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        logits(model)
        assert "a global module hook" in ql.explain(model)
    assert seen.count(ql.QuantLinear) == 14
    model.model.layers[0].self_attn.k_proj.register_full_backward_hook(lambda *_: seen.append("backward"))
    model(IDS).logits.sum().backward()
    assert seen.count("backward") == 1

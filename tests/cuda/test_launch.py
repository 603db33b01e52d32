"""The launcher: which launches a call makes, the kept plans, and the way in from the dispatcher."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quantlinear import ops
from quantlinear.kernels import Activation, FallbackWarning, gpu
from quantlinear.kernels.call import Call
from quantlinear.kernels.cuda import backend, plan
from quantlinear.kernels.cuda.plan import Config
from quantlinear.weight import WeightFormat
from tests.cuda import emulator
from tests.cuda.cases import case, check
from tests.oracle import Recipe, assert_matches, random_input, random_weight


def launched():
    return [name.partition("<")[0] for name in emulator.take_launches()]


@pytest.mark.parametrize(
    ("act_order", "ranks", "activation", "config", "expected"),
    [
        (False, (0, 0, 0), Activation.NONE, Config(1, 1, 4, 4), "matmul"),
        (False, (4, 0, 17), Activation.NONE, Config(1, 1, 4, 4), "prepare matmul"),
        (False, (0, 0), Activation.SILU, Config(1, 2, 2, 4), "matmul"),
        (False, (0, 0, 0), Activation.NONE, Config(1, 1, 2, 4, splits=2), "matmul finish"),
        (True, (0, 0), Activation.SILU, Config(1, 2, 2, 4, gathers=True), "matmul"),
        (True, (8, 3), Activation.SILU, Config(1, 2, 2, 4), "prepare matmul"),
    ],
)
def test_the_launches_of_a_call(emulated, act_order, ranks, activation, config, expected):
    cases = [case(Recipe(act_order=act_order), 128, 512, seed, rank=rank) for seed, rank in enumerate(ranks)]
    launched()
    check(emulated, random_input(2, 512, dtype=torch.float16), cases, activation, config)
    assert launched() == expected.split()


def test_tokens_are_the_fastest_index_of_the_grid(emulated):
    x = random_input(20, 256, dtype=torch.float16)
    check(emulated, x, [case(Recipe(), 160, 256)], config=Config(1, 1, 2, 3))
    assert emulator.last_grid() == (3, 5, 1)


def test_more_outputs_than_a_grid_holds_go_to_the_next_back_end():
    for outputs, taken in ((32 * 65535, True), (32 * 65535 + 1, False)):
        call = Call.plain(WeightFormat(128, outputs, 128, 4, 128), torch.float16, 1)
        assert (plan.variant(emulator.H100, call) is not None) == taken


def test_all_that_bypasses_the_ring_is_prefetched(emulated):
    projection, _ = layer = case(Recipe(2, 16, "coded"), 96, 256, bias=torch.float32, rank=4)
    check(emulated, random_input(2, 256, dtype=torch.float16), [layer], config=Config(2, 2, 2, 3))
    for tensor in (projection.weight.scales, projection.weight.qzeros, projection.bias, projection.lora_b):
        assert emulator.prefetched_bytes(tensor) == tensor.nbytes


@pytest.fixture
def dispatched(emulated, monkeypatch):
    """The op on the real dispatcher, with the emulator as its GPU. Gives the plans that Python made."""
    planned, real = [], backend.Cuda._plan
    for instance in (backend.checked, backend.forward.__self__):
        monkeypatch.setattr(instance, "runtime", emulated.runtime)
    monkeypatch.setattr(
        backend.Cuda, "_plan", lambda *arguments: planned.append(arguments) or real(*arguments)
    )
    with ops.use_backend(gpu.Dispatcher(emulated.device, emulated.gpu)):
        yield planned


def test_a_call_is_checked_and_planned_once_and_then_replayed(dispatched):
    for seed in range(3):
        (projection, apply), x = (
            case(Recipe(), 96, 256, seed, torch.float32, 4),
            random_input(2, 3, 256, seed=seed).half(),
        )
        assert_matches(ops.fused_linear(x, [projection])[0], apply(x))
        assert len(dispatched) == 2  # the check, and the first call
    operands = [*projection.weight.operands, *projection[1:4]]
    (y,) = torch.ops.quantlinear.linear_forward(x, operands, [projection.weight.format.code], [0.75], 0)
    assert_matches(y, apply(x))
    assert len(dispatched) == 2


def test_a_kept_plan_serves_only_its_own_calls(dispatched):
    options = {"recipe": Recipe(), "outputs": 288, "inputs": 256}
    changes = [{}, {"outputs": 300}, {"inputs": 384}, {"rank": 2}, {"rank": 3}, {"bias": torch.float16}]
    changes += [{"recipe": recipe} for recipe in (Recipe(2), Recipe(group_size=32), Recipe(act_order=True))]
    for change in changes:
        for rows, dtype in ((1, torch.float16), (1, torch.bfloat16), (9, torch.float16)):
            projection, apply = case(**options | change)
            x = random_input(rows, projection.weight.format.in_features, dtype=dtype)
            dispatched.clear()
            assert_matches(ops.fused_linear(x, [projection])[0], apply(x))
            assert dispatched


def test_replay_leaves_errors_tracing_and_gradients_to_the_op(dispatched):
    weight, dense = random_weight(Recipe(), 288, 256)
    x = random_input(2, 256, dtype=torch.float16)
    y = ops.linear(x, weight)
    assert torch.equal(ops.linear(x.T.contiguous().T, weight), y)
    assert ops.linear(x[:0], weight).shape == (0, 288)
    with pytest.raises(ValueError, match="256 features"):
        ops.linear(x[:, :128], weight)
    with pytest.raises(ValueError, match="meta"):
        ops.linear(x, weight, torch.empty(288, device="meta"))

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    seen = []
    with Recorder():
        ops.fused_linear(x, [ops.Projection(weight)])
    assert seen == [torch.ops.quantlinear.linear_single.default]
    assert torch.equal(
        torch.compile(lambda x: ops.linear(x, weight), fullgraph=True, backend="aot_eager")(x), y
    )
    assert ops.linear(x.requires_grad_(), weight).grad_fn is not None
    assert_matches(y, x.double() @ dense.T)


def test_forcing_a_back_end_drops_the_kept_plans(dispatched):
    weight, x = random_weight(Recipe(), 64, 256)[0], random_input(1, 256, dtype=torch.float16)
    ops.linear(x, weight)
    with ops.use_backend(emulator.cuda(Config(1, 1, 1, 3, splits=2))):
        launched()
        ops.linear(x, weight)
        assert launched() == ["matmul", "finish"]


def test_threads_without_a_context_can_launch(dispatched):
    (projection, apply), x = case(Recipe(), 96, 256, rank=2), random_input(3, 256, dtype=torch.float16)
    with ThreadPoolExecutor(4) as pool:
        for (y,) in pool.map(lambda _: ops.fused_linear(x, [projection]), range(12)):
            assert_matches(y, apply(x))


def test_a_missing_driver_warns_once_and_the_next_back_end_runs(dispatched, emulated, monkeypatch, tmp_path):
    runtime = emulator.Runtime(emulated.gpu)
    runtime.driver = str(tmp_path / "libcuda.so.1")
    monkeypatch.setattr(backend.forward.__self__, "runtime", runtime)
    monkeypatch.setitem(gpu.BACKENDS, "triton", gpu.BACKENDS["triton"]._replace(variant=lambda *_: None))
    monkeypatch.setitem(gpu.BACKENDS, "dense", gpu.BACKENDS["triton"])
    (projection, apply), x = case(Recipe(), 96, 256), random_input(3, 256, dtype=torch.float16)
    with pytest.warns(FallbackWarning, match="cuda back end failed .*cannot open the CUDA driver") as caught:
        for _ in range(2):
            assert_matches(ops.fused_linear(x, [projection])[0], apply(x))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("cause", "kind", "words"),
    [
        (RuntimeError("an illegal memory access"), RuntimeError, "illegal memory access"),
        (torch.OutOfMemoryError("Tried to allocate"), torch.OutOfMemoryError, "Tried to allocate"),
        (None, torch.OutOfMemoryError, "out of memory.* 64 bytes"),
    ],
)
def test_a_failed_allocation_is_raised_as_its_cause(monkeypatch, cause, kind, words):
    monkeypatch.setattr(torch, "empty", Mock(side_effect=cause))
    with pytest.raises(RuntimeError, match=words) as caught, backend._typed_errors(torch.device("cpu")):
        raise RuntimeError("torch could not allocate 64 bytes for shape [1, 32]")
    assert caught.type is kind and torch.empty.call_args.args == (64,)

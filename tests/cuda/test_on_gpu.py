"""What only a GPU can show: graphs, streams, several devices and the first call. All skip without one."""

import json
import os
import subprocess
import sys

import pytest
import torch

from quantlinear import ops
from quantlinear.kernels import Activation, describe
from tests.cuda.cases import ACTIVATIONS, case
from tests.oracle import Recipe, assert_matches, random_input, random_weight

CYCLES = 200_000_000  # a tenth of a second


def test_these_kernels_are_the_ones_that_run(gpu):
    weight = random_weight(Recipe(), 512, 512)[0].to(gpu.device)
    assert describe(weight, torch.float16, 1).startswith("cuda decode")
    assert describe(weight, torch.bfloat16, 64).startswith("cuda small batch")


@pytest.mark.parametrize("rank", [0, 16])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_graph_survives_a_larger_eager_call(gpu, rows, rank):
    (gate, apply_gate), (up, apply_up) = (
        case(Recipe(act_order=True), 512, 4096, s, rank=rank) for s in (0, 1)
    )
    projections = [gpu.move(gate), gpu.move(up)]
    x = random_input(rows, 4096, dtype=torch.float16).to(gpu.device)
    ops.fused_linear(x, projections, Activation.SILU)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (y,) = ops.fused_linear(x, projections, Activation.SILU)
    for seed, larger in ((2, 100), (3, 1000)):
        ops.fused_linear(x[:1].repeat(larger, 1), projections, Activation.SILU)
        fresh = random_input(rows, 4096, dtype=torch.float16, seed=seed)
        x.copy_(fresh)
        graph.replay()
        assert torch.equal(y, ops.fused_linear(x, projections, Activation.SILU)[0])
        assert_matches(y, ACTIVATIONS[Activation.SILU](apply_gate(fresh)) * apply_up(fresh))


def test_a_call_waits_for_a_slow_producer_on_its_stream(gpu):
    projection, apply = case(Recipe(), 512, 4096, rank=8)
    projection, values = gpu.move(projection), random_input(4, 4096, dtype=torch.float16)
    source, x = values.to(gpu.device), torch.zeros_like(values, device=gpu.device)
    ops.fused_linear(x, [projection])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        x.copy_(source)
        (y,) = ops.fused_linear(x, [projection])
    stream.synchronize()
    assert_matches(y, apply(values))


@pytest.mark.parametrize("rows", [1, 48])
def test_one_layer_on_two_streams_at_once(gpu, rows):
    projection, apply = case(Recipe(), 512, 8192, rank=8)
    projection = gpu.move(projection)
    inputs = [random_input(rows, 8192, dtype=torch.float16, seed=seed).to(gpu.device) for seed in (1, 2)]
    ops.fused_linear(inputs[0], [projection])
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for stream, x in zip(streams, inputs, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES)  # so that both queues fill before either runs
            results.append([ops.fused_linear(x, [projection])[0] for _ in range(200)])
    torch.cuda.synchronize()
    for x, (first, *others) in zip(inputs, results, strict=True):
        assert_matches(first, apply(x.cpu()))
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("rows", [1, 48, 600])
def test_a_layer_on_another_device_than_the_current(gpu, rows):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weight, dense = random_weight(Recipe(), 512, 1024)
    values, grad = random_input(rows, 1024).half(), random_input(rows, 512, seed=2).half()
    with torch.cuda.device(0):
        x = values.to("cuda:1").requires_grad_()
        y = ops.linear(x, weight.to("cuda:1"))
        y.backward(grad.to("cuda:1"))
        assert torch.cuda.current_device() == 0
    assert_matches(y, values.double() @ dense.T)
    assert_matches(x.grad, grad.double() @ dense)


FIRST_USE = """
import json, time, warnings, torch, quantlinear as ql
from quantlinear.kernels import FallbackWarning
from quantlinear.kernels.cuda import compiler

warnings.simplefilter("error", FallbackWarning)
compiles, real = [], compiler.compile_kernel
compiler.compile_kernel = lambda *arguments: compiles.append(1) or real(*arguments)
layer = ql.QuantLinear(4096, 4096, config=ql.QuantConfig(), device="cuda", dtype=torch.float16)
x = torch.ones(2048, 4096, device="cuda", dtype=torch.float16)
with torch.no_grad():
    start = time.perf_counter()
    layer(x[:1]).cpu()
    seconds = time.perf_counter() - start
    for rows in range(1, 2049):
        layer(x[:rows])
torch.cuda.synchronize()
print(json.dumps([seconds, len(compiles)]))
"""


def test_an_empty_cache_fills_quickly_and_once(gpu, tmp_path):
    environment = {**os.environ, "QUANTLINEAR_CACHE": str(tmp_path)}
    (seconds, compiles), (_, later_compiles) = (
        json.loads(subprocess.check_output([sys.executable, "-c", FIRST_USE], env=environment))
        for _ in range(2)
    )
    assert seconds < 10 and 1 <= compiles <= 7 and later_compiles == 0

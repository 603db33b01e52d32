"""The layer under compilers, threads and other processes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.data import DataLoader

from quantlinear.ops import Projection
from quantlinear.ops.operands import flatten
from tests.layer.helpers import known_layer
from tests.oracle import Recipe, assert_matches, random_input

ROOT = Path(__file__).parents[2]


def is_simulated(request):
    return request.node.callspec.params["device"] in ("triton", "cuda-emulator")


@pytest.mark.parametrize("recipe", [Recipe(4, 64), Recipe(2, 16, "coded", act_order=True)], ids=str)
def test_compiles_before_any_eager_call_into_two_graphs(recipe, device):
    torch.compiler.reset()
    layer, dense = known_layer(device, recipe, bias=True)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), backend=counter, fullgraph=True, dynamic=True
    )
    for rows in (5, 1, 2, 17, 300):
        x = random_input(rows, 128).to(device).requires_grad_()
        y = compiled(x)
        y.sum().backward()
        assert_matches(y, x.cpu().double() @ dense.T + layer.bias.cpu())
        assert_matches(x.grad, dense.sum(0).expand(rows, 128))
    assert counter.frame_count <= 2


def test_compiles_with_inductor_over_layers_of_several_formats():
    torch.compiler.reset()
    x = random_input(3, 128)
    for recipe in (Recipe(4, 64), Recipe(2, 32, "symmetric"), Recipe(4, 32, "nf4")):
        layer, dense = known_layer("cpu", recipe)
        with torch.no_grad():
            assert_matches(torch.compile(layer, fullgraph=True, dynamic=True)(x), x.double() @ dense.T)


def test_opcheck(device):
    layer, _ = known_layer(device, Recipe(4, 32, act_order=True), 24, 64, bias=True)
    x, grad = random_input(3, 64).to(device), random_input(3, 24).to(device)
    weight, registered = layer.packed, torch.ops.quantlinear
    arguments = flatten([Projection(weight, layer.bias.detach())] * 2)
    torch.library.opcheck(registered.linear_forward, (x, *arguments, 1))
    torch.library.opcheck(registered.linear_single, (x, *weight.operands, None, weight.format.code))
    torch.library.opcheck(registered.linear_backward, ([grad], list(weight.operands), [weight.format.code]))
    torch.library.opcheck(registered.dequantize, (list(weight.operands), weight.format.code, torch.float16))
    torch.library.opcheck(
        registered.linear, (x.requires_grad_(), *flatten([Projection(weight, layer.bias)]), 0)
    )


def digests(device, calls):
    """The distinct results of repeated calls, on each side of the kernels' main threshold."""
    layer, _ = known_layer(device, outputs=512, inputs=512)
    inputs = [
        random_input(rows, 512, dtype=dtype).to(device)
        for rows, dtype in ((1, torch.float32), (9, torch.float16))
    ]
    return {hash(tuple(value for x in inputs for value in layer(x).flatten().tolist())) for _ in range(calls)}


def test_repeated_calls_give_the_same_bits_in_two_processes(device, request):
    program = (
        "import sys; from tests.conftest import BACKENDS; from tests.layer.test_runtime import digests\n"
        "device, context = BACKENDS[sys.argv[1]]()\n"
        "with context: print(*digests(device, 1))"
    )
    command = [sys.executable, "-c", program, request.node.callspec.params["device"]]
    other = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
    assert digests(device, 3 if is_simulated(request) else 200) == {int(other.stdout)}


def test_several_threads_share_a_layer(device, request):
    if is_simulated(request):
        pytest.skip("the simulator itself keeps global state")
    layer, dense = known_layer(device, outputs=512, inputs=512)
    inputs = [random_input(1 + seed % 9, 512, dtype=torch.bfloat16, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: layer(x.to(device)), inputs), strict=True):
            assert_matches(y, x.double() @ dense.T)


def test_a_data_loader_worker_calls_a_used_layer(device):
    if device.type != "cpu":
        pytest.skip("a forked worker cannot use CUDA")
    layer, dense = known_layer(device, outputs=512, inputs=512)
    x = random_input(4, 512)
    layer(x)  # starts the thread pool that a fork does not inherit
    loader = DataLoader(
        [x], None, num_workers=1, collate_fn=layer, timeout=60, multiprocessing_context="fork"
    )
    assert_matches(next(iter(loader)), x.double() @ dense.T)


def run_python(program, **options):
    return subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True, text=True, **options
    )


def test_missing_native_kernels_warn_once_with_cause_and_cure():
    result = run_python(
        "import sys, warnings; sys.modules['quantlinear._native'] = None; warnings.simplefilter('always')\n"
        "from tests.layer.helpers import known_layer; from tests.oracle import *\n"
        "layer, dense = known_layer('cpu'); x = random_input(2, 128)\n"
        "for _ in range(3): assert_matches(layer(x), x.double() @ dense.T)"
    )
    assert result.stderr.count("FallbackWarning") == 1
    assert "were not built" in result.stderr and "Install a C++17 compiler" in result.stderr


def test_import_loads_torch_alone_and_a_call_needs_no_home():
    result = run_python(
        "import os, sys; os.environ['HOME'] = '/proc/none'; import torch, quantlinear as ql\n"
        "print(ql.QuantLinear(64, 3)(torch.ones(64)).tolist(), torch.cuda.is_initialized(),\n"
        "      {'transformers', 'peft', 'triton', 'accelerate'} & set(sys.modules))"
    )
    assert result.stdout.strip() == "[0.0, 0.0, 0.0] False set()"


def test_forward_mode_and_function_transforms():
    layer, dense = known_layer("cpu", bias=True)
    x, tangent = random_input(3, 128), random_input(3, 128, seed=2)
    assert_matches(torch.func.jvp(layer, (x,), (tangent,))[1], tangent.double() @ dense.T)
    with torch.no_grad(), forward_ad.dual_level():
        assert_matches(
            forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent)))[1], tangent.double() @ dense.T
        )
    assert_matches(torch.func.vmap(torch.func.jacrev(layer))(x), dense.expand(3, -1, -1))

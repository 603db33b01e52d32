"""The choice of a GPU back end, its first-use check and the dense route, all on CPU tensors."""

import ctypes
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from quantlinear import ops
from quantlinear.kernels import Activation, FallbackWarning, Projection, choice, cublas, dense, gpu, reference
from quantlinear.kernels.call import Call, Extras, Gpu
from quantlinear.kernels.fallback import warn_fallback
from quantlinear.kernels.verify import BOUNDS, measure_error
from quantlinear.weight import Offsets, from_codes
from tests.oracle import DTYPES, RECIPES, Recipe, assert_matches, random_input, random_weight

CPU = torch.device("cpu")
H100, T4, MI300 = Gpu("cuda", 90, 132), Gpu("cuda", 75, 40), Gpu("hip", 94, 304)
WEIGHT, MATRIX = random_weight(Recipe(3, 32), 96, 128)  # 3 bits: only Triton has a fused kernel


@pytest.fixture(autouse=True)
def matmul_with_float32_results():
    """torch has this op on GPUs only."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
        yield


class Cublas:
    """cuBLAS as its manual defines it, on host memory and behind the signatures that the package declares."""

    def __init__(self):
        self.math_mode = self.pointer_mode = self.products = 0
        functions = partial(self.set, "math_mode"), partial(self.set, "pointer_mode"), self.gemm
        for (name, signature), function in zip(cublas._SIGNATURES.items(), functions, strict=True):
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *signature)(function))

    def set(self, mode, handle, value):
        setattr(self, mode, value)
        return 0

    def gemm(self, handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
        def matrix(address, kind, pitch, rows, columns, transposed=False):
            if transposed:
                return matrix(address, kind, pitch, columns, rows).T
            dtype = {0: torch.float32, 2: torch.float16, 14: torch.bfloat16}[kind]
            memory = (ctypes.c_char * (pitch * columns * dtype.itemsize)).from_address(address)
            return torch.frombuffer(memory, dtype=dtype).view(columns, pitch).T[:rows]

        if (self.math_mode, rest[10]) != (16, 68):  # anything else may sum in 16 bits
            return 15
        a, b = matrix(*rest[:3], m, k, transpose_a), matrix(*rest[3:6], k, n, transpose_b)
        c, (alpha, beta) = matrix(*rest[7:10], m, n), map(ctypes.c_float.from_address, (alpha, rest[6]))
        c.copy_(alpha.value * (a.float() @ b.float()) + (beta.value * c.float() if beta.value else 0))
        self.products += 1
        return 0


@pytest.fixture(params=["torch", "cublas"])
def vendor(request, monkeypatch):
    """The two ways to a product. Gives the stand-in for cuBLAS, which is left unused by the first."""
    library = Cublas()
    if request.param == "cublas":
        monkeypatch.setattr(cublas, "library", lambda: library)
        monkeypatch.setattr(cublas, "takes", lambda values, *_: values.dtype != torch.float32)
        monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: 1 << 40)
    yield library
    assert library.math_mode == library.pointer_mode == 0, "torch's handle was left changed"


@pytest.fixture
def triton(monkeypatch):
    """Stands in for the Triton back end, and records its calls."""
    stand_in = SimpleNamespace(
        **{name: mock.Mock(wraps=getattr(reference, name)) for name in ("forward", "backward", "dequantize")},
        describe=lambda *_: "triton",
    )
    monkeypatch.setitem(sys.modules, choice.BACKENDS["triton"].module, stand_in)
    monkeypatch.setitem(choice.BACKENDS, "cuda", choice.BACKENDS["cuda"]._replace(variant=lambda *_: None))
    warn_fallback.cache_clear()
    return stand_in


@pytest.fixture
def dispatcher(triton):
    dispatcher = gpu.Dispatcher(CPU, H100)
    with ops.use_backend(dispatcher):
        yield dispatcher


def assert_right(rows, dtype=torch.float16):
    x = random_input(rows, 128, dtype=dtype)
    assert_matches(ops.linear(x, WEIGHT), x.double() @ MATRIX.T)


@pytest.mark.parametrize(
    ("device", "operation", "dtype", "rows", "expected"),
    [
        (H100, "forward", torch.bfloat16, 511, "triton dense"),
        (H100, "forward", torch.bfloat16, 512, "dense triton"),
        (H100, "forward", torch.float32, 127, "triton dense"),
        (H100, "forward", torch.float32, 128, "dense triton"),
        (H100, "backward", torch.float16, 511, "triton dense"),
        (H100, "backward", torch.float16, 512, "dense triton"),
        (H100, "dequantize", torch.float32, 0, "cuda triton"),
        (T4, "forward", torch.float16, 4096, "triton"),
        (MI300, "forward", torch.float16, 4096, "triton"),
        (MI300, "forward", torch.float32, 4096, "dense triton"),
    ],
)
def test_choice(device, operation, dtype, rows, expected):
    call = Call.plain(WEIGHT.format, dtype, rows)._replace(operation=operation)
    assert [option.backend for option in choice.choose(device, call)] == expected.split()


def test_importing_the_package_loads_no_triton():
    code = "import sys, torch; before = 'triton' in sys.modules; import quantlinear\n"
    subprocess.run([sys.executable, "-c", code + "assert ('triton' in sys.modules) == before"], check=True)


def test_a_variant_is_checked_once_and_leaves_the_users_seed_alone(dispatcher, triton):
    state = torch.get_rng_state()
    for rows in (1, 1, 2, 16):
        assert_right(rows)
    assert triton.forward.call_count == 4 + 1
    assert_right(17)
    assert triton.forward.call_count == 5 + 2
    assert torch.equal(torch.get_rng_state(), state)


def test_a_large_call_is_checked_on_fewer_rows_of_the_same_kernel(dispatcher, triton):
    dispatcher.gpu = T4
    assert_right(5000)
    assert [len(call.args[0]) for call in triton.forward.call_args_list] == [gpu._CHECKED_ROWS, 5000]


def test_a_known_call_is_not_chosen_again(dispatcher):
    assert_right(3)
    with mock.patch.object(gpu, "choose", side_effect=AssertionError):
        assert_right(3)


def _off_by_a_percent(*arguments):
    return [y * 1.01 for y in reference.forward(*arguments)]


def _one_wrong_element(*arguments):
    (y,) = reference.forward(*arguments)
    y[-1, -1] += 0.05
    return [y]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_off_by_a_percent, r"triton back end is off by 1.0e-02 where 1e-03 .* `quantlinear check`"),
        (_one_wrong_element, "is off by"),
        (lambda *arguments: [reference.forward(*arguments)[0] * torch.nan], "is off by inf"),
        (RuntimeError("no C\ncompiler"), r"failed \(RuntimeError: no C compiler\) .* Install the Triton"),
    ],
)
def test_a_faulty_back_end_gives_way_with_one_warning(dispatcher, triton, fault, message):
    triton.forward.side_effect = fault
    with pytest.warns(FallbackWarning, match=message) as caught:
        for rows in (100, 100, 1):
            assert_right(rows)
    assert len(caught) == 1
    assert dispatcher.describe(WEIGHT, torch.float16, 100) == "dequantize + matmul"


def test_without_triton_everything_still_runs(dispatcher, monkeypatch):
    monkeypatch.setitem(sys.modules, choice.BACKENDS["triton"].module, None)
    with pytest.warns(FallbackWarning, match="ModuleNotFoundError") as caught:
        assert_right(1)
        assert torch.equal(ops.dequantize(WEIGHT), WEIGHT.dequantize())
    assert len(caught) == 1


def test_in_this_suite_every_fallback_is_an_error(dispatcher, triton):
    triton.forward.side_effect = _off_by_a_percent
    for _ in range(2):
        with pytest.raises(FallbackWarning):
            assert_right(1)


def test_zero_weights_do_not_hide_a_fault(dispatcher, triton):
    triton.forward.side_effect = _off_by_a_percent
    with pytest.raises(FallbackWarning):
        ops.linear(torch.zeros(1, 128), WEIGHT._replace(scales=torch.zeros_like(WEIGHT.scales)))


def test_running_out_of_memory_is_no_verdict(dispatcher, triton):
    triton.forward.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        assert_right(1)
    triton.forward.side_effect = None
    assert dispatcher.describe(WEIGHT, torch.float16, 1) == "triton"


def test_a_graph_captures_only_checked_kernels(dispatcher, triton):
    assert_right(1)
    with mock.patch.object(gpu, "is_capturing", return_value=True):
        assert_right(16)
        assert triton.forward.call_count == 3
        with pytest.warns(FallbackWarning, match="once before capturing"):
            assert_right(64)
        assert triton.forward.call_count == 3
    assert_right(64)
    assert triton.forward.call_count == 5


@pytest.mark.parametrize(
    ("dtype", "flag", "value"),
    [(torch.float32, "fp32_precision", "tf32"), (torch.float16, "allow_fp16_accumulation", True)],
)
def test_settings_that_narrow_a_matmul_rule_the_dense_route_out(dispatcher, request, dtype, flag, value):
    assert dispatcher.describe(WEIGHT, dtype, 512) == "dequantize + matmul"
    change = partial(setattr, torch.backends.cuda.matmul, flag)
    request.addfinalizer(partial(change, getattr(torch.backends.cuda.matmul, flag)))
    change(value)
    assert dispatcher.describe(WEIGHT, dtype, 512) == "triton"
    assert getattr(torch.backends.cuda.matmul, flag) == value


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_the_check_raises_no_false_alarm_on_a_single_output(recipe):
    format = random_weight(recipe, 1, 40)[0].format
    for dtype in DTYPES:
        gated = Call(
            "forward", (format,) * 2, dtype, 1, (Extras(dtype, dtype, dtype, 1),) * 2, Activation.GELU
        )
        for call in (gated, Call("backward", (format,), dtype, 1), Call("dequantize", (format,), dtype)):
            assert measure_error(dense.Dense(reference.dequantize), call, CPU) <= BOUNDS[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", RECIPES[2:7], ids=str)
def test_dense_route(recipe, dtype, monkeypatch, vendor):
    monkeypatch.setattr(dense, "CHUNK_ROWS", 4)
    held, most = weakref.WeakSet(), []

    def dequantize(weight, dtype):
        matrix = weight.dequantize(dtype)
        held.add(matrix.untyped_storage())
        most.append(sum(storage.nbytes() for storage in held))
        return matrix

    (gate, gate_matrix), (up, up_matrix) = (random_weight(recipe, 256, 100, seed) for seed in (0, 1))
    x, bias = random_input(9, 100, dtype=dtype), random_input(256, seed=2)
    a, b = random_input(3, 100, seed=3) / 8, random_input(256, 3, seed=4)
    projections = [Projection(gate, bias, a, b, 0.5), Projection(up, None, a.to(dtype), b)]
    wide = x.double()
    gate_sums = wide @ (gate_matrix + 0.5 * b.double() @ a.double()).T + bias
    up_sums = wide @ (up_matrix + b.double() @ a.to(dtype).double()).T
    grads = [random_input(9, 256, dtype=dtype, seed=seed) for seed in (5, 6)]
    route = dense.Dense(dequantize)
    with torch.autocast("cpu"):
        outputs = route.forward(x, projections, Activation.NONE)
        (gated,) = route.forward(x, projections, Activation.SILU)
        one, both = route.backward(grads[:1], [gate]), route.backward(grads, [gate, up])
    assert {y.dtype for y in (*outputs, gated, one, both)} == {dtype}
    assert_matches(torch.cat(outputs), torch.cat([gate_sums, up_sums]))
    assert_matches(gated, Activation.SILU.apply(gate_sums) * up_sums)
    assert_matches(one, grads[0].double() @ gate_matrix)
    assert_matches(both, grads[0].double() @ gate_matrix + grads[1].double() @ up_matrix)
    assert max(most) == gate_matrix.numel() * dtype.itemsize and not held


@pytest.mark.parametrize(("scale", "size"), [(1e-8, 3e3), (1e5, 2e-4), (0.0, 1.0)])
def test_dense_route_with_weights_beyond_the_range_of_float16(scale, size, vendor):
    weight = from_codes(WEIGHT.codes(), torch.full((96, 1), scale), bits=3)
    x = (random_input(8, 128) * size).half()
    with ops.use_backend(dense.Dense(reference.dequantize)):
        assert_matches(ops.linear(x, weight), x.double() @ weight.dequantize(torch.float64).T)


@pytest.mark.parametrize("vendor", ["cublas"], indirect=True)
@pytest.mark.parametrize(("inputs", "outputs"), [(100, 96), (1, 96), (100, 1)])
@pytest.mark.parametrize(
    ("dtype", "biased", "rank", "products"),
    [
        (torch.float16, False, 0, 1),
        (torch.float16, True, 0, 1),
        (torch.float16, False, 4, 0),
        (torch.bfloat16, False, 1, 3),
        (torch.bfloat16, True, 4, 3),
    ],
)
def test_cublas_writes_results_directly(vendor, inputs, outputs, dtype, biased, rank, products):
    weight, matrix = random_weight(Recipe(), outputs, inputs)
    x, projection = random_input(300, inputs, dtype=dtype), Projection(weight)
    if rank:
        a, b = (random_input(*shape, dtype=dtype, seed=3) / 4 for shape in ((rank, inputs), (outputs, rank)))
        projection, matrix = Projection(weight, None, a, b, 0.3), matrix + 0.3 * b.double() @ a.double()
    bias = random_input(outputs, dtype=dtype, seed=2) * biased
    projection = projection._replace(bias=bias if biased else None)
    (y,) = dense.Dense(reference.dequantize).forward(x, [projection], Activation.NONE)
    assert_matches(y, x.double() @ matrix.T + bias)
    assert vendor.products == products


@pytest.mark.parametrize("vendor", ["cublas"], indirect=True)
@pytest.mark.parametrize(("status", "kind"), [(3, torch.OutOfMemoryError), (13, RuntimeError)])
def test_a_failure_of_cublas_is_raised(vendor, status, kind):
    vendor.cublasGemmEx = lambda *_: status
    with pytest.raises(kind, match=f"cublasGemmEx failed with cuBLAS status {status}"):
        dense.Dense(reference.dequantize).backward([random_input(2, 96).half()], [WEIGHT])


def test_cublas_is_found_wherever_torch_has_it():
    assert (cublas.library() is not None) == (sys.platform == "linux" and torch.version.cuda is not None)


@pytest.mark.parametrize(
    ("bits", "group_size", "offsets", "rows", "expected"),
    [
        (2, 32, Offsets.FLOAT, 512, "dense triton cuda"),
        (2, 64, Offsets.FLOAT, 512, "triton cuda"),
        (2, 96, Offsets.FLOAT, 1, "triton"),
        (4, 1024, Offsets.FLOAT, 512, "triton cuda"),
        (4, 1024, Offsets.ZERO_POINT, 512, "dense triton cuda"),
    ],
)
def test_no_route_rounds_weights_whose_errors_would_add_up(bits, group_size, offsets, rows, expected):
    sizes = {"in_features": 1024, "width": 1024, "bits": bits, "group_size": group_size}
    call = Call.plain(replace(WEIGHT.format, **sizes, offsets=offsets), torch.bfloat16, rows)
    assert [option.backend for option in choice.choose(H100, call)] == expected.split()


def test_tables_take_the_dense_route_sooner():
    format = replace(random_weight(Recipe(4, 64, "nf4"), 8, 64)[0].format, out_features=4096)
    firsts = [choice.choose(H100, Call.plain(format, torch.float16, rows))[0].backend for rows in (255, 256)]
    assert firsts == ["triton", "dense"]

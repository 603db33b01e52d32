"""The PTX wrappers, the emulator and CuTe, each held against another.

Kernel and emulator could share one misreading of the hardware and still agree, so CuTe is the oracle.
"""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from quantlinear.kernels.cuda import compiler, variants
from tests.cuda import emulator, sass, tools
from tests.oracle import generator

HALVES = pytest.mark.parametrize("dtype", variants.HALF_DTYPES, ids=str)
FOLDER = Path(__file__).parent
# The words that each lane of emulator/wrappers.cu writes.
OUTPUTS = {
    **{
        "mma": 4,
        "copy_async, load_matrices": 4,
        "copy_async_or_zero": 4,
        "store_shared": 4,
        "load_shared": 1,
    },
    **{
        "mask_and_flip": 1,
        "dot_bytes": 1,
        "join_halves": 2,
        "repeat_half": 2,
        "fma_pair": 1,
        "round_pair": 1,
    },
    **{"widen_float16": 1, "shuffle": 1},
}


def wrapper_inputs(dtype):
    """`[word, lane]`. The mma's operands are small integers, so that its sums are exact on any hardware."""
    rng = generator(0)
    operands = torch.randint(-8, 9, (6, 64), generator=rng).to(dtype)
    sums = torch.randint(-99, 99, (4, 32), generator=rng).float()
    floats, pairs = torch.randn(3, 32, generator=rng), torch.randn(3, 64, generator=rng).to(dtype)
    return torch.cat([part.view(torch.int32) for part in (operands, sums, floats, pairs)])


def compile_wrappers(dtype, capability):
    tools.nvrtc()
    return compiler.compile_kernel(emulator.WRAPPERS[dtype], capability, [f"-I{emulator.FOLDER}"])


def run_wrappers(target, dtype):
    """Each wrapper's results, from one warp launched through the target's driver."""
    on_gpu = target.device.type == "cuda"
    kernel = emulator.WRAPPERS[dtype]
    symbol, image = (
        compile_wrappers(dtype, target.gpu.capability) if on_gpu else target.runtime.binary(kernel, None)
    )
    inputs = wrapper_inputs(dtype).to(target.device)
    outputs = inputs.new_zeros(sum(OUTPUTS.values()), 32)
    driver = ctypes.CDLL(target.runtime.driver)
    context, module, function = (ctypes.c_void_p() for _ in range(3))
    argument = (ctypes.c_void_p * 2)(inputs.data_ptr(), outputs.data_ptr())
    # CUlaunchConfig: the grid, the block and the shared bytes; then the default stream and no attributes.
    config = (ctypes.c_uint * 14)(1, 1, 1, 32, 1, 1, 1024)
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), target.device.index or 0) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    try:
        assert driver.cuModuleLoadData(ctypes.byref(module), image) == 0
        assert driver.cuModuleGetFunction(ctypes.byref(function), module, symbol.encode()) == 0
        assert (
            driver.cuLaunchKernelEx(config, function, (ctypes.c_void_p * 1)(ctypes.addressof(argument)), None)
            == 0
        )
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return dict(zip(OUTPUTS, outputs.cpu().split(list(OUTPUTS.values())), strict=True))


@HALVES
def test_each_wrapper_matches_the_emulator(target, emulated, dtype):
    """This means most on a GPU. Without one it is a rehearsal, with the emulator's threads reversed."""
    expected = run_wrappers(emulated, dtype)
    with emulator.configured(order=1):
        actual = run_wrappers(target, dtype)
    assert all(words.any() for words in expected.values())
    assert [name for name in OUTPUTS if not torch.equal(actual[name], expected[name])] == []


@HALVES
@pytest.mark.parametrize("capability", sass.CAPABILITIES)
def test_that_comparison_compiles(dtype, capability):
    code = sass.instructions(compile_wrappers(dtype, capability)).values()
    assert [sass.count(code, opcode) for opcode in ("HMMA", "LDSM", "LDGSTS")] == [1, 1, 2]


@HALVES
def test_the_emulator_rounds_as_torch_does(emulated, dtype):
    inputs, results = wrapper_inputs(dtype), run_wrappers(emulated, dtype)
    assert torch.equal(
        results["round_pair"].view(dtype).view(32, 2), inputs[10:12].view(torch.float32).T.to(dtype)
    )
    a, b, c = inputs[13:].view(dtype).double()
    assert torch.equal(results["fma_pair"].view(dtype)[0], (a * b + c).to(dtype))


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    program = tmp_path_factory.mktemp("cute") / "layouts"
    source = FOLDER / "cute_layouts.cpp"
    subprocess.run(
        [tools.program("g++"), "-std=c++17", "-w", *tools.cute_options(), source, "-o", program], check=True
    )
    lines = map(str.split, subprocess.check_output([program], text=True).splitlines())
    return {name: torch.tensor([*map(int, indices)]).view(32, -1) for name, *indices in lines}


def elements(words, dtype):
    """`[word, lane]` as `[lane, element]`."""
    return words.T.contiguous().view(dtype)


@HALVES
def test_the_emulated_mma_has_the_layouts_of_cute(emulated, layouts, dtype):
    def matrix(words, element_type, operand):
        layout = layouts[f"{str(dtype).removeprefix('torch.')}.{operand}"].flatten()
        return elements(words, element_type).flatten().float()[layout.argsort()]

    inputs = wrapper_inputs(dtype)
    a, b = matrix(inputs[:4], dtype, "a").view(16, 16).T, matrix(inputs[4:6], dtype, "b").view(16, 8)
    c = matrix(inputs[6:10], torch.float32, "c").view(8, 16).T
    result = matrix(run_wrappers(emulated, dtype)["mma"], torch.float32, "c").view(8, 16).T
    assert torch.equal(result, a @ b + c)


def test_the_emulated_ldmatrix_has_the_layouts_of_cute(emulated, layouts):
    shared = wrapper_inputs(torch.float16).flatten()[:128].view(32, 4)
    named = shared[(7 * torch.arange(32) + 3) % 32]
    source, target = (layouts[name][:, ::32] // 32 for name in ("load.source", "load.target"))
    loaded = run_wrappers(emulated, torch.float16)["copy_async, load_matrices"].T
    assert torch.equal(loaded, named.flatten()[source.flatten().argsort()][target])


@pytest.mark.parametrize("capability", [80, 90])
def test_the_assembly_gives_the_machine_code_of_cute(capability):
    def code(*options):
        binary = compiler.compile_kernel(
            variants.Kernel("cute_twin", ("0",)), capability, [f"-I{FOLDER}", *options]
        )
        # The one intended difference is how much L2 fetches around a copy.
        return [text.replace("LTC256B", "LTC128B") for text in sass.instructions(binary).values()]

    tools.nvrtc()
    ours = code()
    assert sass.count(ours, "HMMA") == 2
    assert ours == code("-DTWIN", "-default-device", *tools.cute_options())

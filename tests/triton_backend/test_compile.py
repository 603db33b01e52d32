"""Every tile of the table compiles for each GPU, within its registers and shared memory."""

import itertools
import re

import pytest
import torch

from quantlinear.kernels import Activation
from quantlinear.kernels.call import Call, Extras
from quantlinear.kernels.triton import plan
from quantlinear.weight import Offsets, WeightFormat
from quantlinear.weight.format import padded_width

pytest.importorskip("triton")
from tests.triton_backend.compiler import TARGETS, kernels_of, stack_bytes

LORA = Extras(torch.float16, torch.float32, torch.float32, 16)
WIDE = 1 << 16  # outputs that fill any GPU, so that the sum is not split and the epilogue is compiled in


def format_of(bits, group_size, offsets=Offsets.ZERO_POINT, outputs=WIDE, inputs=4096, **rest):
    return WeightFormat(
        inputs, outputs, padded_width(inputs, bits), bits, group_size, offsets=offsets, **rest
    )


FORMATS = (
    format_of(4, 128),
    format_of(4, 64, Offsets.SYMMETRIC, codebook="nf4", scale_dtype=torch.float32),
    format_of(2, 8, Offsets.CODED, shared_rows=32),
    format_of(3, 32, permuted=True),
    format_of(8, 4096, Offsets.SYMMETRIC, scale_dtype=torch.bfloat16),
    format_of(2, 64),
    format_of(4, 104, Offsets.FLOAT, permuted=True),
)
TILES = [(kind, size, tile) for (kind, size), tiles in plan.TILES.items() for tile in tiles]


def call_for(kind, dtype, rows, format):
    """The call of this kind that needs the most registers."""
    if kind == "gated":
        return Call("forward", (format,) * 2, dtype, rows, (LORA, LORA), Activation.GELU)
    if kind == "forward":
        return Call("forward", (format,) * 3, dtype, rows, (LORA, Extras(), LORA))
    return Call(kind, (format,), dtype, rows)


def assert_fit(call, target):
    kernels = kernels_of(call, target)
    for kernel in kernels:
        assert kernel.metadata.shared <= target.shared_bytes, kernel.name
        if target.gpu.platform == "hip":
            assert "xf32" not in kernel.asm["amdgcn"] and "atomic" not in kernel.asm["llir"], kernel.name
            continue
        assert stack_bytes(kernel) == 0, kernel.name
        ptx = kernel.asm["ptx"]
        assert not re.findall(r"\.tf32|\batom\.|\bred\.", ptx), kernel.name
        if kernel.name in ("forward_kernel", "backward_kernel"):
            products = [line for line in ptx.splitlines() if "mma.sync" in line or "mma_async" in line]
            assert bool(products) == (call.dtype != torch.float32)
            assert all(".f32." in line for line in products)
    return [kernel.name for kernel in kernels]


@pytest.mark.parametrize(("name", "index"), list(itertools.product(TARGETS, range(len(TILES)))))
def test_tile(name, index):
    """Formats and 16-bit dtypes take turns: each tile meets four formats, and each format every GPU."""
    kind, size, tile = TILES[index]
    turn = index + list(TARGETS).index(name)
    dtype = torch.float32 if size == 4 else (torch.float16, torch.bfloat16)[turn % 2]
    call = call_for(kind, dtype, tile.rows, FORMATS[turn % len(FORMATS)])
    assert plan.plan(TARGETS[name].gpu, call).launches[0].tile[:2] == tile[:2]
    assert f"{call.operation}_kernel" in assert_fit(call, TARGETS[name])


@pytest.mark.parametrize("name", TARGETS)
def test_split_sum_and_dequantize(name):
    ragged = format_of(4, 128, outputs=1001, inputs=4099)
    call = Call("forward", (ragged,) * 2, torch.float16, 1, (LORA, Extras()), Activation.SILU)
    assert assert_fit(call, TARGETS[name]) == ["hidden_kernel", "forward_kernel", "finish_kernel"]
    assert assert_fit(Call("dequantize", (ragged,), torch.bfloat16), TARGETS[name]) == ["dequantize_kernel"]


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_sizes_of_one(name):
    """Triton turns an argument that equals one into a constant, which has none of a tensor's methods."""
    formats = tuple(format_of(4, 32, outputs=outputs, inputs=1, permuted=True) for outputs in (1, 5))
    extras = LORA._replace(rank=1), Extras()
    assert_fit(Call("forward", formats, torch.float16, 17, extras), TARGETS[name])
    assert_fit(Call("backward", formats[:1] * 2, torch.float16, 1), TARGETS[name])
    assert_fit(Call("dequantize", formats[:1], torch.float16), TARGETS[name])


@pytest.mark.parametrize("rows", [1, 64, 128])
def test_weights_in_two_terms(rows):
    format = format_of(4, 4096, Offsets.FLOAT)
    assert plan.layout_of(format).two_terms
    assert_fit(Call.plain(format, torch.bfloat16, rows), TARGETS["sm_90"])


def test_codes_and_inputs_are_fetched_ahead_in_wide_pieces():
    (kernel,) = kernels_of(Call.plain(FORMATS[0], torch.float16, 1), TARGETS["sm_80"])
    sizes = re.findall(r"cp\.async\.c[ag]\.shared\.global.*\], (0x\w+)", kernel.asm["ptx"])
    assert sizes and all(int(size, 16) >= 8 for size in sizes)
    assert re.search(r"async_copy_global_to_local.*!tt\.ptr<i8>", kernel.asm["ttgir"])


def test_a_few_kernels_serve_every_number_of_rows():
    """Also across a model's layers, since sizes are not compiled in."""
    kernels = {
        kernel.hash
        for outputs, inputs in ((4096, 4096), (4096, 14336), (1024, 4096))
        for rows in (1, 2, 15, 16, 17, 48, 64, 65, 128, 300, 511)
        for kernel in kernels_of(
            Call.plain(format_of(4, 128, outputs=outputs, inputs=inputs), torch.bfloat16, rows),
            TARGETS["sm_90"],
        )
    }
    assert len(kernels) <= 2 * len(plan.TILES["forward", 2]) + 1

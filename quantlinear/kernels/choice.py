"""Which back end serves a call on a GPU, and with which configuration. Nothing here touches a device.

A back end joins with one entry in `BACKENDS`, which lists the fused back ends from best to worst.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from quantlinear.kernels import dense
from quantlinear.kernels.call import Call, Gpu
from quantlinear.kernels.cuda import plan as cuda_plan
from quantlinear.kernels.triton import plan as triton_plan


class Entry(NamedTuple):
    # Provides `Backend`. It is imported at first use, and raises whatever keeps it from running.
    module: str
    # Pure. None for a call that the back end does not take; otherwise the variant that it runs, as any
    # hashable value. Calls that differ only in their rows and have equal variants share one first-use check,
    # so a variant tells compiled kernels apart, and should change seldom as the rows do.
    variant: Callable[[Gpu, Call], Hashable | None]
    # One sentence for the user when the back end fails to build or to start.
    cure: str


BACKENDS = {
    "cuda": Entry(
        "quantlinear.kernels.cuda.backend",
        cuda_plan.variant,
        "Install the NVRTC of your torch's CUDA release and a C++17 compiler, then reinstall quantlinear.",
    ),
    "triton": Entry(
        "quantlinear.kernels.triton.backend",
        triton_plan.variant,
        "Install the Triton release that your torch requires, a C compiler and Python's headers.",
    ),
    "dense": Entry("quantlinear.kernels.dense", dense.variant, "Install a CUDA build of torch for this GPU."),
}

# From this many rows, writing the dense weight out costs less than a fused kernel loses to the vendor's
# matmul. Both figures are estimates from memory bandwidth and arithmetic rates.
DENSE_FROM_ROWS = {torch.float16: 512, torch.bfloat16: 512, torch.float32: 128}


class Choice(NamedTuple):
    backend: str
    variant: Hashable


def choose(gpu: Gpu, call: Call, matmul_sums_in_fp32: bool = True) -> list[Choice]:
    """The back ends that take a call, best first. The reference, which takes any, stands behind them."""
    order = [name for name in BACKENDS if name not in ("cuda", "dense")]
    if matmul_sums_in_fp32:
        # A table's look-ups double the cost of a fused kernel's decode.
        threshold = DENSE_FROM_ROWS[call.dtype] // (1 if call.formats[0].codebook == "int" else 2)
        order.insert(0 if call.rows >= threshold else len(order), "dense")
    order.insert(0 if call.rows <= cuda_plan.FIRST_UP_TO_ROWS else len(order), "cuda")
    choices = (Choice(name, BACKENDS[name].variant(gpu, call)) for name in order)
    return [choice for choice in choices if choice.variant is not None]

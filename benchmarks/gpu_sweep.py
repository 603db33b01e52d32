"""Times every back end, and the CUDA kernels' most promising configurations, on one layer."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import contenders
import torch
from harness import copies_for, microseconds, time_interleaved

from quantlinear.kernels import Activation, Backend, Projection, gpu, reference
from quantlinear.kernels.call import Call, gpu_of
from quantlinear.kernels.choice import choose
from quantlinear.kernels.cuda import backend, plan
from quantlinear.kernels.verify import BOUNDS, measure_error

CONFIGURATIONS = 16
MOST_ROWS = 1024  # beyond any threshold between back ends


def candidates(call: Call, device: torch.device, overlap: bool) -> dict[str, Backend]:
    """By name, with what the dispatcher would choose first. On a CPU, the emulator stands in for an H100."""
    if device.type == "cuda":
        card, cuda, load, count = gpu_of(device), backend.Cuda, gpu.dispatcher(device).load, CONFIGURATIONS
    else:
        from tests.cuda import emulator

        card, cuda, load, count = emulator.H100, emulator.cuda, lambda name: reference, 2
    found = {}
    for name, _ in choose(card, call):
        if name != "cuda":
            found |= {} if overlap else {name: load(name)}
            continue
        ranked = plan.configurations(card, call)
        tried = [ranked[0]._replace(overlaps=True)] if overlap else ranked[:count]
        # The plan ranks for a range of rows at once, so its own choice need not be the first of these.
        found["cuda"] = cuda()
        if call.rows <= 2 * plan.FIRST_UP_TO_ROWS:
            found |= {
                "cuda " + " ".join(f"{k}={int(v)}" for k, v in c._asdict().items()): cuda(c) for c in tried
            }
    return found


@torch.inference_mode()
def measure(
    shape: str,
    format: str,
    tokens: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    cold_bytes: int,
    overlap: bool,
    guard: Callable[[str], AbstractContextManager[object]],
) -> Iterator[list[dict[str, object]]]:
    """For each number of tokens, one row for each candidate that matches the reference."""
    inputs, outputs = map(int, shape.split("x"))
    weight = contenders.random_packed(format, outputs, inputs, device)
    copies = [
        [Projection(copy.deepcopy(weight))] for _ in range(copies_for(weight.format.nbytes, cold_bytes))
    ]
    for rows in (count for count in tokens if count <= MOST_ROWS):
        call, x = Call.plain(weight.format, dtype, rows), torch.randn(rows, inputs, device=device).to(dtype)
        found, calls = candidates(call, device, overlap), {}
        for name, candidate in found.items():
            with guard(f"{name} for {format} at {shape}, M={rows}"):
                if not (error := measure_error(candidate, call, device, [weight])) <= BOUNDS[dtype]:
                    raise AssertionError(f"relative error {error:.1e}")
                calls[name] = [partial(candidate.forward, x, one, Activation.NONE) for one in copies]
        case, chosen = {"format": format, "shape": shape, "tokens": rows}, next(iter(found))
        yield [
            case | {"contender": name, "chosen": name == chosen, **microseconds(timing, device)}
            for name, timing in time_interleaved(calls, device, 7 if device.type == "cuda" else 2).items()
        ]

"""Timing for CPU and GPU: cold weights, interleaved contenders, and a read-only pass as the yardstick."""

import ctypes
import itertools
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

Call = Callable[[], object]

# Weights rotate through this much memory, several times any last-level cache that a core can fill.
COLD_BYTES = 320 << 20


class Timing(NamedTuple):
    """Seconds a call."""

    median: float
    low: float  # first quartile
    high: float  # third quartile


def microseconds(timing: Timing, device: torch.device) -> dict[str, float]:
    digits = 2 if device.type == "cuda" else 1
    return {f"{field}_us": round(1e6 * seconds, digits) for field, seconds in timing._asdict().items()}


def copies_for(nbytes: int, cold_bytes: int = COLD_BYTES) -> int:
    return max(1, -(-cold_bytes // nbytes))


def time_interleaved(
    contenders: Mapping[str, Sequence[Call]], device: torch.device, rounds: int = 15, graphs: bool = True
) -> dict[str, Timing]:
    """Time each contender, given as one call for each copy of its weights.

    Every round runs all contenders in a new order, so that a drift in clocks or bandwidth meets them alike.
    On a GPU the calls are replayed from a CUDA graph unless `graphs` is false.
    """
    samplers = {
        name: _gpu_sampler(calls, graphs) if device.type == "cuda" else _cpu_sampler(calls)
        for name, calls in contenders.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(max(rounds, 2)):
        for name in shuffler.sample(list(samplers), len(samplers)):
            samples[name].append(samplers[name]())
    quartiles = {
        name: statistics.quantiles(times, n=4, method="inclusive") for name, times in samples.items()
    }
    return {name: Timing(median, low, high) for name, (low, median, high) in quartiles.items()}


def _cpu_sampler(calls: Sequence[Call]) -> Callable[[], float]:
    rotation = itertools.cycle(calls)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(rotation, count):
            call()
        return (time.perf_counter() - start) / count

    first = seconds(1)
    count = max(1, int(0.01 / (first if first > 0.05 else seconds(2))))
    return lambda: seconds(count)


def _gpu_sampler(calls: Sequence[Call], graphs: bool) -> Callable[[], float]:
    def run_all() -> None:
        for call in calls:
            call()

    run_all()
    torch.cuda.synchronize()
    run: Call = run_all
    if graphs:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        run = graph.replay

    def seconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if graphs:
            run()  # keeps the GPU busy while the timed replay is launched
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)

    return seconds


class ReadPass:
    """Reads memory and does nothing else: the limit for a kernel that must read its weights once."""

    def __init__(self, device: torch.device, cold_bytes: int = COLD_BYTES) -> None:
        self.memory = torch.ones(cold_bytes // 4, device=device)
        self.library = None if device.type == "cuda" else _build_cpu_reader()

    def calls(self, nbytes: int) -> list[Call]:
        """One call for each stretch of about `nbytes`."""
        count = min(nbytes // 4, len(self.memory))
        return [self._reader(piece) for piece in self.memory.split(count) if len(piece) == count]

    def _reader(self, piece: torch.Tensor) -> Call:
        if self.library is None:
            return piece.sum
        read, threads = self.library.read_pass, torch.get_num_threads()
        return lambda: read(piece.data_ptr(), piece.nbytes, threads)


def _build_cpu_reader() -> ctypes.CDLL:
    """torch's own reductions do not prefetch, and would flatter the kernels."""
    source = Path(__file__).with_name("read_pass.cpp")
    with tempfile.TemporaryDirectory() as folder:
        target = os.path.join(folder, "read_pass.so")
        flags = "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", target], check=True)
        library = ctypes.CDLL(target)
    library.read_pass.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
    return library

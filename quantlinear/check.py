"""Hold every back end that this machine can run against the reference, and report as a table."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantlinear import ops
from quantlinear.kernels import Activation, Backend, cpu, dense, describe, gpu
from quantlinear.kernels.call import Call, Extras
from quantlinear.kernels.choice import BACKENDS, choose
from quantlinear.kernels.verify import BOUNDS, measure_error
from quantlinear.layer import QuantLinear
from quantlinear.weight import Offsets, PackedWeight, WeightFormat


class Subject(NamedTuple):
    format: WeightFormat
    dtype: torch.dtype
    weight: PackedWeight | None = None  # random if None


class Candidate(NamedTuple):
    name: str
    device: torch.device
    backend: Backend
    takes: Callable[[Call], bool] = lambda call: True
    selected: Callable[[], AbstractContextManager[object]] = nullcontext


_BASE = WeightFormat(1088, 200, 1088, 4, 128, offsets=Offsets.ZERO_POINT)
# Every bit width, kind of offset, scale dtype and activation dtype, on shapes that end inside a tile.
STANDARD_SUBJECTS = (
    Subject(_BASE, torch.float16),
    Subject(replace(_BASE, group_size=32, offsets=Offsets.SYMMETRIC, permuted=True), torch.bfloat16),
    Subject(
        replace(_BASE, group_size=64, offsets=Offsets.SYMMETRIC, codebook="nf4", scale_dtype=torch.float32),
        torch.bfloat16,
    ),
    Subject(replace(_BASE, bits=2, group_size=64, scale_dtype=torch.bfloat16), torch.bfloat16),
    Subject(replace(_BASE, bits=2, group_size=8, offsets=Offsets.CODED, shared_rows=8), torch.float16),
    Subject(replace(_BASE, bits=3, offsets=Offsets.FLOAT, in_features=1083), torch.float16),
    Subject(replace(_BASE, bits=8, group_size=1088), torch.float32),
)


def subjects_of(model: nn.Module) -> list[Subject]:
    """One of the model's own weights for each format, shape and dtype that it has."""
    subjects = {
        (layer.format, layer.compute_dtype): Subject(layer.format, layer.compute_dtype, layer.packed)
        for layer in model.modules()
        if isinstance(layer, QuantLinear) and not layer.qweight.is_meta
    }
    if not subjects:
        raise ValueError("the model has no quantized layers to check: quantize it, with --bits for example")
    return list(subjects.values())


def report(
    subjects: Sequence[Subject] = STANDARD_SUBJECTS,
    device: torch.device | None = None,
    write: Callable[[str], object] = print,
) -> bool:
    """Write the table line by line. True if something was checked and all of it matched."""
    devices = [device] if device else _devices()
    for line in _environment(devices):
        write(line)
    notes: list[str] = []
    candidates = [candidate for place in devices for candidate in _candidates(place, notes)]
    columns = list(_calls(subjects[0]))
    labels = [_label(subject) for subject in subjects]
    widths = [max([8, *(len(c.name) for c in candidates)]), max(map(len, labels)), 7, *[11] * len(columns)]

    def write_row(*cells: str) -> None:
        write("  ".join(map(str.ljust, cells, widths)).rstrip())

    write("\nRelative error against the reference; - marks a call that the back end leaves to another.")
    write_row("back end", "layer", "allowed", *columns)
    checked = failed = 0
    for candidate in candidates:
        for subject, label in zip(subjects, labels, strict=True):
            cells = [_cell(candidate, call, subject, notes) for call in _calls(subject).values()]
            checked += sum(cell != "-" for cell in cells)
            failed += sum(cell.startswith("FAIL") for cell in cells)
            write_row(candidate.name, label, f"{BOUNDS[subject.dtype]:.0e}", *cells)
    for note in ("", *dict.fromkeys(notes)):
        write(note)
    write(f"{failed} of {checked} checks failed." if failed else f"{checked} checks passed.")
    return checked > 0 and not failed


def _calls(subject: Subject) -> dict[str, Call]:
    format, dtype, _ = subject
    lora = Extras(dtype, torch.float32, torch.float32, 16)
    return {
        **{f"M={rows}": Call.plain(format, dtype, rows) for rows in (1, 13, 50, 600)},
        "qkv+LoRA": Call("forward", (format,) * 3, dtype, 2, (lora, Extras(dtype), lora._replace(rank=5))),
        "gated+LoRA": Call("forward", (format,) * 2, dtype, 20, (lora, Extras()), Activation.SILU),
        "dX": Call("backward", (format,), dtype, 40),
        "dequantize": Call("dequantize", (format,), dtype),
    }


def _cell(candidate: Candidate, call: Call, subject: Subject, notes: list[str]) -> str:
    if not candidate.takes(call):
        return "-"
    try:
        weights = [subject.weight.to(candidate.device)] * len(call.formats) if subject.weight else []
        with candidate.selected():
            error = measure_error(candidate.backend, call, candidate.device, weights)
    except Exception as exception:
        notes.append(f"{candidate.name}: {gpu.summarize(exception)}")
        return "FAIL"
    return f"{error:.1e}" if error <= BOUNDS[call.dtype] else f"FAIL {error:.0e}"


def _label(subject: Subject) -> str:
    format = subject.format
    return f"{format.in_features}x{format.out_features} {format}, {str(subject.dtype).removeprefix('torch.')}"


def _devices() -> list[torch.device]:
    """The CPU, and the first GPU of each model."""
    first = {torch.cuda.get_device_name(i): i for i in reversed(range(torch.cuda.device_count()))}
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in sorted(first.values()))]


def _candidates(device: torch.device, notes: list[str]) -> Iterator[Candidate]:
    if device.type == "cuda":
        yield from gpu_candidates(gpu.dispatcher(device), notes)
    elif device.type != "cpu":
        notes.append(f"{device} has no back end but the reference.")
    elif cpu.missing_reason:
        notes.append(cpu.missing_reason)
    else:
        for path in cpu.paths():
            yield Candidate(f"cpu {path}", device, _Op(), selected=partial(ops.use_backend, path))


def gpu_candidates(dispatcher: gpu.Dispatcher, notes: list[str]) -> Iterator[Candidate]:
    def takes(name: str, call: Call) -> bool:
        choices = choose(dispatcher.gpu, call, dense.sums_in_fp32(call.dtype))
        return any(choice.backend == name for choice in choices)

    for name, entry in BACKENDS.items():
        label = f"{dispatcher.device} {name}"
        try:
            backend = dispatcher.load(name)
        except Exception as exception:
            notes.append(f"{label} is not available ({gpu.summarize(exception)}). {entry.cure}")
        else:
            yield Candidate(label, dispatcher.device, backend, partial(takes, name))


def _environment(devices: Sequence[torch.device]) -> Iterator[str]:
    versions = [f"quantlinear {_version('quantlinear')}", f"torch {torch.__version__}"]
    yield ", ".join([*versions, f"triton {_version('triton')}", f"Python {platform.python_version()}"])
    threads = torch.get_num_threads()
    yield f"{platform.platform()}, {torch.backends.cpu.get_cpu_capability()}, threads: {threads}"
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    for device in devices:
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            yield f"{device}: {card.name}, capability {card.major}.{card.minor}, {toolkit}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


class _Op:
    """The registered op as a `Backend`, since the native CPU kernels have no other entrance."""

    describe = staticmethod(describe)
    dequantize = staticmethod(ops.dequantize)
    forward = staticmethod(ops.fused_linear)

    def backward(self, grads: Sequence[Tensor], weights: Sequence[PackedWeight]) -> Tensor:
        operands = [tensor for weight in weights for tensor in weight.operands]
        return torch.ops.quantlinear.linear_backward(grads, operands, [w.format.code for w in weights])

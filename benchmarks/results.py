"""Raw rows, each with the hardware and versions that it was measured on."""

import csv
import datetime
import os
import platform
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from itertools import islice
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"
_PACKAGES = (
    "quantlinear",
    "torch",
    "triton",
    "transformers",
    "peft",
    "bitsandbytes",
    "humming-kernels",
    "gemlite",
    "vllm",
)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info, re.MULTILINE))
    if len(fields) < 3:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']} model {fields['model']})"


def environment(device: torch.device | str = "cpu") -> dict[str, object]:
    from quantlinear.kernels import cpu  # gpu.py loads this module before it has built the extension

    on_gpu = torch.device(device).type == "cuda"
    # Of two releases on the path, the first is the one that runs.
    installed = {
        name: found.version for name in _PACKAGES for found in islice(metadata.distributions(name=name), 1)
    }
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": torch.cuda.get_device_name(device) if on_gpu else cpu_name(),
        "cpu_path": (cpu.paths() or ["none"])[0],
        "threads": torch.get_num_threads(),
        "versions": " ".join(f"{name}={installed[name]}" for name in installed),
    }


def write_rows(path: Path, rows: Sequence[Mapping[str, object]], device: torch.device | str = "cpu") -> None:
    """Replace the CSV file at `path`. Rows may differ in their fields."""
    write_table(path, rows, environment(device))


def read_table(path: Path) -> list[dict[str, str]]:
    """No rows if there is no file."""
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_table(path: Path, rows: Sequence[Mapping[str, object]], shared: Mapping[str, object]) -> None:
    fields = list(dict.fromkeys([*(field for row in rows for field in row), *shared]))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, fields, lineterminator="\n")
        writer.writeheader()
        writer.writerows({**shared, **row} for row in rows)

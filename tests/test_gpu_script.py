"""benchmarks/gpu.py, rehearsed on the CPU. No time is asserted."""

import csv
import signal
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cuda import emulator

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script needs Linux, as the kernels do")


def table(folder, name):
    with (folder / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def outcomes(folder):
    return {row["step"]: row["outcome"] for row in table(folder, "steps")}


def test_the_whole_script(tmp_path):
    emulator.build()
    run = subprocess.run(
        [sys.executable, BENCHMARKS / "gpu.py", "--dry-run", "--output", tmp_path],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr + (tmp_path / "log.txt").read_text()
    skipped = {"graph_tests", "memcheck", "racecheck", "vllm", "humming", "gemlite"}
    skipped |= set() if find_spec("bitsandbytes") else {"bitsandbytes", "training"}
    assert {step for step, outcome in outcomes(tmp_path).items() if outcome != "passed"} == skipped
    assert len(outcomes(tmp_path)) == 18
    assert all(name in run.stdout for name in ("Marlin", "humming-kernels", "gemlite", "mean nothing"))
    assert {"dense", "torch-int4", "int2-g128"} < {row["contender"] for row in table(tmp_path, "timings")}
    chosen = [(r["tokens"], r["contender"]) for r in table(tmp_path, "sweep") if r["chosen"] == "True"]
    assert chosen[:3] == [("1", "cuda"), ("32", "cuda"), ("256", "triton")]
    assert any("overlaps=1" in row["contender"] for row in table(tmp_path, "sweep"))
    assert sum(row["step"] == "decoding" for row in table(tmp_path, "models")) == 4
    assert (tmp_path / "summary.md").read_text() in run.stdout


FAULTS = """
import os, signal, subprocess, sys, time
import gpu, gpu_steps, contenders

def hang(bench):
    child = subprocess.Popen(["sleep", "600"])
    bench.save([dict(format="f", shape="s", tokens=child.pid, contender="c", chosen=0, median_us=1)])
    time.sleep(600)

gpu_steps.bitsandbytes = lambda bench: os.kill(os.getpid(), signal.SIGSEGV)
gpu_steps.sweep = hang
dense = contenders.dense
contenders.PEERS["dense"] = lambda weight: dense(weight)._replace(matrix=lambda: 2 * weight)
run_step = gpu.run_step
gpu.run_step = lambda step, seconds, *rest: run_step(step, 5 if step.name == "sweep" else seconds, *rest)
sys.exit(gpu.main(sys.argv[1:]))
"""


def test_a_crash_a_wrong_peer_and_a_hang_each_cost_only_themselves(tmp_path):
    (tmp_path / "timings.csv").write_text("step,contender,hardware,versions\neager,of an earlier run,h,v\n")
    options = "bitsandbytes", "eager", "sweep", "--dry-run", "--output", tmp_path
    run = subprocess.run(
        [sys.executable, "-c", FAULTS, *options], cwd=BENCHMARKS, capture_output=True, text=True
    )
    expected = {"build": "passed", "bitsandbytes": "crashed", "eager": "failed", "sweep": "out of time"}
    assert (run.returncode, outcomes(tmp_path)) == (1, expected), run.stderr
    assert f"exit status -{signal.SIGSEGV:d}" in run.stdout and "dense is wrong at 256x128, M=1" in run.stdout
    assert {row["contender"] for row in table(tmp_path, "timings")} == {
        "int4-g128",
        "int3-g128",
        "torch-int4",
    }
    (saved,) = table(tmp_path, "sweep")
    status = Path("/proc", saved["tokens"], "status")
    assert not status.exists() or "zombie" in status.read_text(), "the hung step's child was left running"


def test_targets_are_held_against_the_best_peer(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    summary = import_module("gpu_summary")
    monkeypatch.setattr(summary, "REAL", summary.Sizes(("8x8",), (1, 4096)))
    machine = {"hardware": "h", "versions": "v"}
    heats = {
        ("cublas", 1): {"int4-g128": 20, "int4-g128-actorder": 20.9, "torch-int4": 40},
        ("cublas", 4096): {"int4-g128": 109, "int4-g128-actorder": 120, "nf4-g64": 111, "dense": 100},
        ("humming", 1): {"int4-g128": 10, "humming-int4": 14, "int2-g128": 5, "humming-int2": 11},
        ("bitsandbytes", 1): {"nf4-g64": 10, "bitsandbytes-nf4": 15},
        ("eager", 1): {"int4-g128": 99, "torch-int4": 1},
    }
    timings = [
        {"step": step, "shape": "8x8", "tokens": tokens, "contender": name, "median_us": time}
        for (step, tokens), times in heats.items()
        for name, time in times.items()
    ]
    models = [
        {
            "step": "decoding",
            "case": "compiled step",
            "contender": name,
            "median_ms": ms,
            "tokens_s": 1e3 / ms,
        }
        for name, ms in (("fused", 2), ("fused+lora", 2.5))
    ]
    models += [
        {"step": "training", "case": "layer 8x8", "contender": name, "median_ms": ms}
        for name, ms in (("nf4-g64", 2), ("bitsandbytes-nf4", 4))
    ]
    write_table = import_module("results").write_table
    write_table(tmp_path / "timings.csv", timings, machine | {"weight_mb": 51, "copy_gb_s": 3000})
    write_table(tmp_path / "models.csv", models, machine)
    cells = [line[2:-2].split(" | ") for line in summary.summarize(tmp_path).splitlines()]
    found = {row[0]: (row[2], row[-1].split(";")[0]) for row in cells if len(row) == 6}
    expected = {
        "4-bit, M up to 16": ("1.40", "MISSED in 1 of 1"),
        "2-bit, M up to 16": ("2.20", "open"),  # GemLite is absent, and might be faster
        "NF4, M below 8": ("1.50", "met"),
        "NF4, M from 256": ("", "not measured"),
        "Act-order against ordered": ("0.91", "MISSED in 1 of 2"),
        "4-bit against cuBLAS, M from 4096": ("0.92", "met"),
        "NF4 against cuBLAS, M from 4096": ("0.90", "MISSED in 1 of 1"),
        "4-bit share of copy bandwidth, M up to 16, from 30 MB": ("0.85", "met"),
        "Llama-8B, 4-bit, compiled step: tokens/s": ("500.00", "met"),
        "Rank 16 against none, compiled step": ("0.80", "MISSED in 1 of 1"),
        "An adapted layer's training, against bitsandbytes": ("2.00", "met"),
    }
    assert {label: found[label] for label in expected} == expected

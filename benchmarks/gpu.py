"""Prove and time quantlinear on a GPU, offline, in four stages: python benchmarks/gpu.py --help

Each step runs in a process of its own, under a deadline, so that a crash or a hang costs that step alone.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import gpu_summary
import torch
from results import RESULTS, read_table, write_table

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 460  # with starting and stopping, under eight minutes
FORK = multiprocessing.get_context("fork")  # spares each step the import of torch


class Step(NamedTuple):
    stage: int
    name: str  # of its function in gpu_steps.py
    share: float  # of what is left of its stage's time, against the steps after it
    table: str = ""  # where its rows go


# Runs before any others, in the time of the first stage.
BUILD = Step(0, "build", 15)
STEPS = (
    Step(1, "wrappers", 4),
    Step(1, "check", 5),
    Step(2, "graph_tests", 3),
    Step(2, "kernel_tests", 3),
    Step(2, "layer_tests", 5),
    Step(2, "memcheck", 2),
    Step(2, "racecheck", 2),
    Step(3, "cublas", 3, "timings"),
    Step(3, "bitsandbytes", 2, "timings"),
    Step(3, "vllm", 2, "timings"),
    Step(3, "eager", 0.5, "timings"),
    Step(3, "humming", 4, "timings"),
    Step(3, "gemlite", 3, "timings"),
    Step(4, "sweep", 4, "sweep"),
    Step(4, "training", 1, "models"),
    Step(4, "decoding", 6, "models"),
    Step(4, "overlap", 0.5, "sweep"),
)


def work(step: Step, dry_run: bool, log: Path, connection: Connection) -> None:
    """The step's process. It leads a group, so that whatever it starts can be stopped with it."""
    os.setpgid(0, 0)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, closefd=False)
    print(f"\n==== {step.name} ====")
    import gpu_steps  # here, since the parent must load neither CUDA nor an extension yet to be built

    gpu_steps.run(step.name, dry_run, connection.send)


def run_step(step: Step, seconds: float, folder: Path, dry_run: bool) -> dict[str, object]:
    """Replaces the step's rows of any earlier run, saving each batch as it comes. Returns how it went."""
    path = folder / f"{step.table}.csv"
    rows = [row for row in read_table(path) if row["step"] != step.name]
    if path.exists():
        write_table(path, rows, {})
    receiver, sender = multiprocessing.Pipe(duplex=False)
    arguments = step, dry_run, folder / "log.txt", sender
    process = FORK.Process(target=work, args=arguments)
    start, outcome, notes = time.monotonic(), "", []
    process.start()
    sender.close()
    try:
        while not outcome and (left := start + seconds - time.monotonic()) > 0:
            if not receiver.poll(min(left, 1)):
                if not process.is_alive() and not receiver.poll():  # its children may hold the pipe open
                    raise EOFError
                continue
            kind, content = receiver.recv()
            if kind == "rows":
                rows += [{"step": step.name, **row} for row in content]
                write_table(path, rows, {})
            elif kind == "note":
                notes.append(content)
            else:
                outcome = content
    except (EOFError, OSError):
        process.join(1)
        outcome = "crashed"
        notes.insert(0, f"exit status {process.exitcode}")
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join(2)
    note = "; ".join(notes[:3]) + (f"; {len(notes) - 3} more in log.txt" if len(notes) > 3 else "")
    elapsed = round(time.monotonic() - start)
    return {"step": step.name, "outcome": outcome or "out of time", "seconds": elapsed, "note": note}


def run_stages(steps: Sequence[Step], seconds: float, folder: Path, dry_run: bool) -> bool:
    """True if every step passed or was skipped."""
    outcomes = {row["step"]: row for row in read_table(folder / "steps.csv")}
    stages = sorted({step.stage for step in steps})
    for stage in stages:
        deadline = time.monotonic() + seconds
        queue = [BUILD] * (stage == stages[0]) + [step for step in steps if step.stage == stage]
        for index, step in enumerate(queue):
            allowed = (deadline - time.monotonic()) * step.share / sum(s.share for s in queue[index:])
            outcomes[step.name] = run_step(step, allowed, folder, dry_run)
            print(f"stage {stage}:", "{step} {outcome} ({seconds} s) {note}".format(**outcomes[step.name]))
            write_table(folder / "steps.csv", list(outcomes.values()), {})
            (folder / "summary.md").write_text(gpu_summary.summarize(folder, dry_run), encoding="utf-8")
    return all(outcomes[step.name]["outcome"] in ("passed", "skipped") for step in (BUILD, *steps))


def has_gpu() -> bool:
    """Asks in another process: once this one has started the driver, no fork of it can use a GPU."""
    process = FORK.Process(target=lambda: sys.exit(not torch.cuda.is_available()))
    process.start()
    process.join()
    return process.exitcode == 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*"1234", *(step.name for step in STEPS)]
    parser.add_argument("parts", nargs="*", help=f"stages or steps to run (default: all): {' '.join(known)}")
    parser.add_argument(
        "--output", type=Path, help="folder for the results (default: benchmarks/results/gpu)"
    )
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="for each stage")
    parser.add_argument("--dry-run", action="store_true", help="rehearse on the CPU, at toy sizes")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in known]:
        parser.error(f"{unknown[0]} is no stage or step. Choose from: {' '.join(known)}")
    if options.dry_run and not options.output:
        parser.error("--dry-run needs --output, so that it replaces no real results")
    steps = [step for step in STEPS if not options.parts or {str(step.stage), step.name} & {*options.parts}]
    folder = (options.output or RESULTS / "gpu").resolve()

    # The checkout is what runs, here and in the tests' own processes, whether or not it is installed.
    sys.path.insert(1, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if not options.dry_run and not has_gpu():
        parser.error("torch sees no GPU. To rehearse without one, use --dry-run")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running step is stopped too
    sys.stdout.reconfigure(line_buffering=True)

    folder.mkdir(parents=True, exist_ok=True)
    passed = run_stages(steps, options.seconds, folder, options.dry_run)
    print("\n" + (folder / "summary.md").read_text(encoding="utf-8") + f"\nResults and log: {folder}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""Time the CPU layer over shapes, rows, formats, dtypes, paths and threads: python benchmarks/sweep.py

Each part is one run of linear.py. The summary gives the range of each ratio, and where it is worst.
"""

import argparse
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from results import RESULTS, read_table

Row = dict[str, str]

OURS = "int4-g128 int2-g128 nf4-g64"
PEERS = ("torch-int4", "bitsandbytes-nf4", "dense", "onednn")
# Qwen2 0.5B and 7B, Mistral 7B's keys, Gemma 2 2B, and Llama 70B.
SHAPES = "896x4864 18944x3584 4096x1024 2304x9216 8192x28672"
FORMATS = (
    "int4-g128 int4-g128-actorder int4-g32 int4-g16 int4-g8 int4-channel int2-g128 int2-g32 int2-g16 int2-g8 "
    "int2-g8-coded nf4-g64 fp4-g64 int3-g128 int8-g128 dense"
)
IN_EACH_DTYPE = " ".join(
    name + dtype
    for name in f"{OURS} int4-g32 int2-g16 dense".split()
    for dtype in ("", ":float16", ":float32")
)
ONE_LAYER = f"--shapes 4096x4096 --contenders {OURS} torch-int4 dense"
# The peers are held to the same instructions, as far as their switches go.
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
SSE = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}

PARTS: dict[str, tuple[str, dict[str, str]]] = {
    "llama-8b": (f"--contenders {OURS} {' '.join(PEERS)}", {}),
    "shapes": (f"--shapes {SHAPES} --contenders {OURS} torch-int4 bitsandbytes-nf4 dense --rounds 9", {}),
    "odd": (f"--shapes 1000x3001 4099x777 --contenders {OURS} int4-g100 dense --rounds 9", {}),
    "rows": (
        "--shapes 3072x3072 --tokens 1 2 3 5 7 10 11 13 17 24 31 48 96 200 577 1500 4096 --rounds 9 "
        f"--contenders {OURS} int4-g16 int2-g16 int2-g8-coded int8-g128 torch-int4 dense",
        {},
    ),
    "formats": (f"--shapes 4096x14336 --tokens 1 16 256 --contenders {FORMATS}", {}),
    "dtypes": (f"--shapes 4096x4096 --tokens 1 16 128 --contenders {IN_EACH_DTYPE}", {}),
    "one-thread": (f"{ONE_LAYER} --rounds 9", {"OMP_NUM_THREADS": "1"}),
    "avx2": (f"{ONE_LAYER} --cpu-path avx2 --rounds 9", AVX2),
    "portable": (f"{ONE_LAYER} --cpu-path portable --tokens 1 4 16 --rounds 5", SSE),
}


def ratios(rows: list[Row]) -> Iterator[tuple[str, float, str]]:
    """What is compared, how many times faster the first is, and where."""
    times = {(r["shape"], r["tokens"], r["dtype"], r["contender"]): float(r["median_us"]) for r in rows}
    for (shape, tokens, dtype, name), time in times.items():
        if name in PEERS:
            continue
        others = {peer: (dtype, peer) for peer in PEERS}
        if name.startswith("int2"):
            others["4 bits"] = dtype, name.replace("int2", "int4")
        if dtype != "bfloat16":
            others["itself in bfloat16"] = "bfloat16", name
        for label, other in others.items():
            if other_time := times.get((shape, tokens, *other)):
                yield f"over {label}", other_time / time, f"{name} {dtype} {shape} M={tokens}"


def summarize(part: str, rows: list[Row]) -> None:
    found = defaultdict(list)
    for label, ratio, where in ratios(rows):
        found[label].append((ratio, where))
    for label, cases in found.items():
        (least, where), (most, _) = min(cases), max(cases)
        print(f"{part:<11} {label:<24} {least:5.2f}x to {most:5.2f}x; least for {where}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--output", type=Path, default=RESULTS, help="folder for the raw rows")
    parser.add_argument("--summary", action="store_true", help="only summarize the rows that are there")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    for part in options.parts or PARTS:
        (arguments, variables), path = PARTS[part], options.output / f"linear-{part}.csv"
        if not options.summary:
            script = Path(__file__).with_name("linear.py")
            command = [sys.executable, str(script), *arguments.split(), "--device=cpu", f"--output={path}"]
            subprocess.run(command, env=os.environ | variables, check=True)
        summarize(part, read_table(path))


if __name__ == "__main__":
    main()

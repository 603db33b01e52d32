"""The cases that gpu.py times, the targets, and the summary that holds one against the other."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from results import read_table

Row = dict[str, str]


class Sizes(NamedTuple):
    shapes: tuple[str, ...]  # inputs x outputs. The sweep takes the first four.
    tokens: tuple[int, ...]


# q/k/v, o, gate/up and down of Llama-8B, then of Llama-70B.
REAL = Sizes(
    (
        *("4096x6144", "4096x4096", "4096x28672", "14336x4096"),
        *("8192x10240", "8192x8192", "8192x57344", "28672x8192"),
    ),
    (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096),
)
TOY = Sizes(("256x128",), (1, 32, 256))

INT4, INT2, NF4, ACT_ORDER = "int4-g128", "int2-g128", "nf4-g64", "int4-g128-actorder"
INT4_PEERS = ("torch-int4", "humming-int4", "marlin-int4", "machete-int4", "gemlite-int4")
INT2_PEERS = ("humming-int2", "gemlite-int2")
NF4_PEERS = ("bitsandbytes-nf4",)
LARGE_MB = 30


class Target(NamedTuple):
    label: str
    ours: str
    first: int  # rows
    last: int
    peers: tuple[str, ...]
    speedup: float  # over the best of them


_ANY = max(REAL.tokens)
TARGETS = (
    Target("2-bit, M up to 16", INT2, 1, 16, INT2_PEERS, 2),
    Target("NF4, M below 8", NF4, 1, 7, NF4_PEERS, 1.5),
    Target("NF4, M = 8 to 64", NF4, 8, 64, NF4_PEERS, 2.5),
    Target("4-bit, M up to 16", INT4, 1, 16, INT4_PEERS, 1.5),
    Target("Act-order against ordered", ACT_ORDER, 1, _ANY, (INT4,), 1 / 1.05),
    Target("4-bit, M = 32 to 128", INT4, 32, 128, INT4_PEERS, 1.3),
    Target("4-bit, M from 256", INT4, 256, _ANY, INT4_PEERS, 1),
    Target("2-bit, M from 256", INT2, 256, _ANY, INT2_PEERS, 1),
    Target("NF4, M from 256", NF4, 256, _ANY, NF4_PEERS, 1),
    Target("4-bit against cuBLAS, M from 4096", INT4, 4096, _ANY, ("dense",), 1 / 1.1),
    Target("2-bit against cuBLAS, M from 4096", INT2, 4096, _ANY, ("dense",), 1 / 1.1),
    Target("NF4 against cuBLAS, M from 4096", NF4, 4096, _ANY, ("dense",), 1 / 1.1),
)


def summarize(folder: Path, dry_run: bool = False) -> str:
    timings, models, sweep, steps = (
        read_table(folder / f"{name}.csv") for name in ("timings", "models", "sweep", "steps")
    )
    machines = dict.fromkeys(f"{row['hardware']}; {row['versions']}" for row in timings + models + sweep)
    lines = ["A dry run on the CPU: these figures mean nothing."] * dry_run + list(machines)
    if sweep:
        lines += _table(("Format", "Shape", "M", "Best", "us", "Chosen", "us"), list(_sweep_lines(sweep)))
    lines += _table(("Step", "Outcome", "Seconds", "Note"), [tuple(row.values()) for row in steps])
    graphed = [row for row in timings if row["step"] != "eager"]
    targets = [*_layer_lines(graphed, TOY if dry_run else REAL), *_model_lines(models)]
    lines += _table(("Case", "Target", "Worst", "Geometric mean", "Worst case", "Verdict"), targets)
    return "\n".join(lines).lstrip() + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [header, ["---"] * len(header), *rows]
    return ["", *("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells)]


def _line(label: str, wanted: float, values: dict[str, float], gaps: Sequence[str] = ()) -> tuple[str, ...]:
    """`values` is by case. With `gaps` in what was measured, a target can be missed but not met."""
    if not values:
        return label, f"{wanted:.2f}", "", "", "", "not measured"
    worst = min(values, key=values.__getitem__)
    misses = sum(value < wanted for value in values.values())
    verdict = f"MISSED in {misses} of {len(values)}" if misses else "open" if gaps else "met"
    mean = statistics.geometric_mean(max(value, 1e-9) for value in values.values())
    return label, f"{wanted:.2f}", f"{values[worst]:.2f}", f"{mean:.2f}", worst, "; ".join([verdict, *gaps])


def _layer_lines(rows: Sequence[Row], sizes: Sizes) -> Iterator[tuple[str, ...]]:
    # Only contenders that were timed in turn with each other are compared.
    heats: dict[tuple[str, str, int], dict[str, float]] = defaultdict(dict)
    for row in rows:
        heats[row["step"], row["shape"], int(row["tokens"])][row["contender"]] = float(row["median_us"])
    for label, ours, first, last, peers, speedup in TARGETS:
        ratios: dict[str, dict[str, float]] = defaultdict(dict)
        for (_, shape, tokens), times in heats.items():
            if ours in times and first <= tokens <= last:
                for peer in times.keys() & peers:
                    ratios[f"{shape}, M={tokens}"][peer] = times[peer] / times[ours]
        cases = len(sizes.shapes) * sum(first <= tokens <= last for tokens in sizes.tokens)
        counts = {peer: sum(peer in found for found in ratios.values()) for peer in peers}
        gaps = [f"{peer} in {count} of {cases} cases" for peer, count in counts.items() if 0 < count < cases]
        if absent := [peer for peer in peers if not counts[peer]]:
            gaps.append("without " + ", ".join(absent))
        best = {f"{case}, {min(found, key=found.get)}": min(found.values()) for case, found in ratios.items()}
        yield _line(label, speedup, best, gaps)

    small = [r for r in rows if r["step"] == "cublas" and r["contender"] == INT4 and int(r["tokens"]) <= 16]
    shares = {
        f"{r['shape']}, M={r['tokens']}": 1e3
        * float(r["weight_mb"])
        / float(r["median_us"])
        / float(r["copy_gb_s"])
        for r in small
        if float(r["weight_mb"]) >= LARGE_MB
    }
    cases = len(sizes.shapes) * sum(tokens <= 16 for tokens in sizes.tokens)
    gaps = [f"{len(small)} of {cases} cases"] * (len(small) < cases)
    yield _line(f"4-bit share of copy bandwidth, M up to 16, from {LARGE_MB} MB", 0.8, shares, gaps)


def _model_lines(rows: Sequence[Row]) -> Iterator[tuple[str, ...]]:
    def ratios(kind: str, slower: str, faster: str) -> dict[str, float]:
        times = {
            (r["case"], r["contender"]): float(r["median_ms"]) for r in rows if r["case"].startswith(kind)
        }
        pairs = [case for case, name in times if name == faster and (case, slower) in times]
        return {case: times[case, slower] / times[case, faster] for case in pairs}

    plain = [row for row in rows if row["step"] == "decoding" and row["contender"] == "fused"]
    for case in ("compiled generate", "compiled step"):
        rates = {row["case"]: float(row["tokens_s"]) for row in plain if row["case"] == case}
        yield _line(f"Llama-8B, 4-bit, {case}: tokens/s", 400, rates)
        yield _line(f"Rank 16 against none, {case}", 1 / 1.1, ratios(case, "fused", "fused+lora"))
    yield _line("An adapted layer's training, against bitsandbytes", 1.5, ratios("layer", *NF4_PEERS, NF4))


def _sweep_lines(rows: Sequence[Row]) -> Iterator[tuple[str, ...]]:
    cases: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        format = row["format"] + (", overlap" if row["step"] == "overlap" else "")
        cases[format, row["shape"], row["tokens"]].append(row)
    for case, found in cases.items():
        best = min(found, key=lambda row: float(row["median_us"]))
        chosen = next((row for row in found if row["chosen"] == "True"), {"contender": "", "median_us": ""})
        yield *case, best["contender"], best["median_us"], chosen["contender"], chosen["median_us"]

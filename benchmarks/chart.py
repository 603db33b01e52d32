"""Draw the README's chart from the raw rows: python benchmarks/chart.py"""

from pathlib import Path

import matplotlib.pyplot as plt
from results import RESULTS, read_table

SHAPE = "4096x14336"
BARS = {
    "int2-g128": ("quantlinear, 2-bit", "#0b5cad"),
    "int4-g128": ("quantlinear, 4-bit", "#0b5cad"),
    "nf4-g64": ("quantlinear, NF4", "#0b5cad"),
    "torch-int4": ("torch int4", "#9aa3ad"),
    "bitsandbytes-nf4": ("bitsandbytes NF4", "#9aa3ad"),
    "onednn": ("dense, prepacked oneDNN", "#9aa3ad"),
    "dense": ("dense, F.linear", "#9aa3ad"),
}


def main() -> None:
    rows = [row for row in read_table(RESULTS / "linear-llama-8b.csv") if row["shape"] == SHAPE]
    times = {(int(row["tokens"]), row["contender"]): float(row["median_us"]) / 1e3 for row in rows}
    counts = sorted({tokens for tokens, _ in times})
    labels, colors = zip(*BARS.values(), strict=True)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, panels = plt.subplots(1, len(counts), figsize=(9, 2.4), sharey=True, layout="constrained")
    for panel, tokens in zip(panels, counts, strict=True):
        bars = panel.barh(labels, [times[tokens, name] for name in BARS], color=colors)
        panel.bar_label(bars, fmt=lambda ms: f"{ms:.2f}" if ms < 10 else f"{ms:.0f}", padding=2)
        panel.set(title=f"{tokens} token{'s' * (tokens > 1)}", xticks=[], xmargin=0.25)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"Milliseconds for one {SHAPE} layer in bfloat16; shorter is faster", fontsize=9)
    figure.savefig(Path(__file__).parents[1] / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

"""What one call of a tiny layer costs through the module, beside nn.Linear: python benchmarks/call_cost.py"""

import argparse
from functools import partial
from pathlib import Path

import torch
from harness import time_interleaved
from results import write_rows

import quantlinear as ql

MODES = {"inference_mode": torch.inference_mode, "no_grad": torch.no_grad}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--output", type=Path, help="CSV file for the raw rows")
    options = parser.parse_args()
    rows = []
    for dtype in (torch.bfloat16, torch.float32):
        dense = torch.nn.Linear(128, 32, dtype=dtype)
        layers = {"nn.Linear": dense, "QuantLinear": ql.QuantLinear.from_linear(dense)}
        x = torch.randn(1, 128, dtype=dtype)
        for mode, context in MODES.items():
            with context():
                calls = {name: [partial(layer, x)] for name, layer in layers.items()}
                timings = time_interleaved(calls, x.device, options.rounds)
            microseconds = {f"{name}_us": round(1e6 * timing.median, 2) for name, timing in timings.items()}
            rows.append(
                {"shape": "128x32", "dtype": str(dtype).removeprefix("torch."), "mode": mode, **microseconds}
            )
            print(*(f"{field}={value}" for field, value in rows[-1].items()))
    if options.output:
        write_rows(options.output, rows)


if __name__ == "__main__":
    main()

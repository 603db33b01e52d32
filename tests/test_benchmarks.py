"""The benchmark scripts run at toy sizes and write their rows. No time is asserted."""

import csv
import subprocess
import sys
from pathlib import Path

from tests.models import tiny_model, tiny_tokenizer

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def run(script, options, folder):
    output = folder / "rows.csv"
    subprocess.run([sys.executable, BENCHMARKS / script, *options.split(), "--output", output], check=True)
    with output.open() as file:
        rows = list(csv.DictReader(file))
    assert all(row["hardware"] and "torch=" in row["versions"] for row in rows)
    return rows


def test_linear(tmp_path):
    names = ["int4-g128", "int2-g8-coded", "int3-channel-sym", "nf4-g64-actorder", "torch-int4", "dense"]
    options = f"--shapes 256x128 --tokens 1 5 --rounds 2 --cold-mb 1 --contenders {' '.join(names)}"
    rows = run("linear.py", options, tmp_path)
    assert [(row["tokens"], row["contender"]) for row in rows] == [(m, name) for m in "15" for name in names]


def test_quality(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(600))))
    options = f"--model {tmp_path / 'model'} --calibration {text} --texts {text} --length 64"
    rows = run(
        "quality.py",
        f"{options} --calibration-windows 16 --contenders no-data:int4-g32 calibrated:int4-g32",
        tmp_path,
    )
    assert float(rows[0]["kl"]) > float(rows[1]["kl"]) > 0


def test_convert(tmp_path):
    rows = run(
        "convert.py", "--shape toy --blocks 1 --rounds 1 --steps load:[!n]* load:nf4 export:gptq", tmp_path
    )
    assert len(rows) == 11 and all(float(row["seconds"]) > 0 for row in rows)


def test_call_cost(tmp_path):
    assert {"nn.Linear_us", "QuantLinear_us"} < run("call_cost.py", "--rounds 2", tmp_path)[0].keys()

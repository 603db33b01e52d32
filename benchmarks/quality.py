"""Perplexity, KL from the float model, and the time that quantizing takes, beside the peers'.

A contender is METHOD:FORMAT, such as calibrated:int2-g16 or no-data:nf4-g64. All run in float32 with a float
head, and calibrate on the same first windows of one text. Loading, saving and scoring are not timed.
With --keep, one run without --texts can take the times, and a later one the scores.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import torch
from results import RESULTS, write_rows

import quantlinear as ql
from quantlinear.formats.files import read_json
from quantlinear.formats.writing import new_folder, write_json
from quantlinear.hf.source import open_source
from quantlinear.hf.tokenizer import load_tokenizer
from quantlinear.lora.data import read_documents
from quantlinear.model.perplexity import logits_of, score
from quantlinear.model.tokens import cut_windows
from quantlinear.selection import select_layers

METHODS = ("no-data", "calibrated", "bitsandbytes", "gptqmodel", "gptqmodel-clip")
DEFAULTS = ("no-data:int4-g64", "no-data:nf4-g64", "calibrated:int4-g64", "calibrated:int2-g16")


def contender(name):
    found = re.fullmatch(rf"({'|'.join(METHODS)}):(int|nf|fp)(\d)-g(\d+)", name)
    if not found:
        raise argparse.ArgumentTypeError(f"{name!r} is not METHOD:FORMAT with one of {METHODS}")
    method, kind, bits, group_size = found.groups()
    return name, method, ql.QuantConfig(int(bits), int(group_size), kind if kind == "int" else kind + bits)


def passage(name):
    path, first = re.fullmatch(r"(.*?)(?:@(\d+))?", name).groups()
    return Path(name).name, Path(path), int(first or 0)


def load(name):
    return ql.load(name, dtype=torch.float32)


def bitsandbytes_rounding():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def quantize(model, config):
        for layer in select_layers(model).values():
            packed = quantize_4bit(layer.weight.data, blocksize=config.group_size, quant_type=config.codebook)
            layer.weight.data = dequantize_4bit(*packed)

    return quantize


def make(folder, method, config, ids, arguments):
    """Quantize the model into `folder`, and return the facts of that run."""
    if method.startswith("gptqmodel"):
        source = open_source(arguments.model).folder.path.resolve()  # loading it has fetched the files
        job = {"model": str(source), "ids": ids.tolist(), "clip": method.endswith("clip")}
        job |= {"bits": config.bits, "group_size": config.group_size, "threads": torch.get_num_threads()}
        with tempfile.TemporaryDirectory() as scratch:  # it writes logs where it runs
            script = Path(__file__).resolve().with_name("quality_gptqmodel.py")
            command = [arguments.gptqmodel_python, script, folder.resolve()]
            # With the one worker that it takes on two cores, gptqmodel 7.7 fails to import.
            env = {"GPTQMODEL_CPU_WORKERS": str(max(2, torch.get_num_threads() // 2)), **os.environ}
            subprocess.run(
                command, input=json.dumps(job).encode(), check=True, cwd=scratch, stdout=2, env=env
            )
        return read_json(folder / "run.json")
    quantize = bitsandbytes_rounding() if method == "bitsandbytes" else ql.quantize  # imports are not timed
    model, start = load(arguments.model), time.perf_counter()
    quantize(model, config, *([ids] if method == "calibrated" else []))
    seconds = time.perf_counter() - start
    model.save_pretrained(folder)
    return {"seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--texts", type=passage, nargs="*", default=[], metavar="FILE[@N]", help="to score on, from window N"
    )
    parser.add_argument("--contenders", type=contender, nargs="+", default=list(map(contender, DEFAULTS)))
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--calibration-windows", type=int, default=32)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--gptqmodel-python", default=sys.executable, help="of an environment that has it")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep models and scores, and reuse them")
    parser.add_argument("--untimed", action="store_true", help="record no times, as on a busy machine")
    parser.add_argument("--output", type=Path, default=RESULTS / "quality.csv")
    arguments = parser.parse_args()
    model_name = Path(arguments.model).name
    dense, tokenizer = load(arguments.model), load_tokenizer(arguments.model)

    def windows(path, count, first=0):
        documents = read_documents(path, tokenizer, verbatim=True)
        return cut_windows(dense, documents, arguments.length, tokenizer.bos_token_id)[first : first + count]

    ids = torch.stack(windows(arguments.calibration, arguments.calibration_windows))
    texts = {name: windows(path, arguments.windows, first) for name, path, first in arguments.texts}
    reference = cache(lambda name: list(logits_of(dense, texts[name])))
    setting = {"model": model_name, "calibration": f"{arguments.calibration.name} {len(ids)}x{ids.shape[1]}"}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, method, config in arguments.contenders:
            folder = Path(
                arguments.keep or scratch, re.sub(r"[: ]", "_", " ".join((*setting.values(), name)))
            )
            if not folder.exists():
                with new_folder(folder) as staged:
                    facts = make(staged, method, config, ids, arguments)
                    seconds = None if arguments.untimed else round(facts["seconds"], 1)
                    write_json(
                        staged / "run.json", {**facts, "seconds": seconds, "threads": torch.get_num_threads()}
                    )
            row = {**setting, "contender": name, **read_json(folder / "run.json")}
            print(row, flush=True)
            for text_name, text in texts.items():
                record = folder / f"{text_name} {len(text)}.json"
                if not record.exists():
                    result = score(text, logits_of(load(folder), text), reference(text_name))
                    write_json(record, {key: round(value, 4) for key, value in result._asdict().items()})
                rows.append({**row, "text": text_name, **read_json(record)})
                print(" ", text_name, read_json(record), flush=True)
    if rows:
        write_rows(arguments.output, rows)


if __name__ == "__main__":
    main()

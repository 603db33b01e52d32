"""Time and peak memory of starting, loading, saving and the commands, beside the peers'.

Each step runs in a fresh process on generated checkpoints that are in the page cache, so the time is the
library's and not the disk's. Only the `start` steps include imports. For the others, memory is the growth of
the peak resident set, mapped pages included, and a load ends once every weight is resident. Linux only.
"""

import argparse
import mmap
import multiprocessing
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from checkpoints import FAMILIES, SHAPES, write_checkpoint
from results import write_rows

import quantlinear as ql
from quantlinear import cli
from quantlinear.formats.writing import new_folder

WINDOW = 512
NF4 = ql.QuantConfig(4, 64, "nf4")
STARTS = {
    "start:torch": "import torch",
    "start:quantlinear": "import quantlinear",
    "start:help": "from quantlinear.cli import main; main(['--help'])",
    "start:transformers": "import transformers; transformers.LlamaForCausalLM",
    "start:load": "import quantlinear, transformers; quantlinear.load, transformers.LlamaForCausalLM",
}


def resident(model):
    """transformers only maps a file, and leaves reading it to the first forward."""
    for tensor in model.parameters():
        tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)[:: mmap.PAGESIZE].max()
    return model


def from_pretrained(folder, config=None, **options):
    options |= {"quantization_config": config} if config else {}
    return resident(transformers.LlamaForCausalLM.from_pretrained(folder, **options))


def loading(load, *arguments):
    return lambda folder, scratch: lambda: resident(load(folder, *arguments))


def writing(load, write):
    return lambda folder, scratch: partial(write, load(folder), scratch / "written")


def command(line):
    def run(folder, scratch):
        if cli.main(line.format(model=folder, scratch=scratch).split()):
            raise RuntimeError(f"quantlinear {line} failed")

    return lambda folder, scratch: partial(run, folder, scratch)


@torch.no_grad()
def dense_loss(folder):
    model = from_pretrained(folder, dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (1, WINDOW))
    model(ids, labels=ids, use_cache=False)
    return model


def bitsandbytes_nf4(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return from_pretrained(folder, config, device_map="cpu")


def save(model, folder):
    model.save_pretrained(folder)


# Step -> the family of its checkpoint, and a function that prepares it and returns the part to time.
STEPS = {
    **{f"load:{family}": (family, loading(ql.load)) for family in FAMILIES},
    "load:float/transformers": ("float", loading(from_pretrained)),
    "load:nf4/bitsandbytes": ("nf4", loading(partial(from_pretrained, device_map="cpu"))),
    "on-load:int4": ("float", loading(ql.load, ql.QuantConfig())),
    "on-load:nf4": ("float", loading(ql.load, NF4)),
    "on-load:nf4/from_pretrained": ("float", loading(from_pretrained, NF4)),
    "on-load:nf4/bitsandbytes": ("float", loading(bitsandbytes_nf4)),
    "save:quantlinear": ("quantlinear", writing(ql.load, save)),
    "save:float/transformers": ("float", writing(from_pretrained, save)),
    "export:gptq": ("quantlinear", writing(ql.load, partial(ql.export, format="gptq"))),
    "export:dense": ("quantlinear", writing(ql.load, partial(ql.export, format="dense"))),
    "quantize": ("float", command("quantize {model} --bits 4 --output {scratch}/written")),
    "perplexity": ("quantlinear", command("perplexity {model} {scratch}/text.txt --windows 1")),
    "perplexity/transformers": ("float", loading(dense_loss)),
}


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(step, folder):
    """Seconds, and the growth of the peak in bytes."""
    with TemporaryDirectory() as scratch, open(os.devnull, "w") as sink:
        Path(scratch, "text.txt").write_text("a" * WINDOW)
        with redirect_stdout(sink), redirect_stderr(sink):
            work = STEPS[step][1](folder, Path(scratch))
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before, start = memory("VmRSS"), time.perf_counter()
            result = work()  # noqa: F841 (freeing it is not timed)
            return time.perf_counter() - start, memory("VmHWM") - before


def measure_start(program):
    # The child reports its own peak: the kernel's figure for it would start from this process's size.
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    start = time.perf_counter()
    status = subprocess.check_output([sys.executable, "-c", report + program], text=True)
    return time.perf_counter() - start, 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def measure_in_process(context, step, folder):
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(measure, step, folder).result()


def fastest_of(run, options):
    """A virtual machine's first touch of memory that it has given back can take longer than a whole load."""
    runs = []
    while len(runs) < options.rounds and sum(seconds for seconds, _ in runs) < options.seconds:
        runs.append(run())
    seconds, peak = min(runs)
    return {"rounds": len(runs), "seconds": round(seconds, 3), "peak_mb": round(peak / 1e6)}


def measurements(steps, root, options):
    # Each measuring process forks from one that has done the imports and nothing else.
    context = multiprocessing.get_context("forkserver")
    modules = ["quantlinear.hf.load", "quantlinear.lora.export", "transformers.models.llama.modeling_llama"]
    peers = ["bitsandbytes"] if any("bitsandbytes" in step for step in steps) else []
    context.set_forkserver_preload(["__main__", *modules, *peers])
    for step in steps:
        if step in STARTS:
            yield {"step": step}, partial(measure_start, STARTS[step])
        for blocks in options.blocks if step in STEPS else ():
            folder = root / f"{options.shape}-{STEPS[step][0]}-{blocks}"
            if not folder.exists():
                with new_folder(folder) as staged:
                    write_checkpoint(staged, STEPS[step][0], options.shape, blocks)
                os.sync()  # or the kernel's writing would take a core from the step
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            row = {"step": step, "shape": options.shape, "blocks": blocks, "checkpoint_mb": round(size / 1e6)}
            yield row, partial(measure_in_process, context, step, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", default=["*"], help=f"patterns for: {[*STARTS, *STEPS]}")
    parser.add_argument("--shape", choices=SHAPES, default="tinyllama-1.1b")
    parser.add_argument("--blocks", nargs="+", type=int, default=[2, 20])
    parser.add_argument("--rounds", type=int, default=3, help="the fastest is reported")
    parser.add_argument("--seconds", type=float, default=4, help="no further round starts after this long")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the checkpoints, and reuse them")
    parser.add_argument("--output", type=Path, help="CSV file for the raw rows")
    options = parser.parse_args()
    steps = [step for step in (*STARTS, *STEPS) if any(fnmatchcase(step, p) for p in options.steps)]
    rows = []
    with TemporaryDirectory() as scratch:
        for row, run in measurements(steps, options.keep or Path(scratch), options):
            rows.append(row | fastest_of(run, options))
            print(*(f"{field}={value}" for field, value in rows[-1].items()), flush=True)
            if options.output:
                write_rows(options.output, rows)


if __name__ == "__main__":
    main()

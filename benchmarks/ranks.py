"""Memory and bytes read on each rank under tensor parallelism: python benchmarks/ranks.py

The ranks are fresh processes on the CPU, over gloo on loopback. Each loads a generated Llama and runs eight
tokens through it. Memory is the growth of the peak resident set. Linux only.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from checkpoints import SHAPES, write_checkpoint
from convert import memory
from results import write_rows
from torch import distributed as dist

import quantlinear as ql


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def measure(folder: Path, store: Path, world_size: int, rank: int) -> dict[str, int]:
    from transformers import logging

    logging.disable_progress_bar()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=world_size)
    resident, read = memory("VmRSS"), bytes_read()
    model = ql.load(folder, tp_plan="auto")
    read = bytes_read() - read
    with torch.no_grad():
        model(torch.arange(8)[None])
    dist.destroy_process_group()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return {"weights_mb": weights, "peak_mb": memory("VmHWM") - resident, "read_mb": read}


def resave(source: Path, target: Path) -> None:
    ql.load(source).save_pretrained(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--output", type=Path, help="CSV file for the raw rows")
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["quantlinear.hf.load", "transformers.models.llama.modeling_llama"])
    rows = []
    for case in ("gptq", "gptq-act-order"):
        with TemporaryDirectory() as scratch:
            foreign, saved = Path(scratch, "foreign"), Path(scratch, "saved")
            foreign.mkdir()
            write_checkpoint(foreign, case, options.shape, options.blocks)
            with ProcessPoolExecutor(1, context) as process:
                process.submit(resave, foreign, saved).result()
            for folder in (saved, foreign) if case == "gptq" else (saved,):
                for ranks in options.ranks:
                    store = Path(scratch, f"{folder.name}-{ranks}")
                    with ProcessPoolExecutor(ranks, context) as processes:
                        results = list(processes.map(partial(measure, folder, store, ranks), range(ranks)))
                    for rank, sizes in enumerate(results):
                        row = {"case": case, "files": folder.name, "shape": options.shape}
                        row |= {"blocks": options.blocks, "ranks": ranks}
                        rows.append(row | {"rank": rank} | {k: round(v / 1e6) for k, v in sizes.items()})
                        print(*(f"{field}={value}" for field, value in rows[-1].items()), flush=True)
    if options.output:
        write_rows(options.output, rows)


if __name__ == "__main__":
    main()

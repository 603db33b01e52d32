"""Speed and peak memory of loading generated Llama checkpoints: python benchmarks/convert.py

Each load runs in a fresh process, with the checkpoint in the page cache, so the time is the conversion's and
not the disk's. Memory is the growth of the peak resident set, mapped pages included. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from results import write_rows
from safetensors.torch import save_file

import quantlinear as ql

# Llama-8B's blocks. The vocabulary is small, so that nearly every byte is converted.
HIDDEN, INTERMEDIATE, KEYS, VOCABULARY, GROUP = 4096, 14336, 1024, 256, 128
SHAPES = {
    **{"self_attn.q_proj": (HIDDEN, HIDDEN), "self_attn.o_proj": (HIDDEN, HIDDEN)},
    **{"self_attn.k_proj": (KEYS, HIDDEN), "self_attn.v_proj": (KEYS, HIDDEN)},
    **{"mlp.gate_proj": (INTERMEDIATE, HIDDEN), "mlp.up_proj": (INTERMEDIATE, HIDDEN)},
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}
# Case -> numbers of blocks. The float cases quantize to 4 bits while they load.
CASES = {
    "gptq": (8, 16, 32),
    "gptq-act-order": (8, 32),
    "awq": (8,),
    "float": (2,),
    "float-from_pretrained": (2,),
}


def random_layer(case: str, outputs: int, inputs: int) -> dict[str, torch.Tensor]:
    def words(*shape: int) -> torch.Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    if case.startswith("float"):
        return {"weight": torch.randn(outputs, inputs, dtype=torch.float16)}
    groups = inputs // GROUP
    layer = {"qzeros": words(groups, outputs // 8), "scales": torch.rand(groups, outputs).half()}
    if case == "awq":
        return layer | {"qweight": words(inputs, outputs // 8)}
    order = torch.randperm(inputs) if case == "gptq-act-order" else torch.arange(inputs)
    return layer | {"qweight": words(inputs // 8, outputs), "g_idx": (order // GROUP).int()}


def write_checkpoint(folder: Path, case: str, blocks: int) -> int:
    """One shard for each block, and returns their bytes."""
    block = {
        f"{name}.{part}": tensor
        for name, shape in SHAPES.items()
        for part, tensor in random_layer(case, *shape).items()
    }
    block |= {f"{norm}_layernorm.weight": torch.ones(HIDDEN).half() for norm in ("input", "post_attention")}
    shards = [
        {f"model.layers.{index}.{key}": tensor for key, tensor in block.items()} for index in range(blocks)
    ]
    shards[0] |= {
        f"{name}.weight": torch.ones(VOCABULARY, HIDDEN).half() for name in ("model.embed_tokens", "lm_head")
    }
    shards[0]["model.norm.weight"] = torch.ones(HIDDEN).half()
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{blocks:05}.safetensors"
        save_file(shard, folder / name)
        weight_map |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    config = {
        "model_type": "llama",
        "dtype": "float16",
        "num_hidden_layers": blocks,
        "num_key_value_heads": 8,
    }
    config |= {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "vocab_size": VOCABULARY}
    if not case.startswith("float"):
        config["quantization_config"] = {"quant_method": case.split("-")[0], "bits": 4, "group_size": GROUP}
    (folder / "config.json").write_text(json.dumps(config))
    return sum(tensor.nbytes for shard in shards for tensor in shard.values())


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder: Path, case: str) -> tuple[float, int, int]:
    """Seconds, growth of the peak, and the model's bytes."""
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    load = ql.load  # the imports are not timed
    before, start = memory("VmRSS"), time.perf_counter()
    if case == "float-from_pretrained":
        model = LlamaForCausalLM.from_pretrained(folder, quantization_config=ql.QuantConfig())
    else:
        model = load(folder, ql.QuantConfig() if case == "float" else None)
    return time.perf_counter() - start, memory("VmHWM") - before, ql.explain(model).weight_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--blocks", nargs="+", type=int, help="in place of each case's own numbers")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--output", type=Path, help="CSV file for the raw rows")
    options = parser.parse_args()
    # Each measuring process forks from one that has done the imports and nothing else.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["quantlinear.hf.load", "transformers.models.llama.modeling_llama"])
    rows = []
    for case in options.cases:
        for blocks in options.blocks or CASES[case]:
            torch.manual_seed(0)
            with TemporaryDirectory() as folder:
                size, runs = write_checkpoint(Path(folder), case, blocks), []
                os.sync()  # or the kernel's writing would take a core from the load
                for _ in range(options.rounds):
                    with ProcessPoolExecutor(1, context) as process:
                        runs.append(process.submit(measure, Path(folder), case).result())
            seconds, peak, model_bytes = map(statistics.median, zip(*runs, strict=True))
            sizes = {
                "checkpoint_mb": size,
                "model_mb": model_bytes,
                "peak_mb": peak,
                "mb_per_s": size / seconds,
            }
            row = {"case": case, "blocks": blocks, "rounds": options.rounds, "seconds": round(seconds, 2)}
            rows.append(row | {name: round(value / 1e6) for name, value in sizes.items()})
            print(*(f"{field}={value}" for field, value in rows[-1].items()), flush=True)
    if options.output:
        write_rows(options.output, rows)


if __name__ == "__main__":
    main()

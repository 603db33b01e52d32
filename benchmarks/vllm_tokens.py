"""Tokens a second in vLLM, on its own dense layers and on the plugin's. It needs an environment with vLLM.

python benchmarks/vllm_tokens.py dense=HuggingFaceTB/SmolLM2-360M-Instruct int4=FOLDER

A round is one greedy `generate` from prompts of eight tokens. The first round is not counted.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

from results import write_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="LABEL=MODEL")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--compile", action="store_true", help="in place of vLLM's eager mode")
    parser.add_argument("--output", type=Path, help="CSV file for the raw rows")
    options = parser.parse_args()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.platforms import current_platform

    limits = {"max_model_len": 128 + options.new_tokens, "max_num_seqs": max(options.batches)}
    limits |= {"kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.2}
    modes = {
        "enforce_eager": not options.compile,
        "enable_prefix_caching": False,
        "skip_tokenizer_init": True,
    }
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=options.new_tokens, ignore_eos=True, detokenize=False
    )
    rows = []
    for label, model in (entry.split("=", 1) for entry in options.models):
        for dtype in options.dtypes:
            engine = vllm.LLM(model, dtype=dtype, **limits, **modes)
            for batch in options.batches:
                prompts = [{"prompt_token_ids": list(range(10 + row, 18 + row))} for row in range(batch)]
                speeds = []
                for _ in range(1 + options.rounds):
                    start = time.perf_counter()
                    engine.generate(prompts, sampling, use_tqdm=False)
                    speeds.append(round(batch * options.new_tokens / (time.perf_counter() - start), 1))
                row = {"model": label, "dtype": dtype, "batch": batch, "new_tokens": options.new_tokens}
                row |= {"tokens_per_s": statistics.median(speeds[1:]), "lowest": min(speeds[1:])}
                rows.append(
                    row | {"highest": max(speeds[1:]), "compiled": options.compile, "vllm": vllm.__version__}
                )
                print(*(f"{field}={value}" for field, value in rows[-1].items()), flush=True)
            engine.llm_engine.engine_core.shutdown()
            del engine
            cleanup_dist_env_and_memory()
    if options.output:
        write_rows(options.output, rows, current_platform.device_type)


if __name__ == "__main__":
    main()

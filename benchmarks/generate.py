"""Time whole models at batch 1, fused, adapted and beside peers: python benchmarks/generate.py --help"""

import argparse
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import models
import torch
import transformers
from harness import Timing, time_interleaved
from results import write_rows

import quantlinear as ql
from quantlinear.hf.compiling import cache_keyword
from quantlinear.kernels import FallbackWarning

Row = dict[str, object]

OURS = ("unfused", "fused", "unfused+lora", "fused+lora")
PEERS = ("dense", "bitsandbytes", "bitsandbytes+lora")
PROMPT_TOKENS = 8
RANK = 16


def build_contenders(
    name: str, names: Sequence[str], dtype: torch.dtype, device: torch.device, format: str = "int4"
) -> dict[str, torch.nn.Module]:
    base = cache(lambda kind: models.build(name, kind, dtype, device))
    contenders = {}
    for contender in names:
        kind, _, lora = contender.partition("+")
        model = base(kind if kind in PEERS else format)
        model = models.with_lora(model, RANK) if lora else models.sharing_weights(model)
        contenders[contender] = ql.fuse(model) if kind == "fused" else model
    return contenders


def generation(generate: Callable[..., object], device: torch.device, tokens: int) -> Callable[[], object]:
    """Exactly `tokens` greedy tokens."""
    ids = torch.arange(100, 100 + PROMPT_TOKENS, device=device)[None]
    return partial(generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **models.GREEDY)


def row(case: str, contender: str, tokens: int, timing: Timing) -> Row:
    milliseconds = {f"{field}_ms": round(1e3 * seconds, 3) for field, seconds in timing._asdict().items()}
    rate = round(tokens / timing.median, 2)
    return {"case": case, "contender": contender, "tokens": tokens, **milliseconds, "tokens_s": rate}


def measure_generate(contenders: dict[str, torch.nn.Module], tokens: int, rounds: int) -> Iterator[Row]:
    """Eager, with the set-up and the prompt. Fused models also run through `ql.generate`."""
    loops = {("model.generate", name): model.generate for name, model in contenders.items()}
    for name, model in contenders.items():
        if name.startswith("fused"):
            loops["ql.generate", name] = partial(ql.generate, model, compile=False)
    device = torch.device("cpu")
    calls = {" ".join(key): [generation(loop, device, tokens)] for key, loop in loops.items()}
    for (case, name), timing in zip(loops, time_interleaved(calls, device, rounds).values(), strict=True):
        yield row(case, name, tokens, timing)


@torch.no_grad()
def measure_forward(
    contenders: dict[str, torch.nn.Module], lengths: Sequence[int], rounds: int
) -> Iterator[Row]:
    """One forward pass with the last position's logits, as at the start of `generate`."""
    device = next(iter(contenders.values())).device
    for length in lengths:
        ids = torch.arange(length, device=device)[None]
        calls = {name: [partial(model, ids, logits_to_keep=1)] for name, model in contenders.items()}
        timings = time_interleaved(calls, device, rounds * 3 if length <= 16 else rounds, graphs=False)
        yield from (row("forward", name, length, timing) for name, timing in timings.items())


@torch.no_grad()
def measure_compiled(
    name: str = "llama-8b",
    device: torch.device | str = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    tokens: int = 256,
    rounds: int = 5,
    format: str = "int4",
) -> Iterator[Row]:
    """Decoding under Inductor, fused, with and without an adapter.

    "compiled generate" is what the command runs: on a GPU, one CUDA graph a token inside transformers' loop.
    "compiled step" is a step on a static cache with no Python between tokens, as a server would.
    """
    device = torch.device(device)
    for contender, model in build_contenders(name, ("fused", "fused+lora"), dtype, device, format).items():
        torch.compiler.reset()
        generate = generation(partial(ql.generate, model, compile=True), device, tokens)
        generate()
        for case, call, count, graphs in (
            ("compiled generate", generate, tokens, False),
            ("compiled step", _decoding_step(model, PROMPT_TOKENS + tokens), 1, True),
        ):
            timing = time_interleaved({contender: [call]}, device, rounds if count > 1 else 15, graphs)
            yield {"model": name, **row(case, contender, count, timing[contender])}


def _decoding_step(model: torch.nn.Module, slots: int) -> Callable[[], object]:
    """Feeds its own greedy token back in. Attention reads all `slots`, however few are filled."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=slots + 128)
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    keyword = cache_keyword(model)
    model(token, **{keyword: cache})

    @torch.compile(fullgraph=True)
    def step() -> None:
        token.copy_(model(token, **{keyword: cache}).logits.argmax(-1))

    for _ in range(3):  # no compiling may be left for the capture of a CUDA graph
        step()
    calls = itertools.count(1)

    def step_within_cache() -> None:
        if next(calls) % slots == 0:  # a CPU is timed over as many calls as fit its time
            cache.reset()
        step()

    return step_within_cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=(*models.PRETRAINED, *models.SHAPES), default="smollm2-135m")
    parser.add_argument("--contenders", nargs="+", choices=OURS + PEERS, default=OURS + PEERS)
    parser.add_argument("--format", choices=models.FORMATS, default="int4")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--compiled", action="store_true", help="time compiled decoding (implied on a GPU)")
    parser.add_argument("--forward", nargs="+", type=int, metavar="M", help="time one pass over M tokens")
    parser.add_argument("--tokens", type=int, help="new tokens (default: 24, or 256 compiled)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="CSV file for the raw rows")
    options = parser.parse_args()
    warnings.simplefilter("error", FallbackWarning)
    transformers.logging.disable_progress_bar()

    name, dtype, device = options.model, getattr(torch, options.dtype), options.device
    if options.forward:
        contenders = build_contenders(name, options.contenders, dtype, device, options.format)
        measured = measure_forward(contenders, options.forward, options.rounds)
    elif options.compiled or device.type == "cuda":
        measured = measure_compiled(
            name, device, dtype, options.tokens or 256, options.rounds, options.format
        )
    else:
        contenders = build_contenders(name, options.contenders, dtype, device, options.format)
        measured = measure_generate(contenders, options.tokens or 24, options.rounds)
    rows = []
    for result in measured:
        rows.append({"model": name, "dtype": options.dtype, "format": options.format, **result})
        line = "{case:<18} {contender:<18} {tokens:>4} tokens {median_ms:>10.1f} ms {tokens_s:>9.2f} tokens/s"
        print(line.format(**result), flush=True)
    if options.output:
        write_rows(options.output, rows, device)


if __name__ == "__main__":
    main()

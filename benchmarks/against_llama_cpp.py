"""Time prefill and decoding beside llama.cpp, on the same Q4_0 weights: pip install gguf llama-cpp-python"""

import argparse
import random
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path

import gguf_peer
import models
import torch
import transformers
from harness import ReadPass
from results import write_rows

import quantlinear as ql
from quantlinear.kernels import FallbackWarning

Row = dict[str, object]
# Given a prompt and a count of new tokens: the moment at which each token was known.
Contender = Callable[[Sequence[int], int], list[float]]

READ_PASS = "read pass"
SHORT_PROMPT = 8
CHECKED_PROMPT = 160
CHECKED_TOKENS = 4
# llama.cpp rounds activations to 8 bits, and we keep them in 16. A fault in either gives an error near 1.
LOGIT_ERROR_BOUND = 0.15


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.moments.append(time.perf_counter())

    def end(self) -> None:
        del self.moments[0]  # the prompt's


def greedy(generate: Callable[..., object], prompt: Sequence[int], count: int, **options: object) -> object:
    ids = torch.tensor([prompt])
    return generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **models.GREEDY, **options
    )


def our_moments(generate: Callable[..., object], prompt: Sequence[int], count: int) -> list[float]:
    greedy(generate, prompt, count, streamer=(clock := Clock()))
    return clock.moments


def peer_moments(engine: gguf_peer.Engine, prompt: Sequence[int], count: int) -> list[float]:
    return [time.perf_counter() for _ in engine.greedy(prompt, count)]


def read_pass(model: torch.nn.Module) -> Contender:
    """Reads as many bytes for each token as the packed weights have, and does nothing else."""
    nbytes = sum(tensor.nbytes for tensor in model.parameters() if not tensor.is_floating_point())
    (read,) = ReadPass(torch.device("cpu"), nbytes).calls(nbytes)
    return lambda prompt, count: [(read(), time.perf_counter())[1] for _ in range(count)]


def logit_errors(
    ours: Mapping[str, Callable[..., object]],
    peers: Mapping[str, gguf_peer.Engine],
    model: torch.nn.Module,
    prompt: list[int],
) -> dict[str, float]:
    """Each contender's logits after the prompt and a few decoded tokens, against one float32 pass."""
    decoded = {}
    for name, generate in ours.items():
        output = greedy(generate, prompt, CHECKED_TOKENS, output_logits=True, return_dict_in_generate=True)
        decoded[name] = output.sequences[0, :-1].tolist(), torch.cat(output.logits)
    for name, engine in peers.items():
        engine.clear()
        tokens, logits = list(prompt), [torch.tensor(engine.feed(prompt))]
        while len(logits) < CHECKED_TOKENS:
            tokens.append(int(logits[-1].argmax()))
            logits.append(torch.tensor(engine.feed(tokens[-1:])))
        decoded[name] = tokens, torch.stack(logits)
    reference = models.in_float32(model)
    expected, errors = {}, {}
    for name, (tokens, logits) in decoded.items():
        if (key := tuple(tokens)) not in expected:
            with torch.no_grad():
                expected[key] = reference(torch.tensor([tokens]), logits_to_keep=CHECKED_TOKENS).logits[0]
        errors[name] = float((logits - expected[key]).norm() / expected[key].norm())
        if not errors[name] < LOGIT_ERROR_BOUND:
            raise RuntimeError(f"the logits of {name} are off by {errors[name]:.3f}")
    return errors


def measure(
    contenders: Mapping[str, Contender], prompt: list[int], tokens: int, rounds: int
) -> Iterator[Row]:
    """Prefill is the time to the first token, set-up included. Decoding is the time of the others."""
    seconds = defaultdict(list)
    shuffler = random.Random(0)
    for _ in range(rounds):
        for length in (SHORT_PROMPT, len(prompt)):
            for name in shuffler.sample(list(contenders), len(contenders)):
                start = time.perf_counter()
                first, *_, last = contenders[name](prompt[:length], tokens + 1)
                seconds["decode", length, tokens, name].append(last - first)
                if length > SHORT_PROMPT and name != READ_PASS:
                    seconds["prefill", length, length, name].append(first - start)
    for (case, length, count, name), samples in sorted(seconds.items()):
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        times = {
            f"{key}_ms": round(1e3 * t, 2) for key, t in (("median", median), ("low", low), ("high", high))
        }
        rate = round(count / median, 1)
        yield {"case": case, "prompt": length, "contender": name, "tokens": count, **times, "tokens_s": rate}


def prompt_for(name: str, length: int) -> list[int]:
    """Real text for a real model, since our kernels repeat a token whose rounding error looks too large."""
    if name not in models.PRETRAINED:
        return list(range(100, 100 + length))
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(models.PRETRAINED[name])(text).input_ids
    return (ids * (length // len(ids) + 1))[:length]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=(*models.PRETRAINED, *models.SHAPES), default="tinyllama-1.1b")
    parser.add_argument("--prompt", type=int, default=512, help="tokens in the long prompt")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to decode after each prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="CSV file for the raw rows")
    options = parser.parse_args()
    warnings.simplefilter("error", FallbackWarning)
    transformers.logging.disable_progress_bar()

    build = f"llama-cpp-python={metadata.version('llama-cpp-python')} {gguf_peer.build_features()}"
    model = ql.fuse(models.build(options.model, "q4_0", torch.bfloat16, torch.device("cpu")))
    with tempfile.TemporaryDirectory() as folder:
        gguf_peer.write_gguf(model, path := Path(folder) / "model.gguf")
        engine = partial(gguf_peer.Engine, path, options.prompt + options.tokens + CHECKED_TOKENS)
        peers = {"llama.cpp": engine(flash_attention=False), "llama.cpp flash": engine(flash_attention=True)}
    ours = {
        "ql.generate": partial(ql.generate, model, compile=False),
        "ql.generate compiled": partial(ql.generate, model, compile=True),
    }
    prompt = prompt_for(options.model, options.prompt)
    start = time.perf_counter()
    greedy(ours["ql.generate compiled"], prompt[:SHORT_PROMPT], 2)
    notes: dict[str, Row] = {"ql.generate compiled": {"compile_s": round(time.perf_counter() - start, 1)}}
    notes |= {name: {"build": build} for name in peers}
    for name, error in logit_errors(ours, peers, model, prompt[:CHECKED_PROMPT]).items():
        notes.setdefault(name, {})["logit_error"] = round(error, 4)
        print(f"the logits of {name} are off by {error:.1%}")

    contenders = {name: partial(our_moments, generate) for name, generate in ours.items()}
    contenders |= {name: partial(peer_moments, engine) for name, engine in peers.items()}
    contenders[READ_PASS] = read_pass(model)
    rows = []
    for row in measure(contenders, prompt, options.tokens, max(options.rounds, 2)):
        rows.append({"model": options.model, **row, **notes.get(str(row["contender"]), {})})
        print("{case:<8} {prompt:>5} {contender:<21} {tokens_s:>8.1f} tokens/s".format(**row))
    if options.output:
        write_rows(options.output, rows)


if __name__ == "__main__":
    main()

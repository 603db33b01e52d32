"""Time a LoRA training step beside bitsandbytes, with its memory: python benchmarks/finetune.py --help"""

import argparse
import ctypes
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import contenders
import models
import peft
import torch
import transformers
from convert import memory
from harness import Timing, time_interleaved
from results import write_rows

import quantlinear as ql
from quantlinear.kernels import FallbackWarning

Row = dict[str, object]

RANK = 64
CONTENDERS = ("nf4", "bitsandbytes")


def milliseconds(timing: Timing) -> Row:
    return {f"{field}_ms": round(1e3 * seconds, 3) for field, seconds in timing._asdict().items()}


def training_step(model: torch.nn.Module, ids: torch.Tensor, dtype: torch.dtype) -> Callable[[], None]:
    """Forward, backward and AdamW, as Trainer does them."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)

    def step() -> None:
        with torch.autocast(ids.device.type, dtype, enabled=dtype != torch.float32):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_growth(step: Callable[[], None], device: torch.device) -> int:
    """The most bytes that a call adds. On a CPU it is the resident size, so that kernels' scratch counts."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = memory("VmRSS")
    step()
    return memory("VmHWM") - before


def measure_steps(
    name: str,
    length: int,
    dtype: torch.dtype,
    device: torch.device,
    names: Sequence[str] = CONTENDERS,
    dropout: float = 0.0,
    rounds: int = 3,
    **overrides: int,
) -> Iterator[Row]:
    """One sequence a step, with checkpointing. No contender's base is upcast.

    Peak memory is the model's tensors plus what its first step adds, the optimizer's state included.
    """
    torch.manual_seed(0)
    steps, peaks = {}, {}
    for contender in names:
        model = models.build(name, contender, dtype, device, **overrides)
        config = models.lora_config(RANK, dropout)
        if contender in models.FORMATS:
            model = ql.prepare_for_training(model, config)
        else:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # the newer name is not in transformers 5.17
                model.gradient_checkpointing_enable({"use_reentrant": False})
            model = peft.get_peft_model(model, config).train()
        ids = torch.randint(model.config.vocab_size, (1, length), device=device)
        # A short pass first, so that no contender is charged for libraries that load on first use.
        training_step(model, ids[:, :2], dtype)()
        steps[contender] = training_step(model, ids, dtype)
        tensors = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
        peaks[contender] = sum(tensors.values())

    # The harness does not count its first call, so that one is watched for its memory.
    growth: dict[str, int] = {}

    def watched(contender: str) -> Callable[[], None]:
        def step() -> None:
            if contender in growth:
                return steps[contender]()
            growth[contender] = peak_growth(steps[contender], device)

        return step

    timings = time_interleaved({c: [watched(c)] for c in names}, device, rounds, graphs=False)
    for contender, timing in timings.items():
        yield {
            "case": f"step of {name}",
            "contender": contender,
            "tokens": length,
            "dropout": dropout,
            "rounds": rounds,
            **overrides,
            **milliseconds(timing),
            "peak_mib": round((peaks[contender] + growth[contender]) / 2**20),
        }


def measure_layer(
    shape: str = "4096x4096",
    tokens: int = 2048,
    device: torch.device | str = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    rounds: int = 15,
) -> Iterator[Row]:
    """Forward and backward of one NF4 layer with a float32 rank-64 adapter, under autocast, in eager mode."""
    device = torch.device(device)
    in_features, out_features = map(int, shape.split("x"))
    weight = torch.randn(out_features, in_features, device=device).mul_(0.02).to(dtype)
    x = torch.randn(tokens, in_features, device=device).to(dtype).requires_grad_()
    grad = torch.randn(tokens, out_features, device=device).to(dtype)

    def forward_and_backward(contender: str) -> Callable[[], object]:
        holder = torch.nn.Sequential(contenders.build(contender, weight).new_copy())
        holder.is_loaded_in_4bit = contender in contenders.PEERS  # how PEFT knows bitsandbytes' layers
        model = ql.fuse(peft.get_peft_model(holder, peft.LoraConfig(r=RANK, target_modules=["0"]))).train()
        leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]

        def call() -> object:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                y = holder(x)
            return torch.autograd.grad(y, leaves, grad)

        return call

    calls = {name: [forward_and_backward(name)] * 4 for name in ("nf4-g64", "bitsandbytes-nf4")}
    for name, timing in time_interleaved(calls, device, rounds, graphs=False).items():
        yield {"case": f"layer {shape}", "contender": name, "tokens": tokens, **milliseconds(timing)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=(*models.PRETRAINED, *models.SHAPES), default="smollm2-135m")
    parser.add_argument("--blocks", type=int, help="of a random model")
    parser.add_argument(
        "--vocabulary", type=int, help="of a random model, whose head can outweigh few blocks"
    )
    parser.add_argument("--layer", metavar="INxOUT", help="time one adapted layer instead")
    parser.add_argument("--tokens", nargs="+", type=int, default=[256])
    kinds = (*models.FORMATS, "bitsandbytes", "dense")
    parser.add_argument("--contenders", nargs="+", choices=kinds, default=CONTENDERS)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="2 or more, after one that is not counted")
    parser.add_argument("--output", type=Path, help="CSV file for the raw rows")
    options = parser.parse_args()
    warnings.simplefilter("error", FallbackWarning)
    transformers.logging.disable_progress_bar()

    dtype, device = getattr(torch, options.dtype), options.device
    sizes = {"num_hidden_layers": options.blocks, "vocab_size": options.vocabulary}
    rows = []
    for tokens in options.tokens:
        if options.layer:
            measured = measure_layer(options.layer, tokens, device, dtype, options.rounds)
        else:
            settings = tokens, dtype, device, options.contenders, options.dropout, options.rounds
            measured = measure_steps(options.model, *settings, **{k: v for k, v in sizes.items() if v})
        for result in measured:
            rows.append({"dtype": options.dtype, **result})
            print(*(f"{field}={value}" for field, value in rows[-1].items()), flush=True)
    if options.output:
        write_rows(options.output, rows, device)


if __name__ == "__main__":
    main()

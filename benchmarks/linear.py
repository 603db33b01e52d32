"""Time one linear layer beside its peers, on a CPU or a GPU: python benchmarks/linear.py --help"""

import argparse
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import contenders
import torch
from harness import COLD_BYTES, ReadPass, copies_for, microseconds, time_interleaved
from results import write_rows

import quantlinear as ql
from quantlinear import kernels
from quantlinear.kernels.verify import BOUNDS

LLAMA_8B = ("4096x4096", "4096x14336", "14336x4096")
DEFAULT_CONTENDERS = ("int4-g128", "int2-g128", "nf4-g64", "torch-int4", "bitsandbytes-nf4", "dense")
PEER_BOUND = 3e-2  # peers round more than we allow ourselves; this catches one that is called wrongly
READ = "read-only"
LINE = (
    "{shape:>11} M={tokens:<4} {contender:<18} {dtype:<8} {median_us:>11.1f} us  {share_of_read:4.0%} "
    "of {read_gb_s} GB/s {gflop_s:>7.1f} GFLOP/s  error {error}  {kernel}"
)


@torch.inference_mode()
def measure(
    shape: str,
    tokens: Sequence[int],
    names: Sequence[str],
    dtype: torch.dtype,
    device: torch.device,
    rounds: int,
    cold_bytes: int = COLD_BYTES,
    graphs: bool = True,
    guard: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> Iterator[dict[str, object]]:
    """One row for each number of tokens and contender. `shape` is inputs x outputs.

    A contender is built and checked under `guard(what)`, and left out if that swallows an error.
    """
    in_features, out_features = map(int, shape.split("x"))
    torch.manual_seed(0)
    weight = torch.randn(out_features, in_features, device=device).mul_(0.02).to(dtype)
    built, layers, checked, dtypes = {}, {}, {}, {}
    for name in names:
        plain_name, _, own_dtype = name.partition(":")
        dtypes[name] = getattr(torch, own_dtype) if own_dtype else dtype
        with guard(f"{name} at {shape}"):
            try:
                contender = contenders.build(plain_name, weight.to(dtypes[name]))
            except ImportError as error:
                print(f"skipping {name}: {error}")
                continue
            copies = [contender.new_copy() for _ in range(copies_for(contender.nbytes, cold_bytes))]
            for layer in copies:  # some peers repack their weights in the first call
                layer(weight[:1].to(dtypes[name]))
            # The last outputs are checked, where a slip in an index shows first.
            built[name], layers[name], checked[name] = contender, copies, contender.matrix()[-512:].double()
    read_bytes = min(min(contender.nbytes for contender in built.values()) * 2, cold_bytes)
    read_calls = ReadPass(device, cold_bytes).calls(read_bytes)

    for rows in tokens:
        normal = torch.randn(rows, in_features, device=device)
        errors, calls = {}, {}
        for name, matrix in checked.items():
            x = normal.to(dtypes[name])
            expected = x[-8:].double() @ matrix.T
            with guard(f"{name} at {shape}, M={rows}"):
                error = float((layers[name][0](x)[-8:, -512:] - expected).norm() / expected.norm())
                if not error <= (PEER_BOUND if contenders.is_peer(name) else BOUNDS[x.dtype]):
                    raise AssertionError(f"{name} is wrong at {shape}, M={rows}: relative error {error:.1e}")
                errors[name], calls[name] = error, [partial(layer, x) for layer in layers[name]]
        # Long calls vary little, and need fewer rounds.
        timings = time_interleaved(
            {**calls, READ: read_calls}, device, rounds if rows < 128 else rounds // 4, graphs
        )
        bandwidth = read_bytes / timings.pop(READ).median
        for name, timing in timings.items():
            layer = layers[name][0]
            yield {
                "shape": shape,
                "tokens": rows,
                "dtype": str(dtypes[name]).removeprefix("torch."),
                "contender": name.partition(":")[0],
                "kernel": kernels.describe(layer.packed, dtypes[name], rows)
                if isinstance(layer, ql.QuantLinear)
                else "",
                **microseconds(timing, device),
                "read_gb_s": round(bandwidth / 1e9, 1),
                "share_of_read": round(built[name].nbytes / timing.median / bandwidth, 3),
                "gflop_s": round(2 * rows * weight.numel() / timing.median / 1e9, 1),
                "error": f"{errors[name]:.1e}",
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=LLAMA_8B, help="inputs x outputs")
    parser.add_argument("--tokens", nargs="+", type=int, default=(1, 4, 16, 256))
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=DEFAULT_CONTENDERS,
        help=f"peers ({', '.join(contenders.PEERS)}) and formats. {contenders.parse_format.__doc__} "
        "A suffix such as :float32 gives one its own dtype.",
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cpu-path", choices=kernels.cpu.paths())
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--cold-mb", type=int, default=COLD_BYTES >> 20, help="memory that weights rotate through"
    )
    parser.add_argument(
        "--output", type=Path, help="CSV file for the raw rows, such as benchmarks/results/NAME.csv"
    )
    options = parser.parse_args()
    warnings.simplefilter("error", kernels.FallbackWarning)

    rows, path = [], {"cpu_path": options.cpu_path} if options.cpu_path else {}
    settings = getattr(torch, options.dtype), options.device, options.rounds, options.cold_mb << 20
    with ql.ops.use_backend(options.cpu_path) if options.cpu_path else nullcontext():
        for shape in options.shapes:
            for row in measure(shape, options.tokens, options.contenders, *settings):
                rows.append(row | path)
                print(LINE.format(**row), flush=True)
            if options.output:
                write_rows(options.output, rows, options.device)


if __name__ == "__main__":
    main()

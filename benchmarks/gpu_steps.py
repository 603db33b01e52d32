"""The steps of gpu.py, one function each. They import quantlinear late, since the first one builds it."""

import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import harness
import torch
from gpu_summary import ACT_ORDER, INT2, INT4, NF4, REAL, TOY
from results import environment

ROOT = Path(__file__).resolve().parents[1]
DTYPE = torch.bfloat16
# Those with the `device` fixture, and one that looks for cuBLAS.
_LAYER_TESTS = (
    "tests/layer tests/test_op.py tests/test_op_errors.py tests/fusion tests/lora tests/test_gpu_dispatch.py"
)

Row = dict[str, object]


class Absent(Exception):
    """The step needs something that this machine lacks."""


class Bench:
    """One step's settings, and its line to the process that saves the results."""

    def __init__(self, dry_run: bool, send: Callable[[object], None]) -> None:
        self.dry_run, self.send, self.failed = dry_run, send, False
        self.device = torch.device("cpu") if dry_run else torch.device("cuda", 0)
        self.shapes, self.tokens = TOY if dry_run else REAL
        self.rounds, self.cold_bytes = (2, 1 << 16) if dry_run else (15, harness.COLD_BYTES)

    @cached_property
    def environment(self) -> Row:
        return environment(self.device)

    def save(self, rows: Iterable[Row]) -> None:
        self.send(("rows", [row | self.environment for row in rows]))

    def note(self, text: str) -> None:
        self.send(("note", " ".join(text.split())[:300]))

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """An error inside fails the step, but does not end it."""
        try:
            yield
        except Absent:
            raise
        except Exception as error:
            self.failed = True
            traceback.print_exc()
            self.note(f"{what}: {type(error).__name__}: {error}")


def run(name: str, dry_run: bool, send: Callable[[object], None]) -> None:
    bench = Bench(dry_run, send)
    try:
        with bench.guard(name):
            if name != "build":
                from quantlinear.kernels import FallbackWarning

                warnings.simplefilter("error", FallbackWarning)
            globals()[name](bench)
    except Absent as absent:
        bench.note(f"needs {absent}")
        send(("outcome", "skipped"))
    else:
        send(("outcome", "failed" if bench.failed else "passed"))


def _need(found: object, what: str) -> None:
    if not found:
        raise Absent(what)


def build(bench: Bench) -> None:
    """Builds the native extension in place, unless one loads that can launch the CUDA kernels."""
    from quantlinear.kernels import cpu

    if not cpu.missing_reason and hasattr(torch.ops.quantlinear_cuda, "replay"):
        return
    # Away from pyproject.toml, whose metadata an older setuptools would refuse.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "csrc").symlink_to(ROOT / "csrc")
        command = sys.executable, ROOT / "setup.py", "build_ext", "--force", "--build-lib", ROOT
        subprocess.run(command, cwd=folder, env=os.environ | {"QUANTLINEAR_REQUIRE_NATIVE": "1"}, check=True)
    bench.note("built the native extension")


# Stages 1 and 2: is it right?


def _pytest(
    bench: Bench, paths: str, selected: str, rehearsed: str, workers: int = 0, under: Sequence[str] = ()
) -> None:
    """`rehearsed` selects the tests of a dry run. A run in which no test passes has failed."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-k", rehearsed if bench.dry_run else selected, f"--junitxml={report}", "-v", "-rs"]
        options += ["--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
        if workers and not bench.dry_run and find_spec("xdist"):
            options += "-p", "xdist.plugin", f"-n{min(workers, os.cpu_count() or 1)}"
        command = [*under, sys.executable, "-m", "pytest", *paths.split(), *options]
        # Other packages' plugins are slow to load, and one that is broken would stop every test.
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        status = subprocess.run(command, cwd=ROOT, env=variables).returncode
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [case.get("name") for case in cases if {"failure", "error"} & {child.tag for child in case}]
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - len(failed) - skipped
    bench.note(f"{passed} passed, {len(failed)} failed, {skipped} skipped")
    for name in failed:
        bench.note(f"{name} failed")
    if status or not passed:
        raise RuntimeError(f"exit status {status}" if status else "no test ran")


def wrappers(bench: Bench) -> None:
    _pytest(bench, "tests/cuda/test_wrappers.py", "each_wrapper and gpu", "each_wrapper and emulated")


def check(bench: Bench) -> None:
    from quantlinear.check import STANDARD_SUBJECTS, report

    if not report(STANDARD_SUBJECTS[: 1 if bench.dry_run else None], bench.device):
        raise RuntimeError("a back end is off: log.txt has the table")


def graph_tests(bench: Bench) -> None:
    """Alone on the GPU, since one of them times the first call."""
    _need(not bench.dry_run, "a GPU")
    _pytest(bench, "tests/cuda/test_on_gpu.py", "gpu", "")


def kernel_tests(bench: Bench) -> None:
    paths = "tests/cuda/test_kernels.py tests/cuda/test_accuracy.py"
    _pytest(bench, paths, "gpu", "emulated and same_bits", workers=8)


def layer_tests(bench: Bench) -> None:
    paths = "tests/layer/test_inputs.py" if bench.dry_run else _LAYER_TESTS
    _pytest(bench, paths, "gpu", "reference and no_dense_weight", workers=12)


def _sanitize(bench: Bench, tool: str, selected: str) -> None:
    _need(not bench.dry_run, "a GPU")
    _need(shutil.which("compute-sanitizer"), "compute-sanitizer")
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # an overrun within torch's pool would not show
    # Our kernels alone, by their mangled namespace. Libraries probe the driver with calls that fail.
    options = f"--tool {tool} --kernel-name kns=2ql4cuda --report-api-errors no --error-exitcode 99".split()
    _pytest(
        bench,
        "tests/cuda/test_kernels.py",
        f"gpu and ({selected})",
        "",
        under=["compute-sanitizer", *options],
    )


def memcheck(bench: Bench) -> None:
    _sanitize(bench, "memcheck", "ragged or any_element or out_of_range or random_calls or dequantize")


def racecheck(bench: Bench) -> None:
    _sanitize(bench, "racecheck", "random_calls or gate_and_up")


# Stage 3: is it fast? Each peer has a step of its own, in which it takes turns with quantlinear.


def _time_layers(bench: Bench, *names: str, graphs: bool = True, **fields: object) -> None:
    import contenders
    import linear

    from quantlinear import QuantLinear

    def megabytes(shape: str, name: str) -> Row:
        if name in contenders.PEERS:
            return {}
        sizes, config = map(int, shape.split("x")), contenders.parse_format(name)[0]
        return {"weight_mb": QuantLinear(*sizes, config=config, device="meta").format.nbytes / 1e6}

    settings = DTYPE, bench.device, bench.rounds, bench.cold_bytes, graphs, bench.guard
    for shape in bench.shapes:
        with bench.guard(shape):
            for row in linear.measure(shape, bench.tokens, names, *settings):
                bench.save([row | megabytes(shape, row["contender"]) | fields])


def cublas(bench: Bench) -> None:
    """And tinygemm, the other peer that comes with torch."""
    source, target = torch.rand(2, bench.cold_bytes // 4, device=bench.device)
    timings = harness.time_interleaved({"copy": [partial(target.copy_, source)] * 4}, bench.device)
    copy_gb_s = round(2 * source.nbytes / timings["copy"].median / 1e9, 1)  # read plus written
    _time_layers(bench, INT4, INT2, NF4, ACT_ORDER, "dense", "torch-int4", copy_gb_s=copy_gb_s)


def bitsandbytes(bench: Bench) -> None:
    _need(find_spec("bitsandbytes"), "bitsandbytes")
    _time_layers(bench, NF4, "bitsandbytes-nf4")


def vllm(bench: Bench) -> None:
    import contenders

    _need(contenders.vllm_library() and not bench.dry_run, "a GPU and vllm, for Marlin and Machete")
    _time_layers(bench, INT4, "marlin-int4", "machete-int4")


def humming(bench: Bench) -> None:
    _need(find_spec("humming") and not bench.dry_run, "a GPU and humming-kernels")
    _time_layers(bench, INT4, INT2, "humming-int4", "humming-int2")


def gemlite(bench: Bench) -> None:
    _need(find_spec("gemlite") and not bench.dry_run, "a GPU and gemlite")
    # It comes tuned for Llama-8B at 4 bits. Any other case compiles some twenty kernels, so those go last.
    for shapes in (bench.shapes[:4], bench.shapes[4:]):
        bench.shapes = shapes
        _time_layers(bench, INT4, "gemlite-int4")
        _time_layers(bench, INT2, "gemlite-int2")


def eager(bench: Bench) -> None:
    """Without graphs, where the host's time shows. No target counts these rows."""
    bench.shapes, bench.tokens = bench.shapes[:2], (1, 256)
    _time_layers(bench, INT4, "int3-g128", "dense", "torch-int4", graphs=False)


# Stage 4: what would be faster, and what does a whole model make of it?


def _sweep(bench: Bench, shapes: Sequence[str], formats: Sequence[str], overlap: bool) -> None:
    import gpu_sweep

    for shape in shapes:
        for format in formats:
            with bench.guard(f"{format} at {shape}"):
                settings = DTYPE, bench.device, bench.cold_bytes, overlap, bench.guard
                for rows in gpu_sweep.measure(shape, format, bench.tokens, *settings):
                    bench.save(rows)


def sweep(bench: Bench) -> None:
    _sweep(bench, bench.shapes[:4], (INT4, INT2, NF4), overlap=False)


def overlap(bench: Bench) -> None:
    """Programmatic dependent launch. It is never chosen, and runs last in case it hangs."""
    _need(bench.dry_run or torch.cuda.get_device_capability() >= (9, 0), "sm_90 or later")
    bench.tokens = 1, 16
    _sweep(bench, bench.shapes[:4], (INT4, INT2), overlap=True)


def training(bench: Bench) -> None:
    _need(find_spec("bitsandbytes"), "bitsandbytes")
    import finetune

    sizes = ("256x128", 8) if bench.dry_run else ("4096x4096", 2048)
    bench.save(finetune.measure_layer(*sizes, bench.device, DTYPE, bench.rounds))


def decoding(bench: Bench) -> None:
    import generate
    import models

    name, tokens = "llama-8b", 256
    if bench.dry_run:
        name, tokens = "toy", 2
        models.SHAPES[name] = 128, 128, 1, 2, 2, 128
        torch.compiler.set_stance("force_eager")
    for row in generate.measure_compiled(name, bench.device, DTYPE, tokens, rounds=3):
        bench.save([row])

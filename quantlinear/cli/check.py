"""Compare every back end on this machine with the reference."""

from argparse import ArgumentParser, Namespace
from functools import partial

import quantlinear
from quantlinear import check
from quantlinear.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="check on this model's weights (default: on random ones)")
    parser.add_argument("--revision", help="branch, tag or commit on the hub")
    options.add_placement(parser)
    options.add_quantization(parser)


def run(arguments: Namespace) -> int:
    config = options.quant_config(arguments, allow_ruin=True)
    subjects = list(check.STANDARD_SUBJECTS)
    if arguments.model is not None:
        model = quantlinear.load(arguments.model, config, fuse=False, **options.load_options(arguments))
        subjects = check.subjects_of(model)
    elif config or options.given(arguments, "revision", "dtype"):
        raise ValueError("--revision, --dtype and the quantization options need a model")
    return 0 if check.report(subjects, arguments.device, partial(print, flush=True)) else 1

"""Write a model for other libraries, or in quantlinear's own format."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

import quantlinear
from quantlinear.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    output = parser.add_mutually_exclusive_group(required=True)
    output.add_argument("folder", nargs="?", type=Path, help="a new or empty folder")
    output.add_argument("--output", type=Path, metavar="FOLDER", help="the same, as an option")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("gptq", "dense", "quantlinear"),
        default="gptq",
        help="for gptqmodel (the default), for transformers alone, or for quantlinear",
    )
    parser.add_argument(
        "--dtype",
        choices=(*options.DTYPES, "auto"),
        help="of a dense export (default: float32); auto is float16 if an adapter's update survives that",
    )
    options.add_adapter(parser)
    parser.add_argument(
        "--base", help="the float model to merge the adapter into, in place of the packed weights"
    )
    options.add_quantization(parser)


def run(arguments: Namespace) -> None:
    from quantlinear.formats.writing import check_unused
    from quantlinear.hf.export import check_options

    folder = arguments.folder or arguments.output
    dtype = getattr(torch, arguments.dtype) if arguments.dtype in options.DTYPES else arguments.dtype
    check_options(arguments.format, dtype)
    check_unused(folder)
    config = options.base_config(arguments)
    model = quantlinear.load(arguments.model, config, **options.given(arguments, "revision"))
    quantlinear.export(
        options.adapted(model, arguments), folder, arguments.format, dtype=dtype, base=arguments.base
    )

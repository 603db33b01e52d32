"""Measure a model's perplexity on a text, and its KL divergence from a reference model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import quantlinear
from quantlinear.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("file", type=Path, help=options.TEXT_FILE)
    parser.add_argument(
        "--reference", metavar="MODEL", help="such as the float model that this was made from"
    )
    options.add_windows(parser, "to score, from the start of the text", None)
    options.add_adapter(parser)
    options.add_placement(parser)
    options.add_quantization(parser)


def run(arguments: Namespace) -> None:
    config = options.quant_config(arguments)
    from tqdm.auto import tqdm

    from quantlinear.model.perplexity import logits_of, score

    cut = options.read_text(arguments.file, arguments)
    loading = options.load_options(arguments, float32_on_cpu=True)
    model = options.adapted(quantlinear.load(arguments.model, config, **loading), arguments)
    windows, reference = cut(model)[: arguments.windows], None
    if arguments.reference is not None:
        if arguments.reference != arguments.model:
            loading.pop("revision", None)
        other = quantlinear.load(arguments.reference, **loading)
        cut(other)  # refuses a text that the reference cannot read
        reference = logits_of(other, windows)
    print(score(windows, logits_of(model, tqdm(windows, desc="Scoring", unit="window")), reference))

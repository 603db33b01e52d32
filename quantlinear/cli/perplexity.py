"""Measure a model's perplexity on a text, and its KL divergence from a reference model."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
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
    config = options.base_config(arguments)
    from tqdm.auto import tqdm

    from quantlinear.model.perplexity import logits_of, score

    cut = options.read_text(arguments.file, arguments)
    if arguments.reference is not None:
        _check_tokenizers(arguments)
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


def _check_tokenizers(arguments: Namespace) -> None:
    from quantlinear.hf.tokenizer import load_tokenizer

    vocabularies = []
    for name, revision in ((arguments.model, arguments.revision), (arguments.reference, None)):
        with suppress(ValueError):  # a model may come without one
            vocabularies.append(load_tokenizer(name, revision=revision).get_vocab())
    if len(vocabularies) == 2 and any(vocabularies[1].get(t, i) != i for t, i in vocabularies[0].items()):
        raise ValueError(
            f"{arguments.model} and {arguments.reference} number their tokens differently: "
            "KL needs the same tokens in both"
        )

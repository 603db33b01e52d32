"""Answer a prompt."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields

import quantlinear
from quantlinear.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--system", help="a system message for the chat template")
    parser.add_argument("--raw", action="store_true", help="continue the prompt without the chat template")
    parser.add_argument("--tokenizer", help="hub name or folder, for a model that comes without one")
    options.add_adapter(parser)
    parser.add_argument(
        "--compile",
        action=BooleanOptionalAction,
        help="compile the decoding step (default: where --max-new-tokens is enough to repay it)",
    )
    options.add_placement(parser)
    options.add_quantization(parser)
    group = parser.add_argument_group("sampling", "The defaults are those of the model's generation config.")
    group.add_argument("--max-new-tokens", type=int, help="(default: 256)")
    group.add_argument("--temperature", type=float, help="0 always takes the likeliest token")
    group.add_argument("--top-k", type=int)
    group.add_argument("--top-p", type=float)
    group.add_argument("--min-p", type=float)
    group.add_argument("--repetition-penalty", type=float)
    group.add_argument("--seed", type=int)


def run(arguments: Namespace) -> None:
    config = options.base_config(arguments)
    from quantlinear.hf.answer import Sampling, encode_prompt, stream_answer
    from quantlinear.hf.tokenizer import load_tokenizer

    sampling = Sampling(**options.given(arguments, *(field.name for field in fields(Sampling))))
    if arguments.tokenizer:
        tokenizer = load_tokenizer(arguments.tokenizer)
    else:
        tokenizer = load_tokenizer(arguments.model, **options.given(arguments, "revision"))
    ids = encode_prompt(tokenizer, arguments.prompt, arguments.system, chat=not arguments.raw)
    model = quantlinear.load(arguments.model, config, **options.load_options(arguments))
    model = options.adapted(model, arguments)
    print(stream_answer(model, tokenizer, ids, sampling, arguments.compile), file=sys.stderr)

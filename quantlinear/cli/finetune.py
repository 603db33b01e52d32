"""Train a LoRA adapter on text or conversations."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

import quantlinear
from quantlinear.cli import options
from quantlinear.lora.settings import Settings


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("data", type=Path, help=options.TEXT_FILE)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in DIR, if any")
    parser.add_argument("--tokenizer", help="hub name or folder, for a model that comes without one")
    options.add_placement(parser)
    options.add_quantization(parser)
    group = parser.add_argument_group("training", conflict_handler="resolve")
    group.add_argument(
        "--dtype",
        choices=options.DTYPES,
        help="of activations and float weights (default: the model's, but float32 on a CPU unless the model "
        "is bfloat16 and the CPU has instructions for that)",
    )
    for option in fields(Settings):
        described = f"{option.metadata['help']} (default: {option.default})"
        group.add_argument(f"--{option.name.replace('_', '-')}", type=type(option.default), help=described)
    group.add_argument(
        "--target",
        action="append",
        metavar="MODULE",
        help="adapt only these; repeatable (default: all linear)",
    )
    group.add_argument("--no-checkpointing", action="store_true", help="keep activations: faster, and larger")


def run(arguments: Namespace) -> None:
    config = options.quant_config(arguments)
    settings = Settings(**options.given(arguments, *(option.name for option in fields(Settings))))
    from quantlinear.hf.tokenizer import load_tokenizer
    from quantlinear.lora.data import read_documents
    from quantlinear.lora.finetune import check_output, describe_run, finetune, in_training_dtype

    revision = {} if arguments.tokenizer else options.given(arguments, "revision")
    documents = read_documents(
        arguments.data, load_tokenizer(arguments.tokenizer or arguments.model, **revision)
    )
    name = options.model_name(arguments)
    identity = {"model": name, "revision": arguments.revision, "quantization": config and vars(config)}
    described = describe_run(settings, documents, **identity, target=arguments.target, dtype=arguments.dtype)
    check_output(arguments.output, described, arguments.resume)
    model = quantlinear.load(name, config, **options.load_options(arguments))
    if hasattr(model, "peft_config"):
        raise ValueError(
            f"{arguments.model} holds an adapter, and finetune starts a new one: pass its base, or merge it "
            "first with `quantlinear export --format dense`. To finish a stopped run, repeat it with --resume"
        )
    finetune(
        model if arguments.dtype else in_training_dtype(model),
        documents,
        arguments.output,
        settings,
        described,
        arguments.target,
        not arguments.no_checkpointing,
    )

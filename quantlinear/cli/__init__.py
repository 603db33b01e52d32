"""The `quantlinear` command. Each module named in COMMANDS has `add_arguments(parser)` and `run(arguments)`.

Commands import transformers inside `run`, so that help and usage errors come at once.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

COMMANDS = ("generate", "quantize", "finetune", "perplexity", "export", "check")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "quantlinear", description="Run language models on 2-bit and 4-bit weights."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"quantlinear.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except BrokenPipeError:
        # Python flushes stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"quantlinear: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

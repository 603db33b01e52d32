"""Quantize a float model and save it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

import quantlinear
from quantlinear.cli import options
from quantlinear.config import QuantConfig


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    options.add_placement(parser)
    options.add_quantization(parser)
    group = parser.add_argument_group("calibration", f"A FILE is {options.TEXT_FILE}.")
    group.add_argument(
        "--calibration", type=Path, metavar="FILE", help="text like that which the model will see"
    )
    group.add_argument(
        "--held-out", type=Path, metavar="FILE", help="to measure KL on (default: unused calibration text)"
    )
    options.add_windows(group, "to calibrate on", 64)
    group.add_argument("--seed", type=options.integer_from(0), default=0, help="of their draw (default: 0)")


def run(arguments: Namespace) -> None:
    config = options.quant_config(arguments, allow_ruin=arguments.calibration is not None) or QuantConfig()
    from quantlinear.formats.writing import new_folder
    from quantlinear.model import assess
    from quantlinear.model.perplexity import score

    # Entered first, so that a folder which cannot be written is found out before the work is done.
    with new_folder(arguments.output) as staged:
        files = options.given(arguments, "calibration", "held_out")
        texts = {name: options.read_text(path, arguments) for name, path in files.items()}
        if not texts:
            model = quantlinear.load(arguments.model, config, False, **options.load_options(arguments))
        else:
            model = quantlinear.load(
                arguments.model, fuse=False, **options.given(arguments, "revision", "dtype")
            )
            device = arguments.device or (torch.device("cuda") if torch.cuda.is_available() else None)
            windows = {name: cut(model) for name, cut in texts.items()}
            ids, held_out = None, assess.held_out_windows(windows["held_out"]) if "held_out" in texts else []
            if "calibration" in texts:
                drawn, spare = assess.draw_windows(
                    windows["calibration"], arguments.windows, arguments.seed, hold_out=not held_out
                )
                assess.check_enough(model, config, drawn)
                ids, held_out = torch.stack(drawn), held_out or spare
            reference = assess.window_logits(model, held_out, device)
            quantlinear.quantize(model, config, ids, device=device)
        quantlinear.export(model, staged, "quantlinear")
    print(assess.describe_size(model))
    if texts:
        print("On held-out text, with the float model as the reference:")
        print(score(held_out, assess.window_logits(model, held_out, device), reference))

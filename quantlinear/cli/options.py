"""Options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

import torch

import quantlinear
from quantlinear.config import QuantConfig
from quantlinear.weight.format import BIT_WIDTHS, CODEBOOKS

DTYPES = ("float16", "bfloat16", "float32")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a name on the Hugging Face hub, a folder, or one weight file in a folder"
    )
    parser.add_argument("--revision", help="branch, tag or commit on the hub")


def add_placement(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, help="such as cpu or cuda:1 (default: the GPUs, if any)")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="of activations and float weights (default: the model's)"
    )


def add_quantization(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("quantization", "Any of these quantizes a float model.")
    group.add_argument("--bits", type=int, choices=BIT_WIDTHS, help=f"(default: {QuantConfig.bits})")
    group.add_argument(
        "--group-size", type=int, help=f"inputs per scale, or -1 for all (default: {QuantConfig.group_size})"
    )
    group.add_argument("--codebook", type=str.lower, choices=CODEBOOKS, help="(default: int)")
    group.add_argument("--symmetric", action="store_true", default=None, help="store no zero points")
    group.add_argument(
        "--skip", action="append", metavar="MODULE", help="leave in floating point; repeatable"
    )


def add_adapter(parser: ArgumentParser) -> None:
    parser.add_argument("--lora", metavar="ADAPTER", help="a PEFT LoRA adapter: hub name or folder")


def adapted(model: Any, arguments: Namespace) -> Any:
    """The model with the adapter of `add_adapter` as its active one, if any was given."""
    if arguments.lora is None:
        return model
    taken = getattr(model, "peft_config", ())
    names = ("default", *(f"adapter{number}" for number in range(len(taken))))
    return quantlinear.inject_lora(model, arguments.lora, next(name for name in names if name not in taken))


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Those of the named options that the user set."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def quant_config(arguments: Namespace) -> QuantConfig | None:
    settings = given(arguments, "bits", "group_size", "codebook", "symmetric", "skip")
    return QuantConfig(**settings) if settings else None


def load_options(arguments: Namespace) -> dict[str, Any]:
    """For `quantlinear.load`, from the options of `add_model` and `add_placement`."""
    device_map = arguments.device or ("auto" if torch.cuda.is_available() else None)
    return {"device_map": device_map, **given(arguments, "revision", "dtype")}


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ArgumentTypeError(f"{name!r} is not a device here: {str(error).splitlines()[0]}") from None

"""Options that several commands share."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import quantlinear
from quantlinear.config import LAYER_SETTINGS, QuantConfig
from quantlinear.weight.format import BIT_WIDTHS, CODEBOOKS

DTYPES = ("float16", "bfloat16", "float32")
# Four levels are too few for a larger group, even with calibration.
_TWO_BIT_GROUP_SIZE = 16
TEXT_FILE = 'plain text, or a .jsonl file of "text" or "messages" records'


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
        "--group-size",
        type=int,
        help=f"inputs per scale, or -1 for all (default: {QuantConfig.group_size}; "
        f"{_TWO_BIT_GROUP_SIZE} at 2 bits)",
    )
    group.add_argument("--codebook", type=str.lower, choices=CODEBOOKS, help="(default: int)")
    group.add_argument("--symmetric", action="store_true", default=None, help="store no zero points")
    group.add_argument(
        "--skip", action="append", metavar="MODULE", help="leave in floating point; repeatable"
    )
    group.add_argument(
        "--override",
        type=_override,
        action="append",
        metavar="MODULE:KEY=VALUE,...",
        help="other settings for some layers, such as down_proj:bits=4,group_size=64; repeatable",
    )
    group.add_argument("--head-bits", type=int, choices=BIT_WIDTHS, help="quantize the output head too")


def add_windows(parser: Any, purpose: str, default: int | None) -> None:
    """The options of `read_text`, for a parser or a group."""
    parser.add_argument(
        "--windows", type=integer_from(1), default=default, help=f"{purpose} (default: {default or 'all'})"
    )
    parser.add_argument(
        "--length", type=integer_from(2), help="tokens in a window (default: 512, or the model's context)"
    )
    parser.add_argument("--tokenizer", help="hub name or folder, for a model that comes without one")


def read_text(path: Path, arguments: Namespace) -> Callable[[Any], list[torch.Tensor]]:
    """Reads the file now, before any model loads. The result cuts it into windows for a model."""
    from quantlinear.hf.tokenizer import load_tokenizer
    from quantlinear.lora.data import read_documents
    from quantlinear.model.tokens import cut_windows

    revision = {} if arguments.tokenizer else given(arguments, "revision")
    tokenizer = load_tokenizer(arguments.tokenizer or arguments.model, **revision)
    documents = read_documents(path, tokenizer, verbatim=True)
    return lambda model: cut_windows(model, documents, arguments.length, tokenizer.bos_token_id)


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


def quant_config(arguments: Namespace, allow_ruin: bool = False) -> QuantConfig | None:
    """`allow_ruin` lets 2 bits pass, for a command that calibrates or has no use for the model's answers."""
    settings = given(arguments, *LAYER_SETTINGS, "skip", "head_bits")
    for name, override in arguments.override or ():
        overrides = settings.setdefault("overrides", {})
        overrides[name] = overrides.pop(name, {}) | override
    for section in (settings, *settings.get("overrides", {}).values()):
        if section.get("bits") == 2 and arguments.group_size is None:
            section.setdefault("group_size", _TWO_BIT_GROUP_SIZE)
    config = QuantConfig(**settings) if settings else None
    if config and config.fewest_bits == 2 and not allow_ruin:
        raise ValueError(
            "2 bits without calibration ruin a model. Pass --bits 4, or make a calibrated model first: "
            "quantlinear quantize MODEL --bits 2 --calibration FILE --output DIR"
        )
    return config


def model_name(arguments: Namespace) -> str:
    return os.path.abspath(arguments.model) if os.path.exists(arguments.model) else arguments.model


def base_config(arguments: Namespace) -> QuantConfig | None:
    """`quant_config` or, without one, how the model was quantized when `--lora` was trained on it."""
    config = quant_config(arguments)
    if config or not arguments.lora:
        return config
    from quantlinear.hf.adapters import first_adapter_config, trained_quantization
    from quantlinear.hf.source import open_source

    source = open_source(arguments.lora)
    adapter = first_adapter_config(source) or {}
    if not (trained := trained_quantization(source)):
        return None
    base = adapter.get("base_model_name_or_path")
    if base not in (arguments.model, model_name(arguments)):
        print(
            f"{arguments.lora} was trained on {base}, quantized; this model is used as it is", file=sys.stderr
        )
        return None
    print(f"quantizing the model as it was when {arguments.lora} was trained", file=sys.stderr)
    return trained


def load_options(arguments: Namespace, float32_on_cpu: bool = False) -> dict[str, Any]:
    """For `quantlinear.load`, from the options of `add_model` and `add_placement`."""
    device_map = arguments.device or ("auto" if torch.cuda.is_available() else None)
    on_cpu = device_map is None or str(device_map).startswith("cpu")
    # Most CPUs multiply 16-bit matrices many times slower.
    default = {"dtype": "float32"} if float32_on_cpu and on_cpu else {}
    return {"device_map": device_map, **default, **given(arguments, "revision", "dtype")}


def integer_from(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) < 2**63:
            raise ArgumentTypeError(f"must be from {lowest} to 2^63 - 1, got {text}")
        return int(text)

    return integer


def _override(text: str) -> tuple[str, dict[str, Any]]:
    """`QuantConfig` checks the keys and values."""
    name, _, settings = text.rpartition(":")
    pairs = [setting.lower().split("=") for setting in settings.split(",")]
    if not name or any(len(pair) != 2 for pair in pairs):
        raise ArgumentTypeError(f"{text!r} is not of the form down_proj:bits=4,group_size=64")

    def parsed(value: str) -> Any:
        return (
            int(value)
            if value.removeprefix("-").isdecimal()
            else {"true": True, "false": False}.get(value, value)
        )

    return name.strip(), {key.strip().replace("-", "_"): parsed(value.strip()) for key, value in pairs}


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ArgumentTypeError(f"{name!r} is not a device here: {str(error).splitlines()[0]}") from None

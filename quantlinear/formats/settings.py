"""A checkpoint's quantization settings, from whichever files hold them and under one spelling."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantlinear.formats.files import read_json

NATIVE = "quantlinear"
Settings = Mapping[str, Any]

SIDE_FILES = ("quantize_config.json", "quant_config.json")
SECTIONS = ("quantization_config", "compression_config")
_ALIASES = {
    **dict.fromkeys(("w_bit", "wbits"), "bits"),
    **dict.fromkeys(("q_group_size", "groupsize"), "group_size"),
    "method": "quant_method",
    "act_order": "desc_act",
}
_KEYWORDS = (
    "quant_method",
    "format",
    "checkpoint_format",
    "version",
    "pack_dtype",
    "type",
    "strategy",
    "actorder",
)
_FLAGS = ("sym", "symmetric", "desc_act", "static_groups", "is_marlin_format", "load_in_4bit", "load_in_8bit")
_NUMBERS = ("bits", "num_bits", "group_size", "format_version")


def read_settings(folder: Path, config: Settings) -> dict[str, Any]:
    """Empty where there are none. As in the GPTQ libraries, a file of its own overrides config.json."""
    holders = [tidied(config, "config.json", values=False)]
    if isinstance(config.get("text_config"), dict):
        holders.append(config["text_config"])
    sections = (holder[name] for holder in holders for name in SECTIONS if holder.get(name))
    settings = tidied(next(sections, {}), "config.json's quantization_config")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        settings.setdefault("quant_method", "bitsandbytes")
    # Beside any other method, those files are left from an earlier model in the same folder.
    if settings.get("quant_method") in (None, "gptq", "awq"):
        for name in reversed(SIDE_FILES):
            if (folder / name).is_file():
                settings = _overridden(settings, tidied(read_json(folder / name), name))
    return settings


def tidied(section: object, where: str, values: bool = True) -> dict[str, Any]:
    """One level of settings with today's names, keywords in lower case, and no unset entries."""
    if not isinstance(section, Mapping):
        raise ValueError(f"{where} must be a JSON object, got {section!r}")
    settings: dict[str, Any] = {}
    for spelling, value in section.items():
        key = re.sub(r"[- ]", "_", spelling.strip().lower())
        key = _ALIASES.get(key, key)
        if value is None or value == "":
            continue
        value = _tidied_value(key, value, where) if values else value
        if settings.setdefault(key, value) != value and values:
            raise ValueError(f"{where} gives {key} twice, as {settings[key]!r} and as {value!r}")
    return settings


def refuse_if_set(settings: Settings, reasons: Mapping[str, str]) -> None:
    for key, reason in reasons.items():
        if settings.get(key):
            raise ValueError(f"the config sets {key}: {reason}")


def _tidied_value(key: str, value: Any, where: str) -> Any:
    text = str(value).strip().lower()
    if key in _KEYWORDS:
        return text
    if key in _FLAGS:
        if text not in ("true", "false", "1", "0"):
            raise ValueError(f"{where}: {key} must be true or false, got {value!r}")
        return text in ("true", "1")
    if key in _NUMBERS:
        if not re.fullmatch(r"[-+]?\d{1,18}(\.0*)?", text):
            raise ValueError(f"{where}: {key} must be an integer, got {value!r}")
        return int(text.partition(".")[0])
    return value


def _overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The layout has two names, and one that is overridden must not live on under the other."""
    layout = ("format", "checkpoint_format")
    if any(key in overrides for key in layout):
        known = ("gptq", "gptq_v2", "gemm")
        settings = {key: value for key, value in settings.items() if key not in layout or value not in known}
    return settings | overrides

"""How float weights are to be quantized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module
from typing import Any

from quantlinear.weight.arrangement import arrange, contiguous_groups
from quantlinear.weight.format import (
    BIT_WIDTHS,
    GROUP_MULTIPLE,
    Offsets,
    WeightFormat,
    check_codebook,
    check_features,
)

LAYER_SETTINGS = ("bits", "group_size", "codebook", "symmetric")


@dataclass(frozen=True)
class QuantConfig:
    """Settings for quantizing a layer or a model.

    Args:
        bits: 2, 3, 4 or 8.
        group_size: inputs that share a scale: 8 or more, or -1 for one scale per output channel.
        codebook: "int" for evenly spaced levels, or the 4-bit tables "nf4" and "fp4".
        symmetric: store no zero points. Tables never have any.
        skip: names of modules to leave in floating point, besides the model's output head.
        overrides: other values of the first four settings for some layers, by names as in `skip`, such as
            `{"down_proj": {"bits": 4}}`. Where several match a layer, later ones win.
        head_bits: quantize the output head too, to this many bits. An embedding tied to it stays as it is.
    """

    bits: int = 4
    group_size: int = 128
    codebook: str = "int"
    symmetric: bool = False
    skip: Sequence[str] = ()
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    head_bits: int | None = None

    def __post_init__(self) -> None:
        check_codebook(self.bits, self.codebook)
        if type(self.group_size) is not int or (self.group_size < GROUP_MULTIPLE and self.group_size != -1):
            raise ValueError(
                f"group_size must be {GROUP_MULTIPLE} or more, or -1 for per-channel, got {self.group_size!r}"
            )
        if not isinstance(self.symmetric, bool):
            raise ValueError(f"symmetric must be True or False, got {self.symmetric!r}")
        skip = (self.skip,) if isinstance(self.skip, str) else tuple(self.skip or ())
        if not all(isinstance(name, str) for name in skip):
            raise ValueError(f"skip must hold module names, got {self.skip!r}")
        object.__setattr__(self, "skip", skip)
        if not isinstance(self.overrides, Mapping):
            raise ValueError(f"overrides must map module names to settings, got {self.overrides!r}")
        overrides = {name: self._checked_override(name, value) for name, value in self.overrides.items()}
        object.__setattr__(self, "overrides", overrides)
        if self.head_bits is not None and (
            type(self.head_bits) is not int or self.head_bits not in BIT_WIDTHS
        ):
            raise ValueError(f"head_bits must be one of {BIT_WIDTHS}, or None, got {self.head_bits!r}")

    def _checked_override(self, name: object, value: object) -> dict[str, Any]:
        settings = value.layer_settings() if isinstance(value, QuantConfig) else value
        if not (
            isinstance(name, str) and isinstance(settings, Mapping) and set(settings) <= {*LAYER_SETTINGS}
        ):
            raise ValueError(
                f"overrides must map module names to some of {LAYER_SETTINGS}, got {name!r}: {value!r}"
            )
        try:
            self.changed(settings)
        except ValueError as error:
            raise ValueError(f"the override for {name!r}: {error}") from None
        return dict(settings)

    def layer_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LAYER_SETTINGS}

    def changed(self, settings: Mapping[str, Any]) -> QuantConfig:
        """The config of one layer that differs in these settings. Other bits leave a 4-bit table behind."""
        implied = {"codebook": "int"} if settings.get("bits", 4) != 4 else {}
        return QuantConfig(**{**self.layer_settings(), **implied, **settings})

    @property
    def fewest_bits(self) -> int:
        overridden = (settings.get("bits", self.bits) for settings in self.overrides.values())
        return min(self.bits, self.head_bits or self.bits, *overridden)

    @property
    def quant_method(self) -> str:
        """`from_pretrained` asks for this first, so it is the moment to register with transformers."""
        return import_module("quantlinear.hf.config").METHOD

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "skip": list(self.skip)}

    def weight_format(self, in_features: int, out_features: int) -> WeightFormat:
        """The format that quantizing gives, unless the scales turn out to need float32's range."""
        check_features(in_features, out_features)
        layout = arrange(contiguous_groups(in_features, self.group_size), self.bits)
        offsets = Offsets.SYMMETRIC if self.symmetric or self.codebook != "int" else Offsets.ZERO_POINT
        shape = in_features, out_features, layout.width, self.bits, layout.group_size
        return WeightFormat(*shape, self.codebook, offsets, permuted=layout.columns is not None)

"""How float weights are to be quantized."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any

from quantlinear.weight.arrangement import arrange, contiguous_groups
from quantlinear.weight.format import GROUP_MULTIPLE, Offsets, WeightFormat, check_codebook, check_features


@dataclass(frozen=True)
class QuantConfig:
    """Settings for quantizing a layer or a model.

    Args:
        bits: 2, 3, 4 or 8.
        group_size: inputs that share a scale: 8 or more, or -1 for one scale per output channel.
        codebook: "int" for evenly spaced levels, or the 4-bit tables "nf4" and "fp4".
        symmetric: store no zero points. Tables never have any.
        skip: names of modules to leave in floating point, besides the model's output head.
    """

    bits: int = 4
    group_size: int = 128
    codebook: str = "int"
    symmetric: bool = False
    skip: Sequence[str] = ()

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

"""Fast 2-bit and 4-bit linear layers for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantlinear import ops
from quantlinear.config import QuantConfig
from quantlinear.fusion import fuse, unfuse
from quantlinear.layer import QuantLinear
from quantlinear.model.explain import explain

if TYPE_CHECKING:
    from quantlinear.hf.generate import generate
    from quantlinear.hf.load import load
    from quantlinear.lora.export import export
    from quantlinear.lora.inject import inject_lora
    from quantlinear.lora.prepare import prepare_for_training
    from quantlinear.model.quantize import quantize

__all__ = [
    "QuantConfig",
    "QuantLinear",
    "explain",
    "export",
    "fuse",
    "generate",
    "inject_lora",
    "load",
    "ops",
    "prepare_for_training",
    "quantize",
    "unfuse",
]

# These need more than torch. transformers and PEFT take seconds to import, so each loads on first use.
_LAZY = {
    "export": "quantlinear.lora.export",
    "generate": "quantlinear.hf.generate",
    "inject_lora": "quantlinear.lora.inject",
    "load": "quantlinear.hf.load",
    "prepare_for_training": "quantlinear.lora.prepare",
    "quantize": "quantlinear.model.quantize",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})

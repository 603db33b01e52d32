"""Fast 2-bit and 4-bit linear layers for PyTorch."""

from quantlinear import ops
from quantlinear.config import QuantConfig
from quantlinear.layer import QuantLinear

__all__ = ["QuantConfig", "QuantLinear", "ops"]

"""The transformers adapter. Importing it registers the quantization method "quantlinear"."""

from quantlinear.hf.config import QuantLinearConfig
from quantlinear.hf.quantizer import QuantLinearQuantizer

__all__ = ["QuantLinearConfig", "QuantLinearQuantizer"]

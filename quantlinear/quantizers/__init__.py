"""Float weights to codes."""

from quantlinear.quantizers.nearest import quantize_weight

__all__ = ["quantize_weight"]

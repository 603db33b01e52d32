"""The kernels as plain functions on tensors. They are registered under `torch.ops.quantlinear`."""

from quantlinear.kernels import Activation, Projection
from quantlinear.ops.functional import dequantize, fused_linear, linear
from quantlinear.ops.registry import use_backend
from quantlinear.weight import PackedWeight

__all__ = ["Activation", "PackedWeight", "Projection", "dequantize", "fused_linear", "linear", "use_backend"]

"""The kernels as plain functions on tensors. They are registered under `torch.ops.quantlinear`."""

from quantlinear.kernels import Activation, Projection
from quantlinear.ops.functional import dequantize, fused_linear, linear
from quantlinear.ops.packing import from_tensors, pack, to_tensors
from quantlinear.ops.registry import use_backend
from quantlinear.ops.sharding import shard_columns, shard_rows, share, slice_columns, slice_rows
from quantlinear.weight import PackedWeight
from quantlinear.weight.gptq import from_gptq

__all__ = [
    "Activation",
    "PackedWeight",
    "Projection",
    "dequantize",
    "from_gptq",
    "from_tensors",
    "fused_linear",
    "linear",
    "pack",
    "shard_columns",
    "shard_rows",
    "share",
    "slice_columns",
    "slice_rows",
    "to_tensors",
    "use_backend",
]

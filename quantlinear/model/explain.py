"""What each linear layer of a model is, and what runs it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from quantlinear import fusion, kernels
from quantlinear.layer import QuantLinear
from quantlinear.selection import dense_weight, is_dense_linear


class LayerReport(NamedTuple):
    name: str
    in_features: int
    out_features: int
    packed: bool
    format: str
    bits_per_weight: float
    kernel: str
    fusion: str = ""


_LORA_FACTORS = {"lora_A", "lora_B"}  # reported with the layer that they adapt
_COLUMNS = {
    "layer": lambda layer: layer.name,
    "in x out": lambda layer: f"{layer.in_features} x {layer.out_features}",
    "format": lambda layer: layer.format,
    "bits per weight": lambda layer: f"{layer.bits_per_weight:.2f}",
    "kernel": lambda layer: layer.kernel,
    "fusion": lambda layer: layer.fusion,
}


class Explanation(str):
    """A table to print. `layers` has its rows as values, and `weight_bytes` the whole model's size."""

    layers: Sequence[LayerReport]
    weight_bytes: int

    def __repr__(self) -> str:
        return str(self)


def explain(model: nn.Module, rows: int = 1) -> Explanation:
    """Each linear layer's format and size, the kernel that serves `rows` rows, and how it is fused."""
    fused = fusion.describe(model)
    layers = [
        _report(name or type(module).__name__, module, rows)._replace(fusion=fused.get(module, ""))
        for name, module in model.named_modules()
        if (isinstance(module, QuantLinear) or is_dense_linear(module))
        and _LORA_FACTORS.isdisjoint(name.split("."))
    ]
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    table = [list(_COLUMNS), *([cell(layer) for cell in _COLUMNS.values()] for layer in layers)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    packed = sum(layer.packed for layer in layers)
    lines.append(
        f"{packed} of {len(layers)} linear layers are packed; weights take {weight_bytes / 2**20:,.1f} MiB"
    )
    explanation = Explanation("\n".join(lines))
    explanation.layers, explanation.weight_bytes = layers, weight_bytes
    return explanation


def _report(name: str, module: nn.Module, rows: int) -> LayerReport:
    if isinstance(module, QuantLinear):
        format = module.format
        resident = not module.qweight.is_meta
        kernel = kernels.describe(module.packed, module.compute_dtype, rows) if resident else "not resident"
        shape = module.in_features, module.out_features
        return LayerReport(name, *shape, True, str(format), format.bits_per_weight, kernel)
    weight = dense_weight(module)
    dtype = str(weight.dtype).removeprefix("torch.")
    return LayerReport(name, weight.shape[1], weight.shape[0], False, dtype, 8 * weight.itemsize, "torch")

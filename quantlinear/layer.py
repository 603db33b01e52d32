"""`QuantLinear`: `nn.Linear` on a packed weight."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from quantlinear import ops
from quantlinear.averaging import watch_for_averaging
from quantlinear.config import QuantConfig
from quantlinear.lazy_weight import READ_ONLY, LazyWeight
from quantlinear.ops.functional import call_single
from quantlinear.quantizers import quantize_weight
from quantlinear.weight import PackedWeight, WeightFormat
from quantlinear.weight.packed import TENSOR_NAMES

Model = TypeVar("Model", bound=nn.Module)


class QuantLinear(nn.Linear):
    """A drop-in for `nn.Linear` whose weight stays packed.

    The constructor makes a layer of zero weights to load a state dict into. `config` may also be the exact
    `WeightFormat`. The packed tensors are frozen integer Parameters, so casts of the module change only the
    bias and `compute_dtype`, which is the dtype that `weight` reports.
    """

    format: WeightFormat
    qweight: Tensor
    scales: Tensor
    qzeros: Tensor | None
    table: Tensor | None
    columns: Tensor | None
    record: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        config: QuantConfig | WeightFormat | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would allocate the dense weight
        self.in_features, self.out_features = in_features, out_features
        self.compute_dtype = dtype or torch.get_default_dtype()
        if not self.compute_dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating type, got {dtype}")
        if not isinstance(config, WeightFormat):
            config = (config or QuantConfig()).weight_format(in_features, out_features)
        self.set_packed(_zero_weight(config, device))
        zeros = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def from_packed(
        cls, weight: PackedWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> QuantLinear:
        """A layer on the weight's own memory, with a copy of the bias."""
        format = weight.format
        layer = cls(format.in_features, format.out_features, False, format, "meta", dtype)
        layer.set_packed(weight)
        if bias is not None:
            if bias.shape != (format.out_features,) or not bias.is_floating_point():
                raise ValueError(
                    f"bias must be {format.out_features} floats, got {list(bias.shape)} {bias.dtype}"
                )
            layer.bias = nn.Parameter(bias.detach().to(weight.device, copy=True), bias.requires_grad)
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, config: QuantConfig | None = None) -> QuantLinear:
        """Quantize a float layer, which is left as it is."""
        weight = linear.weight.detach()
        layer = cls.from_packed(quantize_weight(weight, config or QuantConfig()), linear.bias, weight.dtype)
        return layer.train(linear.training)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        bits: int = 4,
        version: int = 1,
        *,
        group_size: int | None = None,
        in_features: int | None = None,
    ) -> QuantLinear:
        """Convert GPTQ's tensors without requantizing. See `quantlinear.ops.from_gptq`."""
        weight = ops.from_gptq(
            qweight, qzeros, scales, g_idx, bits, version, group_size=group_size, in_features=in_features
        )
        return cls.from_packed(weight, bias, scales.dtype)

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.format, self.qweight, self.scales, self.qzeros, self.table, self.columns)

    def set_packed(self, weight: PackedWeight) -> None:
        """Take over a weight of this layer's shape, in any format."""
        format = weight.format
        if (format.in_features, format.out_features) != (self.in_features, self.out_features):
            raise ValueError(
                f"the layer maps {self.in_features} to {self.out_features} features, "
                f"but the weight maps {format.in_features} to {format.out_features}"
            )
        weight.check_shapes()
        self.format, self.format_code = format, format.code
        for name, tensor in zip(TENSOR_NAMES, weight.operands, strict=True):
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, False))
        self.register_buffer("record", format.to_record(weight.device))

    def operands(self) -> tuple[Tensor | None, ...]:
        """The weight's and the bias's slots of the op. They are read afresh, as offloading swaps them."""
        p = self._parameters
        bias = p["bias"] if "bias" in p else self.bias  # FSDP and parametrizations move it out
        return p["qweight"], p["scales"], p["qzeros"], p["table"], p["columns"], bias

    def forward(self, input: Tensor, handed: Callable[[Tensor], Tensor | None] | None = None) -> Tensor:
        """`handed` comes from a fused parent, and gives the result if that was computed for this input."""
        if handed is not None and (result := handed(input)) is not None:
            return result
        return call_single(input, self.operands(), self.format_code)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense `[out, in]` weight, columns in their original order; by default in `compute_dtype`."""
        return ops.dequantize(self.packed, dtype or self.compute_dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A read-only stand-in for the dense weight, which dequantizes when its values are read."""
        if torch.compiler.is_compiling():
            return self.dequantize()  # dropped from the graph when only its shape or dtype is used
        read = partial(ops.dequantize, self.packed, self.compute_dtype)
        return LazyWeight(
            read, (self.out_features, self.in_features), self.compute_dtype, self.qweight.device
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # PEFT hands a layer its own weight back when it unloads an adapter.
        elif not (isinstance(value, LazyWeight) and self._owns(value)):
            raise RuntimeError(READ_ONLY)

    def _owns(self, weight: LazyWeight) -> bool:
        return isinstance(weight.read, partial) and weight.read.args[0].qweight is self.qweight

    def reset_parameters(self) -> None:
        """Zero the weight and the bias, as after construction."""
        self.set_packed(_zero_weight(self.format, self.qweight.device))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def requires_grad_(self, requires_grad: bool = True) -> QuantLinear:
        return set_trainable(self, requires_grad)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_for_averaging()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantLinear:
        def keeping_integers(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            # Unlike the other casts, Module.type converts integers too.
            return (
                result
                if tensor.is_floating_point() or result.dtype == tensor.dtype
                else tensor.to(result.device)
            )

        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.qweight.device)).dtype
        record = self.record
        super()._apply(keeping_integers, recurse)
        if self.record is not record:  # to_empty leaves garbage in it
            self.record = self.format.to_record(self.record.device)
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load the packed tensors all together or not at all: each means nothing without the others."""
        tensors = {name: state_dict[prefix + name] for name in TENSOR_NAMES if prefix + name in state_dict}
        if prefix + "weight" in state_dict and state_dict[prefix + "weight"].numel():
            error_msgs.append(
                f"{prefix}weight is a dense weight and cannot be loaded into a QuantLinear: "
                "load it into an nn.Linear, and quantize that with QuantLinear.from_linear"
            )
            return
        if tensors:
            try:
                format = self._saved_format(state_dict.get(prefix + "record"), tensors)
            except ValueError as error:
                error_msgs.append(f"{prefix[:-1] or 'QuantLinear'}: {error}")
                return
            if format != self.format:
                self.set_packed(_zero_weight(format, self.qweight.device))
        else:
            state_dict = {key: value for key, value in state_dict.items() if key != prefix + "record"}
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _saved_format(self, record: Tensor | None, tensors: dict[str, Tensor]) -> WeightFormat:
        """Check a saved weight. It may differ from the layer in its offsets, scale dtype and column order."""
        if record is None:
            raise ValueError("the packed tensors come without their format record")
        saved = self.format if record.is_meta else WeightFormat.from_record(record)
        for field in ("in_features", "out_features", "bits", "codebook", "group_size"):
            if getattr(saved, field) != getattr(self.format, field):
                raise ValueError(
                    f"the saved weight has {field}={getattr(saved, field)}, "
                    f"but the layer has {field}={getattr(self.format, field)}"
                )
        if missing := sorted(saved.tensor_specs().keys() - tensors.keys()):
            raise ValueError(f"the saved weight lacks {', '.join(missing)}")
        PackedWeight(saved, **tensors).check()
        return saved


def packed_keys(model: nn.Module, where: Callable[[QuantLinear], bool] = lambda layer: True) -> list[str]:
    """The names of all tensors of the model's packed layers but their biases."""
    return [
        f"{name}.{part}"
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, QuantLinear) and where(layer)
        for part in (*layer.format.tensor_specs(), "record")
    ]


def set_trainable(model: Model, requires_grad: bool = True) -> Model:
    """`nn.Module.requires_grad_`, which would raise at the first packed tensor. Those stay frozen."""
    for parameter in model.parameters():
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.requires_grad_(requires_grad)
    return model


def _zero_weight(format: WeightFormat, device: torch.device | str | None) -> PackedWeight:
    specs = format.tensor_specs()
    tensors = {name: torch.zeros(shape, dtype=dtype, device=device) for name, (shape, dtype) in specs.items()}
    if format.permuted:
        columns = torch.arange(format.width, dtype=torch.int32, device=device)
        tensors["columns"] = columns.masked_fill(columns >= format.in_features, -1)
    return PackedWeight(format, **tensors)

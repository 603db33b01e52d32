"""Quantize each float weight as transformers reads it, so that the dense model is never in memory."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps

from quantlinear import ops
from quantlinear.config import QuantConfig
from quantlinear.formats.heap import HeapTrimmer
from quantlinear.hf.audit import Audit
from quantlinear.hf.pages import MappedFiles
from quantlinear.layer import QuantLinear
from quantlinear.model.install import install, quantize_without_data, warn_of_two_bits
from quantlinear.quantizers import quantize_weight
from quantlinear.selection import choose_head, choose_layers, dense_weight, is_transposed, replace_layers


class _AwaitingWeight(QuantLinear):
    """transformers drops the keys that a model lacks, so a layer keeps the meta `weight` until it arrives."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._parameters["weight"]  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._parameters[name] = value
        else:
            super().__setattr__(name, value)


def awaits_weight(module: nn.Module) -> bool:
    return isinstance(module, _AwaitingWeight)


class QuantizeOnLoad(ConversionOps):
    """Swaps the model's layers when it is made; transformers then calls `convert` with each one's weight."""

    def __init__(self, model: PreTrainedModel, config: QuantConfig, files: list[Path], audit: Audit) -> None:
        self.audit, self.mapped_files = audit, MappedFiles(files)
        self.heap = HeapTrimmer()
        # A tied head has no tensor in the checkpoint, so it waits until the model is whole.
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        self.head = head = {m: c for m, c in choose_head(model, config).items() if f"{c.name}.weight" in tied}
        choices = {
            layer: choice for layer, choice in choose_layers(model, config).items() if layer not in head
        }
        warn_of_two_bits((*choices.values(), *head.values()))
        self.configs = dict(choices.values())
        self.transposed = {choice.name for linear, choice in choices.items() if is_transposed(linear)}
        replacements: dict[nn.Module, QuantLinear] = {}
        for linear, choice in choices.items():
            weight, bias = dense_weight(linear), linear._parameters.get("bias") is not None
            layer = _AwaitingWeight(
                weight.shape[1], weight.shape[0], bias, choice.config, "meta", weight.dtype
            )
            layer._parameters["weight"] = linear.get_parameter("weight")
            replacements[linear] = layer
        replace_layers(model, replacements)

    def convert(  # type: ignore[override]
        self, input_dict: dict[str, Any], model: PreTrainedModel, missing_keys: set[str], **kwargs: Any
    ) -> dict[str, Tensor]:
        results = {}
        for key, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            name, _, part = key.rpartition(".")
            layer = model.get_submodule(name)
            if part != "weight" or not isinstance(layer, _AwaitingWeight):
                results[key] = tensor
            elif self.audit.refusal is None:
                try:
                    results |= self._pack(name, layer, tensor)
                except ValueError as error:  # raised here, it would be buried in transformers' report
                    self.audit.refusal = f"{name}: {error}"
                missing_keys -= {key, f"{name}.qweight"}
            self.mapped_files.release(tensor.nbytes)
        return results

    def finish(self, model: PreTrainedModel) -> None:
        if any(dense_weight(head).is_meta for head in self.head):
            raise ValueError(
                "head_bits cannot part an offloaded head from its embedding: "
                "run `quantlinear quantize` once, and load its result"
            )
        if self.head:
            install(model, quantize_without_data(self.head))

    def _pack(self, name: str, layer: _AwaitingWeight, weight: Tensor) -> dict[str, Tensor]:
        if weight.shape != layer.weight.shape:
            raise ValueError(
                f"its shape is {list(weight.shape)}, but config.json asks for {list(layer.weight.shape)}"
            )
        packed = quantize_weight(weight.T if name in self.transposed else weight, self.configs[name])
        self.heap.count(packed.format.nbytes)
        del layer._parameters["weight"]
        layer.__class__ = QuantLinear  # type: ignore[assignment]
        if packed.format != layer.format:  # the scales needed float32
            layer.set_packed(packed.to(torch.device("meta")))
        tensors = {f"{name}.{part}": tensor for part, tensor in ops.to_tensors(packed).items()}
        self.audit.expect(tensors)
        return tensors

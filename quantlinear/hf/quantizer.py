"""Our method in transformers' quantizer interface: quantize on load, load packed layers, and save them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from quantlinear.config import QuantConfig
from quantlinear.derived import derived, plain_class
from quantlinear.formats.checkpoint import Checkpoint, layers_with
from quantlinear.formats.files import open_tensors
from quantlinear.hf.audit import Audit
from quantlinear.hf.config import METHOD, QuantLinearConfig
from quantlinear.hf.on_load import QuantizeOnLoad, awaits_weight
from quantlinear.hf.packed_model import packed_methods
from quantlinear.hf.placement import offload_tied, place_layers, untie
from quantlinear.layer import QuantLinear


@register_quantizer(METHOD)
class QuantLinearQuantizer(HfQuantizer):
    """Keeps to the hooks that are the same from transformers 5.17 on."""

    quantization_config: QuantLinearConfig

    def __init__(self, quantization_config: QuantConfig | QuantLinearConfig, **kwargs: Any) -> None:
        if isinstance(quantization_config, QuantConfig):
            quantization_config = QuantLinearConfig(**quantization_config.to_dict())
        super().__init__(quantization_config, **kwargs)
        self.quantized_on_load = not self.pre_quantized  # so that loading it again gives the same codes
        # State of a load in progress.
        self._audit: Audit | None = None
        self._operation: QuantizeOnLoad | None = None
        self._native = False

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        files = [Path(file) for file in checkpoint_files or ()]
        plan = self.quantization_config.plan
        self._audit = audit = Audit(model)
        if not self.pre_quantized:
            config = QuantConfig(**self.quantization_config.settings)
            self._operation = QuantizeOnLoad(model, config, files, audit)
        else:
            layers = _saved_layers(files) if plan is None else plan
            self._native = any(layer.native for layer in layers.values())
            audit.spare = place_layers(model, layers, self._native)
            audit.refuse_leftovers = bool(layers)
            # Told this, transformers reads one tensor at a time and casts floats to the model's dtype. Its
            # threads would each hold a layer in conversion, and compete with torch's own.
            self.pre_quantized = False
        _refuse_dtensors(model)
        audit.start()

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        if self._audit is None or not self._audit.passed:
            raise RuntimeError("transformers loaded this model by a route that quantlinear cannot check")
        if self._operation is not None:
            self._operation.finish(model)
        offload_tied(model)
        self._audit = self._operation = self.quantization_config.plan = None
        self.pre_quantized = True
        if any(isinstance(module, QuantLinear) for module in model.modules()):
            _attach(model, self)
        else:
            self.remove_quantization_config(model)

    def update_weight_conversions(
        self, weight_conversions: list[Any], *args: Any, **kwargs: Any
    ) -> list[Any]:
        return [] if self._native else weight_conversions

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        owner, _, part = param_name.rpartition(".")
        return part == "weight" and self._operation is not None and awaits_weight(model.get_submodule(owner))

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        # The packed tensors are counted under their own names.
        return 0 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> QuantizeOnLoad | None:
        return self._operation

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        wrapped = any("base_layer" in module._modules for module in model.modules())
        if wrapped and not getattr(model, "_hf_peft_config_loaded", False):
            raise ValueError(
                "this model's layers are inside PEFT's, and could not be loaded again: save the PEFT model "
                'itself, or write both with quantlinear.export(peft_model, folder, format="quantlinear")'
            )
        # transformers' conversions back to an older layout would cut and permute packed tensors as if they
        # were float ones, so the model is saved, and later loaded, under its own names.
        model._weight_conversions = []  # type: ignore[assignment]
        state_dict = model.state_dict()
        # Without this package, transformers only warns of an unknown method and makes up the weights that it
        # misses. An empty `weight` in each part of the model makes it raise instead.
        for prefix, part in model.named_modules():
            if isinstance(part, PreTrainedModel):
                layers = (name for name, m in part.named_modules(prefix=prefix) if isinstance(m, QuantLinear))
                if first := next(layers, None):
                    state_dict[f"{first}.weight"] = torch.empty(0, dtype=model.dtype)
        return state_dict, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def mark_quantized(model: nn.Module, config: QuantConfig | None = None) -> None:
    """Make the transformers models in `model` that hold packed layers save as packed models."""
    if isinstance(model, PreTrainedModel):
        if any(isinstance(module, QuantLinear) for module in model.modules()):
            settings = QuantLinearConfig(**(config.to_dict() if config else {}))
            _attach(model, QuantLinearQuantizer(settings))
    else:
        for child in model.children():
            mark_quantized(child, config)


def _attach(model: PreTrainedModel, quantizer: QuantLinearQuantizer) -> None:
    model.config.quantization_config = quantizer.quantization_config
    # The inner models can be saved on their own.
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            # transformers refuses half() and float() where `is_quantized` is set. Our layers survive casts.
            vars(part).update(hf_quantizer=quantizer, quantization_method=METHOD, is_quantized=False)
            if type(part) is plain_class(part):
                part.__class__ = derived(plain_class(part), packed_methods)
            for name, module in part.named_modules():
                if isinstance(module, QuantLinear):
                    untie(part, f"{name}.weight")


def _refuse_dtensors(model: PreTrainedModel) -> None:
    """transformers would cut packed tensors as if they were float matrices."""
    settings = getattr(model.config, "distributed_config", None)
    if any((getattr(settings, f"{kind}_size", 1) or 1) > 1 for kind in ("tp", "fsdp", "pp")):
        if any(isinstance(module, QuantLinear) for module in model.modules()):
            raise ValueError(
                "transformers cannot divide packed layers among ranks. For inference, use "
                'quantlinear.load(name, tp_plan="auto"); for training, the fsdp or deepspeed of Trainer'
            )


def _saved_layers(files: list[Path]) -> dict[str, Any]:
    with torch.device("cpu"):  # the model is being built on the meta device
        checkpoint = Checkpoint(open_tensors(files))
        for name in layers_with(checkpoint.tensors, "record"):
            checkpoint.add_native(name)
    return checkpoint.layers

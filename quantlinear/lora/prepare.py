"""Make a quantized model ready for Trainer."""

from copy import deepcopy
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn

from quantlinear import fusion
from quantlinear.lora.checks import check_config, check_name, restoring_on_error
from quantlinear.lora.loss import use_lean_loss
from quantlinear.lora.offloaded import seeming_resident
from quantlinear.lora.ranks import check_launch, prepare_for_ranks
from quantlinear.lora.saving import adopt
from quantlinear.parallel import refuse_if_sharded


def prepare_for_training(
    model: nn.Module, lora_config: LoraConfig | None = None, name: str = "default", checkpointing: bool = True
) -> PeftModel:
    """Add a trainable LoRA adapter, fuse, and turn activation checkpointing on. No base tensor is upcast.

    Without `lora_config`, the active adapter of a PEFT model becomes trainable, to continue its training.
    """
    refuse_if_sharded(model, "train")
    check_launch()
    if lora_config is not None:
        adapted = _with_new_adapter(model, lora_config, name)
    elif isinstance(model, PeftModel):
        adapted, name = model, model.active_adapter
    else:
        raise ValueError("pass a peft.LoraConfig, or a model that has an adapter to go on training")
    adapted.set_adapter(name)
    adapted.peft_config[name].inference_mode = False
    if checkpointing:
        _enable_checkpointing(adapted.get_base_model())
    use_lean_loss(adapted.get_base_model())
    prepare_for_ranks(adapted)
    return fusion.fuse(adopt(adapted)).train()


def _with_new_adapter(model: Any, config: LoraConfig, name: str) -> PeftModel:
    if not isinstance(config, LoraConfig):
        raise TypeError(f"lora_config must be a peft.LoraConfig, got {type(config).__name__}")
    check_name(model, name)
    check_config(vars(config))
    config = deepcopy(config)  # PEFT writes the model's name and layers into it
    config.inference_mode = False
    with restoring_on_error(model, name), seeming_resident(model, config):
        if not isinstance(model, PeftModel):
            return get_peft_model(model, config, name)  # type: ignore[return-value]
        model.add_adapter(name, config)
    return model


def _enable_checkpointing(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        # transformers 5.23 renamed it.
        enable = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})

"""Keep the frozen base out of what DDP and FSDP2 send: gloo and NCCL have no int16, which holds scales."""

import os
from typing import Any

from torch import Tensor, nn

from quantlinear.layer import QuantLinear


def prepare_for_ranks(model: nn.Module) -> None:
    """Every rank has loaded the same base, and only the adapter changes."""
    if "_ddp_params_and_buffers_to_ignore" not in vars(model):
        model.register_state_dict_post_hook(_leave_out_sharded)
        model.register_load_state_dict_post_hook(_miss_no_sharded)
    vars(model)["_ddp_params_and_buffers_to_ignore"] = _packed_keys(model)


def check_launch() -> None:
    flags = (os.environ.get(name, "") for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"))
    if all(flag.lower() in ("true", "1") for flag in flags):
        raise ValueError(
            "FSDP's cpu_ram_efficient_loading cannot broadcast packed layers: set it to false, "
            "and each rank loads the packed model itself"
        )


def refuse_if_fsdp(model: nn.Module, action: str) -> None:
    if _packed_keys(model, sharded_only=True):
        raise ValueError(
            f"cannot {action} a base that FSDP has sharded: save the adapter with Trainer's save_model, "
            "and load it in one process"
        )


def _packed_keys(model: nn.Module, sharded_only: bool = False) -> list[str]:
    return [
        f"{name}.{part}"
        for name, layer in model.named_modules()
        if isinstance(layer, QuantLinear) and (not sharded_only or hasattr(layer.qweight, "device_mesh"))
        for part in (*layer.packed.tensors(), "record")
    ]


def _leave_out_sharded(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Trainer gathers the whole state dict on one rank for each checkpoint, and keeps only the adapter."""
    for key in _state_keys(model):
        state.pop(prefix + key, None)


def _miss_no_sharded(model: nn.Module, result: Any) -> None:
    left_out = _state_keys(model)
    result.missing_keys[:] = [key for key in result.missing_keys if _unwrapped(key) not in left_out]


def _state_keys(model: nn.Module) -> set[str]:
    return set(map(_unwrapped, _packed_keys(model, sharded_only=True)))


def _unwrapped(key: str) -> str:
    """FSDP's activation checkpointing adds a level to module names, and hides it in state dicts."""
    return key.replace("._checkpoint_wrapped_module", "")

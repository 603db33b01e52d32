"""Keep the frozen base out of what DDP and FSDP2 send: gloo and NCCL have no int16, which holds scales."""

from typing import Any

import torch
from accelerate.utils import is_torch_version, parse_flag_from_env
from torch import Tensor, nn

from quantlinear.layer import packed_keys


def prepare_for_ranks(model: nn.Module) -> None:
    """Every rank has loaded the same base, and only the adapter changes."""
    if "_ddp_params_and_buffers_to_ignore" not in vars(model):
        model.register_state_dict_post_hook(_leave_out_sharded)
        model.register_load_state_dict_pre_hook(_skip_left_out)
        model.register_load_state_dict_post_hook(_miss_no_sharded)
    vars(model)["_ddp_params_and_buffers_to_ignore"] = packed_keys(model)


def check_launch() -> None:
    """Refuse the settings of `accelerate launch` that would fail later, with no word of the cause."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return
    if is_torch_version("<", "2.13"):
        raise ValueError(
            "FSDP needs torch 2.13 or later to shard packed layers: upgrade, or use DDP or ZeRO-2"
        )
    if parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING"):
        raise ValueError(
            "FSDP's cpu_ram_efficient_loading cannot broadcast packed layers: set it to false, "
            "and each rank loads the packed model itself"
        )


def refuse_if_fsdp(model: nn.Module, action: str) -> None:
    if _sharded_keys(model):
        raise ValueError(
            f"cannot {action} a base that FSDP has sharded: save the adapter with Trainer's save_model, "
            "and load it in one process"
        )


def _sharded_keys(model: nn.Module) -> set[str]:
    return set(map(_unwrapped, packed_keys(model, lambda layer: hasattr(layer.qweight, "device_mesh"))))


def _leave_out_sharded(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Trainer gathers the whole state dict on one rank to save the adapter. torch needs the keys to stay."""
    for key in _sharded_keys(model):
        state[prefix + key] = torch.empty(0)


def _skip_left_out(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """To resume, torch fills up the adapter's state with the model's own tensors."""
    left_out = _sharded_keys(model)
    own = {*model.parameters(), *model.buffers()} if left_out else ()
    for key, tensor in list(state.items()):
        if _unwrapped(key.removeprefix(prefix)) in left_out and (tensor in own or not tensor.numel()):
            del state[key]


def _miss_no_sharded(model: nn.Module, result: Any) -> None:
    left_out = _sharded_keys(model)
    result.missing_keys[:] = [key for key in result.missing_keys if _unwrapped(key) not in left_out]


def _unwrapped(key: str) -> str:
    """FSDP's activation checkpointing adds a level to module names, and hides it in state dicts."""
    return key.replace("._checkpoint_wrapped_module", "")

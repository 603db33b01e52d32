"""What a transformers model does differently once it holds packed layers."""

import os
from functools import wraps
from pathlib import Path
from typing import Any

from torch import nn

from quantlinear.formats.files import read_json
from quantlinear.formats.settings import NATIVE
from quantlinear.hf.generate import shortcuts
from quantlinear.layer import packed_keys, set_trainable

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# transformers and PEFT write these beside a model, or without one.
_NOT_A_MODEL = ("adapter_model", "training_args")


def packed_methods(plain: Any) -> dict[str, Any]:
    """For `derived`."""

    @wraps(plain.save_pretrained)
    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        # With an adapter of transformers' own loading, only that is written.
        if hasattr(self, "hf_quantizer") and not getattr(self, "_hf_peft_config_loaded", False):
            refuse_to_overwrite(Path(save_directory))
        return plain.save_pretrained(self, save_directory, *args, **kwargs)

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with shortcuts(self):
            return plain.generate(self, *args, **kwargs)

    return {
        **({"generate": wraps(plain.generate)(generate)} if hasattr(plain, "generate") else {}),
        "save_pretrained": save_pretrained,
        "requires_grad_": set_trainable,
        "_ddp_params_and_buffers_to_ignore": property(_unsent_keys, _ignore_in_ddp),
    }


def holds_other_model(folder: Path) -> bool:
    """Whether the folder has float or foreign weights, which a packed model cannot bring back."""
    config = folder / "config.json"
    if not config.is_file():
        return any(folder.glob("model*.safetensors"))
    if (read_json(config).get("quantization_config") or {}).get("quant_method") == NATIVE:
        return False
    return any(file.suffix in _WEIGHT_SUFFIXES and file.stem not in _NOT_A_MODEL for file in folder.iterdir())


def refuse_to_overwrite(folder: Path) -> None:
    if holds_other_model(folder):
        raise FileExistsError(
            f"{folder} holds a model that is not in quantlinear's format, and saving would destroy it: "
            "choose another folder"
        )


def _unsent_keys(self: nn.Module) -> list[str]:
    """DDP starts by broadcasting the parameters, and gloo and NCCL have no int16, which holds scales.

    Every rank has loaded the same base. A PEFT model passes this look-up on, and has longer names.
    """
    keys = packed_keys(self)
    return [*vars(self).get("_ignored_in_ddp", ()), *keys, *(f"base_model.model.{key}" for key in keys)]


def _ignore_in_ddp(self: nn.Module, keys: list[str]) -> None:
    vars(self)["_ignored_in_ddp"] = keys

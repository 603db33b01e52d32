"""Adapters beside their packed base, in one folder.

The base is what `save_pretrained` writes, and the adapters are where PEFT puts them: "default" at the top and
the others in subfolders. One more file lists them.
"""

import os
import warnings
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from quantlinear.derived import derived, plain_class
from quantlinear.formats.files import read_json
from quantlinear.formats.settings import NATIVE
from quantlinear.formats.writing import write_json
from quantlinear.hf.adapters import ADAPTER_LIST, HAS_ADAPTERS
from quantlinear.layer import QuantLinear
from quantlinear.lazy_weight import READ_ONLY
from quantlinear.lora.ranks import refuse_if_fsdp
from quantlinear.lora.unwrap import shallow_copy, unwrap
from quantlinear.parallel import is_sharded, refuse_if_sharded


def adopt(model: PeftModel) -> PeftModel:
    """Make a PEFT model on packed layers save its base too, and refuse to merge before it has begun to."""
    wrappers = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
    if any(isinstance(wrapper.get_base_layer(), QuantLinear) for wrapper in wrappers):
        # Otherwise PEFT merges the float layers that it meets first, and then fails.
        vars(model.base_model)["_check_merge_allowed"] = _refuse_merging
    ours = hasattr(model.get_base_model(), "hf_quantizer") or is_sharded(model)
    if ours and type(model) is plain_class(model):
        model.__class__ = derived(plain_class(model), _saving_methods)
    return model


def _refuse_merging() -> None:
    raise RuntimeError(READ_ONLY)


def _saving_methods(plain: Any) -> dict[str, Any]:
    def save_pretrained(
        self: PeftModel, save_directory: str, *args: Any, base: bool | None = None, **kwargs: Any
    ) -> None:
        """Save the adapters as PEFT does and, unless `base=False`, the packed base beside them.

        A call that passes `state_dict`, as Trainer's checkpoints do, saves the adapters alone by default.
        """
        refuse_if_sharded(self, "save")
        folder = Path(save_directory)
        base = "state_dict" not in kwargs if base is None else base
        if base and _holds_foreign_model(folder):
            warnings.warn(f"{folder} holds another model, so only the adapter is saved there", stacklevel=2)
            base = False
        if base:
            refuse_if_fsdp(self, "save")
        packed = base_of(self) if base else None
        plain.save_pretrained(self, os.fspath(folder), *args, **kwargs)
        if packed is not None and kwargs.get("is_main_process", True):
            packed.save_pretrained(folder, **{k: v for k, v in kwargs.items() if k == "max_shard_size"})
            list_adapters(self, folder, kwargs.get("selected_adapters", args[1] if args[1:] else None))

    def push_to_hub(self: PeftModel, *args: Any, **kwargs: Any) -> Any:
        """Publish the adapters alone, as PEFT does: the base may not be the user's to publish."""
        refuse_if_sharded(self, "publish")
        twin = shallow_copy(self)
        twin.__class__ = plain
        return twin.push_to_hub(*args, **kwargs)

    return {"save_pretrained": save_pretrained, "push_to_hub": push_to_hub}


def _holds_foreign_model(folder: Path) -> bool:
    config = folder / "config.json"
    return (
        config.is_file()
        and (read_json(config).get("quantization_config") or {}).get("quant_method") != NATIVE
    )


def base_of(model: PeftModel) -> PreTrainedModel:
    """The model that the adapters belong on."""
    base, wrappers, _ = unwrap(model, keep_saved_modules=False)
    for name, wrapper in wrappers.items():
        if wrapper.merged:
            raise ValueError(
                f"{name} has an adapter merged into it, which would count twice: unmerge it first"
            )
    return base


def list_adapters(model: Any, folder: Path, names: list[str] | None = None) -> None:
    names = names or list(model.peft_config)
    active = [name for name in model.base_model.active_adapters if name in names]
    write_json(folder / ADAPTER_LIST, {"adapters": names, "active": active})
    write_json(folder / "config.json", {**read_json(folder / "config.json"), HAS_ADAPTERS: True})

"""Adapters beside their packed base, in one folder.

The base is what `save_pretrained` writes, and the adapters are where PEFT puts them: "default" at the top and
the others in subfolders. One more file lists them.
"""

import os
import warnings
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from quantlinear.derived import derived, plain_class
from quantlinear.formats.files import read_json
from quantlinear.formats.writing import write_json
from quantlinear.hf.adapters import ADAPTER_LIST, HAS_ADAPTERS
from quantlinear.hf.packed_model import holds_other_model, refuse_to_overwrite
from quantlinear.layer import QuantLinear, set_trainable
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
        if base is None:
            base = "state_dict" not in kwargs
            if base and holds_other_model(folder):  # an error here would cost a script its training
                warnings.warn(f"{folder} holds another model, so only the adapter is saved", stacklevel=2)
                base = False
        if base:
            refuse_to_overwrite(folder)
            refuse_if_fsdp(self, "save")
        packed = base_of(self) if base else None
        options = signature(plain.save_pretrained).bind(self, folder, *args, **kwargs).arguments
        save_adapters(self, folder, *args, **kwargs)
        if options.get("is_main_process", True):
            if packed is not None:
                packed.save_pretrained(folder, **{k: v for k, v in kwargs.items() if k == "max_shard_size"})
            list_adapters(self, folder, base, options.get("selected_adapters"))

    def push_to_hub(self: PeftModel, *args: Any, **kwargs: Any) -> Any:
        """Publish the adapters alone, as PEFT does: the base may not be the user's to publish."""
        refuse_if_sharded(self, "publish")
        twin = shallow_copy(self)
        twin.save_pretrained = partial(self.save_pretrained, base=False)
        return plain.push_to_hub(twin, *args, **kwargs)

    return {"save_pretrained": save_pretrained, "push_to_hub": push_to_hub, "requires_grad_": set_trainable}


def save_adapters(model: PeftModel, folder: Path, *args: Any, **kwargs: Any) -> None:
    """PEFT's own saving. Each adapter names the base that it is on now, whichever it was made for."""
    base = model.get_base_model()
    name = getattr(base, "name_or_path", None) or None
    for config in model.peft_config.values():
        config.base_model_name_or_path = os.path.abspath(name) if name and os.path.isdir(name) else name
        # The branches of one GPTQ repository hold different weights.
        config.revision = getattr(getattr(base, "config", None), "_commit_hash", None)
    plain_class(model).save_pretrained(model, os.fspath(folder), *args, **kwargs)


def base_of(model: PeftModel) -> PreTrainedModel:
    """The model that the adapters belong on."""
    base, wrappers, _ = unwrap(model, keep_saved_modules=False)
    for name, wrapper in wrappers.items():
        if wrapper.merged:
            raise ValueError(
                f"{name} has an adapter merged into it, which would count twice: unmerge it first"
            )
    return base


def list_adapters(model: Any, folder: Path, with_base: bool, names: list[str] | None = None) -> None:
    path = folder / "config.json"
    config = read_json(path) if path.is_file() else {}
    names = names or list(model.peft_config)
    active = [name for name in model.base_model.active_adapters if name in names]
    if model.base_model.active_adapters and not active:  # or the folder would load as its base alone
        active = names[:1]
    marked = with_base or bool(config.get(HAS_ADAPTERS))
    listed = {"adapters": names, "active": active, "marked": marked}
    quantizer = getattr(model, "hf_quantizer", None)
    if getattr(quantizer, "quantized_on_load", False) and not marked:
        listed["quantize"] = model.hf_quantizer.quantization_config.settings
    write_json(folder / ADAPTER_LIST, listed)
    if with_base:
        write_json(path, {**config, HAS_ADAPTERS: True})

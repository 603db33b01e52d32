"""The `quantization_config` of a packed model. Each layer's own format is saved beside its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantlinear.formats.checkpoint import PackedLayer
from quantlinear.formats.settings import NATIVE
from quantlinear.weight.format import FORMAT_VERSION, refuse_newer

METHOD = NATIVE


class LoadPlan(dict[str, PackedLayer]):
    """The packed layers of a state dict that `quantlinear.load` hands to `from_pretrained`."""

    def __deepcopy__(self, memo: object) -> LoadPlan:
        return self  # nothing changes it, and transformers copies a config many times as it loads


@register_quantization_config(METHOD)
class QuantLinearConfig(QuantizationConfigMixin):
    """`settings` are those of the `QuantConfig` that made the model, if one did. They only inform."""

    def __init__(
        self,
        quant_method: str = METHOD,
        format_version: int = FORMAT_VERSION,
        plan: LoadPlan | None = None,
        **settings: Any,
    ) -> None:
        check_version(format_version)
        self.quant_method = METHOD  # type: ignore[assignment]
        self.plan = plan if isinstance(plan, LoadPlan) else None
        self.settings = settings

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["settings"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD, "format_version": FORMAT_VERSION, **self.settings}


def check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"format_version must be a positive integer, got {version!r}")
    refuse_newer("the checkpoint", version)


def planned(layers: Mapping[str, PackedLayer], saved: object) -> dict[str, Any]:
    """The entry for a model's config; transformers takes a packed model's only as a dict."""
    kept = saved if isinstance(saved, dict) and saved.get("quant_method") == METHOD else {}
    return {**kept, "quant_method": METHOD, "format_version": FORMAT_VERSION, "plan": LoadPlan(layers)}

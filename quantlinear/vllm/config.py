"""Which of a vLLM model's layers are packed. The checkpoint's headers tell; config.json does not."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import file_or_path_exists

from quantlinear.formats.files import SAFETENSORS_DTYPES
from quantlinear.formats.settings import NATIVE
from quantlinear.hf.adapters import ADAPTER_LIST
from quantlinear.vllm.linear import PackedLinearMethod
from quantlinear.weight import FLOAT_DTYPES

# vLLM loads these under transformers' names, as they are. For some others it renames or reorders the rows of
# a float weight, and would pass over a packed one in silence.
MODEL_TYPES = ("gemma2", "llama", "mistral", "phi3", "qwen2", "qwen3")


class QuantLinearConfig(QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()
        self.stored: dict[str, dict[str, torch.dtype]] = {}  # by module, the dtype of each tensor

    @classmethod
    def get_name(cls) -> Any:
        return NATIVE

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # the op chooses a back end that the device has

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantLinearConfig:
        return cls()  # each layer's record has the format and its version

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        if hf_config.model_type not in MODEL_TYPES:
            raise ValueError(
                f"quantlinear serves {', '.join(MODEL_TYPES)} in vLLM, "
                f"and {model_name} is {hf_config.model_type}"
            )
        if file_or_path_exists(model_name, ADAPTER_LIST, revision):
            raise ValueError(
                f"{model_name} holds adapters beside its base, which vLLM would not apply: save the base and "
                "the adapter to separate folders, and pass the adapter with --lora-modules"
            )
        for key, entry in get_safetensors_params_metadata(model_name, revision=revision).items():
            if key != "__metadata__":
                module, _, part = key.rpartition(".")
                self.stored.setdefault(module, {})[part] = SAFETENSORS_DTYPES[entry["dtype"]]
        if not any("record" in parts for parts in self.stored.values()):
            raise ValueError(
                f"{model_name} has no layer in quantlinear's format: write one that has with "
                "`quantlinear quantize` or `quantlinear export --format quantlinear`"
            )

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return None
        parent, dot, name = prefix.rpartition(".")
        # vLLM joins q/k/v and gate/up into one layer each, unless the checkpoint has them so already.
        names = [name] if prefix in self.stored else self.packed_modules_mapping.get(name, [name])
        sources = {parent + dot + name: self.stored.get(parent + dot + name, {}) for name in names}
        if not any(parts.keys() - {"weight", "bias"} for parts in sources.values()):
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        return PackedLinearMethod(sources)

"""Refuse a load that transformers would only warn of, or not notice."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

# Rotary tables and causal masks, which follow from the config and which transformers once saved.
_OLD_BUFFERS = re.compile(r"\.(inv_freq|cos_cached|sin_cached|masked_bias|attn\.bias|attention\.bias)$")


class Audit:
    """Runs once the tensors are in, and before transformers allocates and invents the ones it misses.

    The quantizer interface has no hook there, so the audit stands in for the model's first method of that
    stage, for one call.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.spare: set[str] = set()  # keys that are known to have no place
        self.refuse_leftovers = False
        self.refusal: str | None = None
        self.passed = False
        self._model = model
        self._expected: dict[str, tuple[torch.Size, torch.dtype]] = {}
        # A model loaded for another task than the checkpoint's gets a new head, as usual in transformers.
        saved_as = model.config.architectures or ()
        self._new_head = not model.can_generate() and type(model).__name__ not in saved_as

    def expect(self, tensors: Mapping[str, Tensor]) -> None:
        self._expected |= {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}

    def start(self) -> None:
        self.expect(self._model.state_dict())
        vars(self._model)["mark_tied_weights_as_initialized"] = self._run

    def _run(self, report: Any) -> None:
        del vars(self._model)["mark_tied_weights_as_initialized"]
        report.unexpected_keys -= self.spare | set(filter(_OLD_BUFFERS.search, report.unexpected_keys))
        if fault := self.refusal or self._wrong_tensor(report) or self._wrong_keys(report):
            # On its way out transformers would print a long table, and raise its own error over this one.
            for entries in (report.missing_keys, report.unexpected_keys, report.mismatched_keys):
                entries.clear()
            raise ValueError(fault)
        self.passed = True
        self._model.mark_tied_weights_as_initialized(report)

    def _wrong_tensor(self, report: Any) -> str | None:
        # transformers 5.17 accepts any shape into a quantized model.
        mismatched = {key: shape for key, shape, _ in report.mismatched_keys}
        for key, tensor in self._model.state_dict().items():
            shape, _ = self._expected[key]
            if (found := mismatched.get(key, tensor.shape)) != shape:
                return (
                    f"{key} has shape {list(found)} in the checkpoint, but config.json asks for {list(shape)}"
                )
        return None

    def _wrong_keys(self, report: Any) -> str | None:
        model = self._model
        relevant = replace(report)
        model._adjust_missing_and_unexpected_keys(relevant)  # drops what the architecture says to ignore
        missing = set(relevant.missing_keys)
        for pair in model.all_tied_weights_keys.items():
            if not report.missing_keys.issuperset(pair):
                missing.difference_update(pair)
        missing -= {target for target, source in model.all_tied_weights_keys.items() if source not in missing}
        leftovers = relevant.unexpected_keys if self.refuse_leftovers else set()
        if self._new_head:
            body = "" if model.base_model is model else f"{model.base_model_prefix}."
            missing = {key for key in missing if key.startswith(body)}
            leftovers = {key for key in leftovers if key.startswith(f"{model.base_model_prefix}.")}
        if missing:
            # A layer that awaited a float weight misses its packed tensors too.
            floats = {key for key in missing if self._expected[key][1].is_floating_point}
            return f"the checkpoint lacks {_listed(floats or missing)}, which config.json asks for"
        if leftovers:
            return (
                f"{_listed(leftovers)} left over in the checkpoint: {type(model).__name__} has no such tensor"
            )
        return None


def _listed(keys: Collection[str]) -> str:
    first = sorted(keys)[:3]
    return ", ".join(first) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")

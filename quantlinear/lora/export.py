"""`quantlinear.export` for any model: an adapter goes beside its packed base, or is merged on request."""

import os
import sys
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from peft import PeftModel
from torch import Tensor, nn

from quantlinear import ops
from quantlinear.config import QuantConfig
from quantlinear.formats.checkpoint import naming
from quantlinear.formats.writing import SHARD_BYTES, check_unused, new_folder
from quantlinear.hf import export as plain
from quantlinear.hf.quantizer import mark_quantized
from quantlinear.layer import QuantLinear
from quantlinear.lora.ranks import refuse_if_fsdp
from quantlinear.lora.report import MergeReport
from quantlinear.lora.saving import base_of, list_adapters, save_adapters
from quantlinear.lora.unwrap import Unwrapped, has_adapters, unwrap
from quantlinear.lora.updates import Update, dequantized, float_base, updates_of
from quantlinear.parallel import refuse_if_sharded
from quantlinear.quantizers import quantize_weight


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str = "gptq",
    *,
    dtype: torch.dtype | Literal["auto"] | None = None,
    base: str | os.PathLike[str] | None = None,
    requantize: QuantConfig | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> MergeReport | None:
    """Write the model and its tokenizer to a new or empty folder, one tensor at a time.

    "gptq" keeps the codes, for gptqmodel and other GPTQ readers; "quantlinear" is `save_pretrained`. Both put
    adapters beside the base. "dense" is for transformers alone, and merges the active adapters in float32.
    A merge prints and returns a report of how much of the update survived. The model is left as it is.

    Args:
        dtype: of a dense export; float32 by default. "auto" is float16 if the update survives that.
        base: the float model that this one was quantized from, to merge into in place of the packed weights.
        requantize: merge, and then quantize the adapted layers so, for one of the packed formats.
    """
    plain.check_options(format, dtype)
    refuse_if_sharded(model, "export")
    if not (isinstance(model, nn.Module) and has_adapters(model)):
        if base is not None or requantize is not None or isinstance(dtype, str):
            raise ValueError(
                'base, requantize and dtype="auto" are for merging, but the model has no adapter'
            )
        plain.export(model, folder, format, dtype=dtype, shard_bytes=shard_bytes)  # type: ignore[arg-type]
        return None
    refuse_if_fsdp(model, "export")
    if requantize is not None and (format == "dense" or not isinstance(requantize, QuantConfig)):
        raise ValueError(
            f"requantize takes a QuantConfig and a packed format, got {requantize!r} for {format}"
        )
    target = Path(folder).expanduser()
    if format != "dense" and requantize is None:
        if base is not None:
            raise ValueError('base is for merging: pass format="dense" or requantize= with it')
        _export_beside(model, target, format, shard_bytes)
        return None

    check_unused(target)
    unwrapped = unwrap(model, keep_saved_modules=True)
    updates = dict(updates_of(unwrapped, dequantized if base is None else float_base(base, unwrapped)))
    _untie_if_changed(unwrapped)
    if requantize is not None:
        report = _requantize(unwrapped.model, updates, requantize)
        plain.export(unwrapped.model, target, format, shard_bytes=shard_bytes)
    else:
        written = _smallest_dtype(updates) if isinstance(dtype, str) else dtype or torch.float32
        report = MergeReport(str(written).removeprefix("torch."))
        merged = {key: partial(_measured, report, key, update, written) for key, update in updates.items()}
        plain.export(unwrapped.model, target, format, dtype=written, shard_bytes=shard_bytes, values=merged)
    print(report, file=sys.stderr)
    if not report.survived:
        warnings.warn(
            f"rounding to {report.written_as} left an error of {report.relative_error:.0%} of the adapter's "
            'update. To keep it, export with format="dense" in float32, or leave the adapter unmerged.',
            stacklevel=2,
        )
    return report


def _export_beside(model: nn.Module, folder: Path, format: str, shard_bytes: int) -> None:
    if not isinstance(model, PeftModel):
        raise TypeError("to save adapters beside their base, pass the PeftModel that holds them")
    with new_folder(folder) as staged:
        plain.export(base_of(model), staged, format, shard_bytes=shard_bytes)
        save_adapters(model, staged)
        list_adapters(model, staged, with_base=True)


def _untie_if_changed(unwrapped: Unwrapped) -> None:
    """A reader would otherwise put the embedding in the place of the head, or the reverse."""
    model: Any = unwrapped.model
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = any(model.get_submodule(name) in ends for name in unwrapped.wrappers)
    replaced = any(model.get_submodule(name) in ends for name in unwrapped.originals)
    if None not in ends and (adapted or (replaced and ends[0].weight is not ends[1].weight)):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _measured(report: MergeReport, key: str, update: Update, dtype: torch.dtype) -> Tensor:
    before, after = update()
    report.add(key, before, after, dtype)
    return after


def _smallest_dtype(updates: Mapping[str, Update]) -> torch.dtype:
    trial = MergeReport("float16")
    for key, update in updates.items():
        _measured(trial, key, update, torch.float16)
    return torch.float16 if trial.survived else torch.float32


def _requantize(model: nn.Module, updates: Mapping[str, Update], config: QuantConfig) -> MergeReport:
    """Put the merged tensors into `model`: packed where they were, and otherwise in their own dtype."""
    packed = [module for module in model.modules() if isinstance(module, QuantLinear)]
    if not packed:
        raise ValueError('the model has no packed layer to requantize: export it with format="dense"')
    report = MergeReport(f"{config.bits}-bit {config.codebook}")
    for key, update in updates.items():
        name, _, part = key.rpartition(".")
        owner, (before, after) = model.get_submodule(name), update()
        if isinstance(owner, QuantLinear) and part == "weight":
            with naming(name):
                owner.set_packed(quantize_weight(after, config))
            written = ops.dequantize(owner.packed)
        else:
            written = after.to(owner.get_parameter(part).dtype)
            owner.register_parameter(part, nn.Parameter(written, False))
        vars(owner).pop("_hf_hook", None)  # it would fetch the old values from where they are offloaded
        report.add(key, before, after, written)
    mark_quantized(model, config)
    return report

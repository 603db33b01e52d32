"""`quantlinear.export` for a model without adapters: a packed model as a folder for other libraries."""

import os
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from quantlinear import ops
from quantlinear.derived import plain_class
from quantlinear.formats import to_gptq
from quantlinear.formats.checkpoint import naming
from quantlinear.formats.files import StoredTensor
from quantlinear.formats.writing import SHARD_BYTES, new_folder, write_json, write_tensors
from quantlinear.hf.quantizer import mark_quantized
from quantlinear.hf.source import open_source
from quantlinear.hf.tokenizer import copy_tokenizer
from quantlinear.layer import QuantLinear, packed_keys
from quantlinear.selection import is_dense_linear, is_transposed
from quantlinear.weight import FLOAT_DTYPES, PackedWeight

FORMATS = ("gptq", "dense", "quantlinear")
# By key, float32 tensors to write in the place of the model's own. A packed layer's is `[out, in]`.
Values = Mapping[str, Callable[[], Tensor]]


def export(
    model: PreTrainedModel,
    folder: str | os.PathLike[str],
    format: str = "gptq",
    *,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    values: Values | None = None,
) -> None:
    """The options are those of `quantlinear.export`, and checked. `values` are for the dense format."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"export takes a transformers model, got {type(model).__name__}")
    with new_folder(Path(folder).expanduser()) as staged:
        _copy_tokenizer(model, staged)
        if format == "quantlinear":
            if not hasattr(model, "hf_quantizer"):  # its layers were replaced by hand, or part by part
                mark_quantized(model)
            model.save_pretrained(staged, max_shard_size=shard_bytes)
        else:
            _write_foreign(model, staged, format, dtype or torch.float32, shard_bytes, values or {})


def check_options(format: str, dtype: object) -> None:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {FORMATS}, got {format!r}")
    if dtype is not None and format != "dense":
        raise ValueError(f"dtype is for the dense format: {format} keeps each tensor's own type")
    if dtype not in (None, "auto", *FLOAT_DTYPES):
        raise ValueError(
            f'dtype must be torch.float32, torch.float16, torch.bfloat16 or "auto", got {dtype!r}'
        )


def _write_foreign(
    model: PreTrainedModel, folder: Path, format: str, dtype: torch.dtype, shard_bytes: int, values: Values
) -> None:
    config = deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures = [type(model).__name__]
    config.dtype = dtype if format == "dense" else model.dtype
    for name in config.sub_configs:
        if (part := getattr(config, name)) is not None:
            part.dtype = config.dtype
    with torch.device("meta"):
        plain = plain_class(model)(deepcopy(config))  # what the reader will build
    layers = {
        name: m for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, QuantLinear)
    }
    tensors = _float_tensors(model, plain, layers, dtype if format == "dense" else None, values)
    if format == "dense":
        tensors |= {
            f"{name}.weight": _dense(name, layer, plain, dtype, values) for name, layer in layers.items()
        }
    else:
        tensors |= _gptq(layers, plain, config)
        write_json(folder / "quantize_config.json", config.quantization_config)
    write_tensors(folder, tensors, shard_bytes)
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)  # type: ignore[arg-type]
    config.save_pretrained(folder)
    if model.can_generate():
        # save_pretrained would refuse the loose sampling settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _float_tensors(
    model: PreTrainedModel,
    plain: PreTrainedModel,
    layers: dict[str, QuantLinear],
    dtype: torch.dtype | None,
    values: Values,
) -> dict[str, StoredTensor]:
    """All but the packed weights, which must be just what the plain architecture has besides them."""
    packed = set(packed_keys(model))
    state = {key: tensor for key, tensor in model.state_dict(keep_vars=True).items() if key not in packed}
    shapes = {key: tensor.shape for key, tensor in plain.state_dict().items()}
    for key, tensor in state.items():
        if shapes.get(key) != tensor.shape:
            raise ValueError(
                f"cannot export {key} {list(tensor.shape)}: the {type(model).__name__} that the config "
                "describes has no such tensor, so other libraries would drop it"
            )
    if missing := shapes.keys() - state.keys() - {f"{name}.weight" for name in layers}:
        raise ValueError(f"cannot export a model that lacks {min(missing)}, which its config describes")
    for target, source in plain.all_tied_weights_keys.items():
        if target not in state or source not in state:
            raise ValueError(f"cannot export {target}: it is packed, but the config ties it to {source}")
        if state[target] is state[source] or state[target].is_meta:
            del state[target]

    def stored(key: str, tensor: Tensor) -> StoredTensor:
        wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        read = values.get(key, partial(fetch, model, key))
        return StoredTensor(tuple(tensor.shape), wanted, lambda: _cast(key, read(), wanted))

    return {key: stored(key, tensor) for key, tensor in state.items()}


def _dense(
    name: str, layer: QuantLinear, plain: PreTrainedModel, dtype: torch.dtype, values: Values
) -> StoredTensor:
    original = plain.get_submodule(name)
    exact = values.get(f"{name}.weight", lambda: ops.dequantize(fetch_packed(layer), torch.float32))

    def read() -> Tensor:
        weight = _cast(name, exact(), dtype)
        return weight.T if is_transposed(original) else weight

    return StoredTensor(tuple(original.get_parameter("weight").shape), dtype, read)


def _gptq(
    layers: dict[str, QuantLinear], plain: PreTrainedModel, config: PreTrainedConfig
) -> dict[str, StoredTensor]:
    """The layers' tensors. Their settings go into the config."""
    if not layers:
        raise ValueError("the model has no packed layer: quantize it first, or export it as dense")
    kinds = {}
    for name, layer in layers.items():
        with naming(f"{name} cannot be exported as gptq, only as dense"):
            kinds[name] = to_gptq.describe(fetch_packed(layer))
    linears = {name: module for name, module in plain.named_modules() if is_dense_linear(module)}
    heads = {name for name, module in linears.items() if module is plain.get_output_embeddings()}
    floats = [name for name in linears if name not in layers and name not in heads]
    config.quantization_config = settings = to_gptq.gptq_settings(kinds, floats, bool(heads & layers.keys()))
    version = 1 if settings["checkpoint_format"] == "gptq" else 2
    return {
        f"{name}.{part}": tensor
        for name, layer in layers.items()
        for part, tensor in to_gptq.to_gptq(partial(fetch_packed, layer), kinds[name], version).items()
    }


def fetch_packed(layer: QuantLinear) -> PackedWeight:
    return PackedWeight(layer.format, **{name: fetch(layer, name) for name in layer.format.tensor_specs()})


def fetch(model: nn.Module, key: str) -> Tensor:
    """A parameter or buffer, also where accelerate has offloaded it."""
    path, _, name = key.rpartition(".")
    owner: Any = model.get_submodule(path)
    if not getattr(owner, name).is_meta:
        return getattr(owner, name).detach()
    if not hasattr(owner, "_hf_hook"):
        raise ValueError(f"{key} is on the meta device and has no values to export")
    with align_module_device(owner, torch.device("cpu")):
        return getattr(owner, name).detach()


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    narrowed = dtype == torch.float16 != tensor.dtype and cast.numel()
    # The extremes cost no memory. Infinities that the tensor had before are no fault.
    if narrowed and not all(map(torch.isfinite, cast.aminmax())) and (cast.isinf() != tensor.isinf()).any():
        raise ValueError(f"{name} has values beyond float16's range: export as float32 or bfloat16")
    return cast


def _copy_tokenizer(model: PreTrainedModel, target: Path) -> None:
    name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
    if not name:
        return
    try:
        # The name may be that of a folder that has gone, so the hub is asked only if its cache knows it.
        source = open_source(name, revision=commit, local_files_only=True)
        if source.commit:
            source = open_source(name, revision=source.commit)
    except OSError:
        warnings.warn(f"{name} is not there any more, so the export has no tokenizer", stacklevel=3)
    else:
        copy_tokenizer(source, target)

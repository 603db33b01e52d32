"""Weight files as tensors that are read on demand.

Nothing is memory-mapped: mapped pages would stay resident beside the converted copy, and a model that still
pointed into its file would change when the file does.
"""

import json
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

SAFETENSORS_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
}


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor's shape and dtype, and a way to get its values. transformers takes it as a lazy slice."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    read_part: Callable[[Any], Tensor] | None = None  # where a part can be had without the whole

    def __getitem__(self, index: Any) -> Tensor:
        if index is Ellipsis:
            return self.read()
        return self.read()[index].clone() if self.read_part is None else self.read_part(index)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


def open_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """The tensors of one checkpoint's files, from their headers alone."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        found = _open_safetensors(path) if path.suffix.lower() == ".safetensors" else _open_pickle(path)
        if repeated := found.keys() & tensors.keys():
            raise ValueError(f"{path} holds {min(repeated)}, and so does another file of the checkpoint")
        tensors |= found
    return tensors


def _open_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        file = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None
    tensors = {}
    for key in file.keys():
        part = file.get_slice(key)
        dtype = SAFETENSORS_DTYPES.get(part.get_dtype())
        if dtype is None:
            raise ValueError(
                f"{path} holds {key} as {part.get_dtype()}, a type that quantlinear does not read"
            )
        read = partial(file.get_tensor, key)
        tensors[key] = StoredTensor(tuple(part.get_shape()), dtype, read, part.__getitem__)
    return tensors


def _open_pickle(path: Path) -> dict[str, StoredTensor]:
    # Only the zip layout (torch 1.6 and later) tells where each tensor lies without reading it.
    lazy = _is_plain_zip(path)
    try:
        content = torch.load(path, map_location="meta" if lazy else "cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly any type
        raise ValueError(
            f"{path} is cut off, damaged, or holds objects other than tensors, which are never unpickled"
        ) from error
    if not isinstance(content, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()
    ):
        raise ValueError(f"{path} is not a state dict: it must map names to tensors")
    return {
        key: StoredTensor(
            tuple(tensor.shape),
            tensor.dtype,
            partial(_read_storage, path, key, tensor) if lazy else tensor.detach().contiguous,
        )
        for key, tensor in content.items()
    }


def _is_plain_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except zipfile.BadZipFile:
        return False


def _read_storage(path: Path, key: str, meta: Tensor) -> Tensor:
    axes = zip(meta.shape, meta.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes) if meta.numel() else 0
    storage: Any = meta.untyped_storage()
    start = storage._checkpoint_offset + meta.storage_offset() * meta.itemsize
    if start + span * meta.itemsize > path.stat().st_size:
        raise ValueError(f"{path} is cut off inside {key}")
    values = torch.empty(span, dtype=meta.dtype, device="cpu")
    with path.open("rb") as file:
        file.seek(start)
        file.readinto(values.view(torch.uint8).numpy().data)
    return values.as_strided(meta.shape, meta.stride()).contiguous()

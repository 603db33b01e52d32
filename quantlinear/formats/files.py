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

from quantlinear.weight.build import fresh_bytes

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
    # The library has checked the header, but tells no offsets, and its own reads take twice as long.
    with path.open("rb") as raw:
        header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        data_start = raw.tell()
    tensors = {}
    for key in file.keys():
        part = file.get_slice(key)
        dtype = SAFETENSORS_DTYPES.get(part.get_dtype())
        if dtype is None:
            raise ValueError(
                f"{path} holds {key} as {part.get_dtype()}, a type that quantlinear does not read"
            )
        shape, (start, stop) = tuple(part.get_shape()), header[key]["data_offsets"]
        read = partial(_read_dense, path, data_start + start, stop - start, dtype, shape)
        tensors[key] = StoredTensor(shape, dtype, read, partial(_read_part, path, data_start + start, part))
    return tensors


def _read_part(path: Path, start: int, part: Any, index: Any) -> Tensor:
    """The library reads a whole tensor for any slice. A block of a matrix needs only its own bytes."""
    shape, dtype = part.get_shape(), SAFETENSORS_DTYPES[part.get_dtype()]
    cuts = index if isinstance(index, tuple) else (index,)
    cuts += (slice(None),) * (len(shape) - len(cuts))
    if not (len(shape) == len(cuts) == 2 and all(isinstance(c, slice) and c.step is None for c in cuts)):
        return part[index]
    rows, columns = (range(size)[cut] for size, cut in zip(shape, cuts, strict=True))
    block, stride = (len(rows), len(columns)), shape[1] * dtype.itemsize
    start += rows.start * stride + columns.start * dtype.itemsize
    if len(columns) == shape[1] or 0 in block:
        return _read_dense(path, start, block[0] * block[1] * dtype.itemsize, dtype, block)
    values = fresh_bytes(block[0] * block[1] * dtype.itemsize)
    with path.open("rb", buffering=0) as file:
        for row, target in enumerate(values.numpy().reshape(len(rows), -1)):
            file.seek(start + row * stride)
            if file.readinto(target.data) != len(target):
                raise ValueError(f"{path} is cut off: a tensor lies past its end")
    return values.view(dtype).view(block)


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
            partial(_read_strided, path, tensor) if lazy else tensor.detach().contiguous,
        )
        for key, tensor in content.items()
    }


def _is_plain_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except zipfile.BadZipFile:
        return False


def _read_strided(path: Path, meta: Tensor) -> Tensor:
    axes = zip(meta.shape, meta.stride(), strict=True)
    span = int(1 + sum((size - 1) * stride for size, stride in axes)) if meta.numel() else 0
    storage: Any = meta.untyped_storage()
    start = storage._checkpoint_offset + meta.storage_offset() * meta.itemsize
    values = _read_dense(path, start, span * meta.itemsize, meta.dtype, (span,))
    return values.as_strided(meta.shape, meta.stride()).contiguous()


def _read_dense(path: Path, start: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if start + size > path.stat().st_size:
        raise ValueError(f"{path} is cut off: a tensor lies past its end")
    values = fresh_bytes(size)
    with path.open("rb") as file:
        file.seek(start)
        file.readinto(values.numpy().data)
    return values.view(dtype).view(shape)

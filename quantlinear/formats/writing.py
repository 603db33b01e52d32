"""Write a checkpoint one tensor at a time, into a folder that appears whole or not at all."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tqdm.auto import tqdm

from quantlinear.formats.files import SAFETENSORS_DTYPES, StoredTensor

SHARD_BYTES = 5 * 10**9


def check_unused(folder: Path) -> None:
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(
            f"{folder} exists and is not an empty folder: choose another, nothing is overwritten"
        )


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder whose content becomes `folder`'s if the block succeeds."""
    check_unused(folder)
    # An existing folder may be a mount point or the working directory, and so cannot be replaced.
    home = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    with TemporaryDirectory(prefix=".quantlinear-", suffix=".partial", dir=home) as scratch:
        staged = Path(scratch, "model")  # unlike the scratch folder, it has the usual permissions
        staged.mkdir()
        yield staged
        if home != folder:
            folder.parent.mkdir(parents=True, exist_ok=True)
            staged.rename(folder)
        else:
            for file in sorted(staged.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(folder / file.name)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_tensors(folder: Path, tensors: Mapping[str, StoredTensor], shard_bytes: int = SHARD_BYTES) -> None:
    """`model.safetensors`, or shards and their index, as transformers lays them out."""
    shards: list[dict[str, StoredTensor]] = []
    room = 0
    for key, tensor in tensors.items():
        if not shards or _size(tensor) > room:
            shards.append({})
            room = shard_bytes
        shards[-1][key] = tensor
        room -= _size(tensor)
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    total = sum(map(_size, tensors.values()))
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
    with tqdm(desc="Writing weights", total=total, unit="B", unit_scale=True, disable=None) as progress:
        for name, shard in zip(names, shards, strict=True):
            _write_shard(folder / name, shard, progress)


def _write_shard(path: Path, tensors: Mapping[str, StoredTensor], progress: tqdm) -> None:
    """The safetensors library writes only tensors that are all in memory at once."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # which aligns each one
    labels = {dtype: label for label, dtype in SAFETENSORS_DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, tensor in ordered:
        span = [offset, offset := offset + _size(tensor)]
        header[key] = {"dtype": labels[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, tensor in ordered:
            values = tensor.read().detach().cpu().contiguous()
            assert (values.shape, values.dtype) == (tensor.shape, tensor.dtype)
            progress.update(file.write(values.flatten().view(torch.uint8).numpy().data))
            del values


def _size(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize

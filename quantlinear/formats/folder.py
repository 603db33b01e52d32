"""Which files of a model folder hold its weights."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path, PureWindowsPath

from quantlinear.formats.files import StoredTensor, open_tensors, read_json

_SHARD_NUMBER = re.compile(r"-\d+-of-(?=\d+\.\w+$)")
# Trainer and PEFT leave these beside the weights.
_NOT_WEIGHTS = ("adapter_model.*", "training_args.*", "optimizer.*", "scheduler.*", "rng_state*", "scaler.*")

Tensors = dict[str, StoredTensor]


@dataclass(frozen=True)
class Folder:
    path: Path
    download: Callable[[list[str]], object] = lambda patterns: None  # fetches a hub repository's files

    def find(self, *patterns: str) -> list[Path]:
        self.download(list(patterns))
        return self.present(*patterns)

    def present(self, *patterns: str) -> list[Path]:
        files = (file for file in sorted(self.path.iterdir()) if file.is_file())
        return [file for file in files if any(fnmatchcase(file.name, pattern) for pattern in patterns)]


def find_weights(
    folder: Folder, is_packed: Callable[[Tensors], bool], expect_packed: bool, base_name: str | None = None
) -> Tensors:
    """Safetensors go before pickles, and the usual names before others, which count only if they are packed.

    Old quantized folders often keep the float model's index or weights; `expect_packed` passes over those.
    """
    dense: Tensors | None = None
    for stem, suffixes in (("model", ["safetensors"]), ("pytorch_model", ["bin", "pt", "pth"])):
        usual = [f"{name}.{suffix}" for name in (base_name, stem) if name for suffix in suffixes]
        for files in _named_checkpoints(folder, usual):
            tensors = open_tensors(files)
            if is_packed(tensors) or not expect_packed:
                return tensors
            dense = dense or tensors
        others = _other_checkpoints(folder, suffixes)
        packed = {name: tensors for name, tensors in others if is_packed(tensors)}
        if len(packed) > 1:
            raise ValueError(
                f"{folder.path} holds several checkpoints ({', '.join(packed)}): pass the path of one file"
            )
        if packed:
            return packed.popitem()[1]
    if dense is not None:
        return dense
    for index in folder.present("*.index.json"):
        shards_of(folder, index)
    raise FileNotFoundError(
        f"{folder.path} holds no weights: no model.safetensors, pytorch_model.bin, index of shards, or "
        "other file with quantized layers"
    )


def shards_of(folder: Folder, index: Path, may_be_stale: bool = False) -> list[Path]:
    """The files that an index names. It is stale if none of them exists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{index} needs a weight_map from tensor names to file names")
    names = sorted(set(weight_map.values()))
    for name in names:
        # Windows' rules know both separators, and drives. Links are followed, as the hub's cache needs.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise ValueError(f"{index} points outside its folder, to {name!r}")
    folder.download([escape(name) for name in names])
    missing = [name for name in names if not (folder.path / name).is_file()]
    if may_be_stale and missing == names:
        return []
    if missing:
        raise FileNotFoundError(f"{index} names {missing[0]}, which is missing")
    return [folder.path / name for name in names]


def _named_checkpoints(folder: Folder, names: list[str]) -> Iterator[list[Path]]:
    for name in map(escape, names):
        # Where a file and an index are both present, transformers too reads the file.
        for file in folder.find(name, f"{name}.index.json"):
            files = shards_of(folder, file, may_be_stale=True) if file.suffix == ".json" else [file]
            if files:
                yield files


def _other_checkpoints(folder: Folder, suffixes: list[str]) -> Iterator[tuple[str, Tensors]]:
    """Freely named files, with those numbered as shards of one name taken together."""
    groups: dict[str, list[Path]] = {}
    for file in folder.find(*(f"*.{suffix}" for suffix in suffixes)):
        if not any(fnmatchcase(file.name, pattern) for pattern in _NOT_WEIGHTS):
            groups.setdefault(_SHARD_NUMBER.sub("-*-of-", file.name), []).append(file)
    return ((name, open_tensors(files)) for name, files in groups.items())

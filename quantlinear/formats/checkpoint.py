"""A checkpoint of any kind, presented as one in our format whose layers convert when they are first read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from quantlinear.formats.files import StoredTensor
from quantlinear.formats.heap import HeapTrimmer
from quantlinear.weight import PackedWeight, WeightFormat
from quantlinear.weight.packed import TENSOR_NAMES


class Reader(NamedTuple):
    """How one layer of a foreign checkpoint converts. Names are those after `<layer>.`."""

    convert: Callable[[Mapping[str, Tensor]], PackedWeight]
    codes: str  # the one large tensor; `convert` also takes it on the meta device, to learn the format
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


class PackedLayer(NamedTuple):
    format: WeightFormat
    has_bias: bool
    zero_bias: bool = False  # many writers save one for layers that have none
    native: bool = False  # saved by us, under the names of the model's modules


@dataclass
class Checkpoint:
    """`tensors` go by our names. `layers` tells which modules are packed, before any codes are read."""

    tensors: dict[str, StoredTensor]
    layers: dict[str, PackedLayer] = field(default_factory=dict)
    _heap: HeapTrimmer = field(default_factory=HeapTrimmer)

    def add_native(self, name: str) -> None:
        """Check a layer that is in our format already, all but its codes, of which any value is valid."""
        with naming(name):
            self._require(name, ["record"])
            # Saving leaves an empty `weight` in some layers.
            if (weight := self.tensors.get(f"{name}.weight")) and weight.shape != (0,):
                raise ValueError(f"{name}.weight is left over beside the packed tensors")
            format = WeightFormat.from_record(self.tensors[f"{name}.record"].read())
            self._require(name, format.tensor_specs())
            parts = {part: self.tensors.get(f"{name}.{part}") for part in TENSOR_NAMES}
            codes = self.tensors[f"{name}.qweight"]
            stand_in = torch.zeros((), dtype=codes.dtype).expand(codes.shape)
            statistics = {part: t.read() for part, t in parts.items() if t is not None and t is not codes}
            PackedWeight(format, stand_in, **statistics).check()
        self.layers[name] = PackedLayer(format, f"{name}.bias" in self.tensors, native=True)

    def add_foreign(self, name: str, reader: Reader) -> None:
        """Replace a layer's tensors by ours."""
        with naming(name):
            self._require(name, (reader.codes, *reader.required))
            parts = (reader.codes, *reader.required, *reader.optional)
            sources = {p: self.tensors.pop(f"{name}.{p}") for p in parts if f"{name}.{p}" in self.tensors}
            outline = {p: t.meta() if p == reader.codes else t.read() for p, t in sources.items()}
            format = reader.convert(outline).format
        for part in reader.dropped:
            self.tensors.pop(f"{name}.{part}", None)
        conversion = _Conversion(name, reader, sources, self._heap)
        ours = {
            part: StoredTensor(shape, dtype, partial(conversion.take, part))
            for part, (shape, dtype) in format.tensor_specs().items()
        }
        record = format.to_record("cpu")
        ours["record"] = StoredTensor(tuple(record.shape), record.dtype, record.clone)
        for part, tensor in ours.items():
            if self.tensors.setdefault(f"{name}.{part}", tensor) is not tensor:
                raise ValueError(
                    f"{name}: the tensor {part} is left over: it is no part of the layer's format"
                )
        bias = self.tensors.get(f"{name}.bias")
        self.layers[name] = PackedLayer(format, bias is not None, bias is not None and not bias.read().any())

    def _require(self, name: str, parts: Collection[str]) -> None:
        if missing := [part for part in parts if f"{name}.{part}" not in self.tensors]:
            raise ValueError(f"the checkpoint lacks {' and '.join(f'{name}.{part}' for part in missing)}")


def layers_with(tensors: Collection[str], *parts: str) -> list[str]:
    """The layers that have a tensor by one of these names."""
    suffixes = [f".{part}" for part in parts]
    found = (key.removesuffix(suffix) for key in tensors for suffix in suffixes if key.endswith(suffix))
    return list(dict.fromkeys(found))


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Put the layer's name before any refusal."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{layer}: {error}") from None


class _Conversion:
    """Converts a layer when one of its tensors is asked for, and keeps each only until it has been taken."""

    def __init__(
        self, name: str, reader: Reader, sources: dict[str, StoredTensor], heap: HeapTrimmer
    ) -> None:
        self._name, self._reader, self._sources, self._heap = name, reader, sources, heap
        self._ready: dict[str, Tensor] = {}

    def take(self, part: str) -> Tensor:
        with naming(self._name):
            if part not in self._ready:
                self._ready = self._reader.convert({p: t.read() for p, t in self._sources.items()}).tensors()
                self._heap.count(sum(tensor.nbytes for tensor in self._ready.values()))
        return self._ready.pop(part)

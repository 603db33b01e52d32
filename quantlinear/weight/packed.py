"""A packed weight: its format and its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantlinear.weight.codes import unpack_codes
from quantlinear.weight.format import Offsets, WeightFormat

TENSOR_NAMES = ("qweight", "scales", "qzeros", "table", "columns")

# Whole-matrix work goes slab by slab, so that its temporaries stay small and in cache.
SLAB_WEIGHTS = 1 << 20


_Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]


def _read_code(
    code: int, rows: int, words: int, permuted: bool, qzeros_rows: int
) -> tuple[WeightFormat, _Specs]:
    format = WeightFormat.from_code(code, rows, words, permuted, qzeros_rows)
    return format, format.tensor_specs()


# A model has few formats. Handing out the same object again also spares later look-ups their comparisons.
_remembered_code = lru_cache(maxsize=1024)(_read_code)


def row_slabs(rows: int, width: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
    step = max(1, SLAB_WEIGHTS // (width * multiple)) * multiple
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


class PackedWeight(NamedTuple):
    """`W[n, columns[p]] = scale[n, j] * level(code[n, p]) - offset[n, j]` with `j = p // group_size`.

    Floats are held as integer bit patterns. `WeightFormat.tensor_specs` gives shapes and dtypes.
    """

    format: WeightFormat
    qweight: Tensor
    scales: Tensor  # coded statistics: the scale's code in the high nibble, the offset's in the low one
    qzeros: Tensor | None = None  # zero points, offsets, or (scale a, scale b, offset a, offset b) per group
    table: Tensor | None = None  # 16 float32 levels
    columns: Tensor | None = None  # each stored position's input column, or -1 for padding

    @classmethod
    def from_operands(
        cls, code: int, qweight: Tensor, scales: Tensor, qzeros: Tensor | None, *rest: Tensor | None
    ) -> PackedWeight:
        """Rebuild a contiguous weight from the op's arguments, checking them. It runs in every GPU call."""
        if qweight is None or qweight.dim() != 2:
            raise ValueError(f"qweight must be a matrix, got {_describe(qweight)}")
        table, columns = rest
        qzeros_rows = 1 if qzeros is None or qzeros.dim() == 0 else int(qzeros.shape[0])
        rows, words = qweight.shape
        read = _read_code if torch.compiler.is_dynamo_compiling() else _remembered_code
        format, specs = read(int(code), int(rows), int(words), columns is not None, qzeros_rows)
        weight = cls(format, qweight, scales, qzeros, table, columns)
        weight._check_against(specs)
        return weight.contiguous()

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        return self.qweight, self.scales, self.qzeros, self.table, self.columns

    @property
    def device(self) -> torch.device:
        return self.qweight.device

    def tensors(self) -> dict[str, Tensor]:
        pairs = zip(TENSOR_NAMES, self.operands, strict=True)
        return {name: tensor for name, tensor in pairs if tensor is not None}

    def to(self, device: torch.device | str) -> PackedWeight:
        return PackedWeight(
            self.format, **{name: tensor.to(device) for name, tensor in self.tensors().items()}
        )

    def contiguous(self) -> PackedWeight:
        for tensor in self.operands:
            if tensor is not None and not tensor.is_contiguous():
                return PackedWeight(self.format, **{n: t.contiguous() for n, t in self.tensors().items()})
        return self

    def check_shapes(self) -> None:
        """Check all that can be checked without reading device memory."""
        self._check_against(self.format.tensor_specs())

    def _check_against(self, specs: _Specs) -> None:
        device = self.qweight.device
        for name, tensor in zip(TENSOR_NAMES, self.operands, strict=True):
            expected = specs.get(name)
            if expected != (None if tensor is None else (tensor.shape, tensor.dtype)):
                wanted = "absent" if expected is None else f"{list(expected[0])} {expected[1]}"
                raise ValueError(f"{name} must be {wanted} for {self.format}, got {_describe(tensor)}")
            if tensor is not None and tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device} but qweight is on {device}")

    def check(self) -> None:
        """Check shapes and contents, as is due once for every weight that comes from outside."""
        self.check_shapes()
        if self.device.type == "meta":
            return
        format = self.format
        floats = {"table": torch.float32}
        if format.offsets != Offsets.CODED:
            floats["scales"] = format.scale_dtype
        if format.offsets in (Offsets.FLOAT, Offsets.CODED):
            floats["qzeros"] = format.scale_dtype
        for name, tensor in self.tensors().items():
            if name in floats:
                check_finite(name, tensor.view(floats[name]))
        if self.qzeros is not None and format.offsets == Offsets.ZERO_POINT:
            check_range("zero points", self.qzeros, 0, 1 << format.bits)
        if self.columns is not None:
            check_range("columns", self.columns, -1, format.in_features - 1)
            counts = torch.bincount(self.columns + 1, minlength=format.in_features + 1)[1:]
            if (counts != 1).any():
                column = int((counts != 1).nonzero()[0])
                raise ValueError(f"columns names input {column} {int(counts[column])} times instead of once")

    def rows(self, start: int, stop: int) -> PackedWeight:
        """Outputs `start..stop` as views, without a copy."""
        shared = self.format.shared_rows
        if not 0 <= start < stop <= self.format.out_features:
            raise ValueError(f"rows {start}..{stop} are outside the {self.format.out_features} outputs")
        if start % shared or stop % shared:
            raise ValueError(f"rows {start}..{stop} cut statistics that {shared} outputs share")
        return self._replace(
            format=replace(self.format, out_features=stop - start),
            qweight=self.qweight[start:stop],
            scales=self.scales[start:stop],
            qzeros=None if self.qzeros is None else self.qzeros[start // shared : stop // shared],
        )

    def slabs(self) -> Iterator[tuple[slice, PackedWeight]]:
        format = self.format
        for start, stop in row_slabs(format.out_features, format.width, format.shared_rows):
            yield slice(start, stop), self.rows(start, stop)

    def positions(self) -> Tensor:
        """The stored position of each input column, as int64 `[in]`."""
        if self.columns is None:
            return torch.arange(self.format.in_features, device=self.device)
        # Padding is -1 and sorts first.
        return self.columns.argsort()[-self.format.in_features :]

    def codes(self) -> Tensor:
        """uint8 `[out, in]`, columns in their original order."""
        return self._original_order(unpack_codes(self.qweight, self.format.bits))

    def g_idx(self) -> Tensor:
        """Each input column's group, as int64 `[in]`."""
        return self.positions() // self.format.group_size

    def statistics(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor | int, Tensor | int]:
        """`(scale, zero, offset)` with `W = scale * (level - zero) - offset`; tensors are `[out, groups]`."""
        format = self.format
        if self.qzeros is not None and format.offsets == Offsets.CODED:
            shared = self.qzeros.view(format.scale_dtype).to(dtype).repeat_interleave(format.shared_rows, 0)
            scale_a, scale_b, offset_a, offset_b = shared.unflatten(1, (-1, 4)).unbind(-1)
            return ((self.scales >> 4) - scale_a) * scale_b, 0, ((self.scales & 15) - offset_a) * offset_b
        scale = self.scales.view(format.scale_dtype).to(dtype)
        if self.qzeros is None:
            return scale, (1 << format.bits - 1 if self.table is None else 0), 0
        if format.offsets == Offsets.ZERO_POINT:
            return scale, self.qzeros.to(dtype), 0
        return scale, 0, self.qzeros.view(format.scale_dtype).to(dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The definition of the format, in plain torch: `[out, in]`, columns in their original order."""
        format = self.format
        exact = torch.promote_types(dtype, torch.float32)
        dense = torch.empty(format.out_features, format.in_features, dtype=dtype, device=self.device)
        for rows, slab in self.slabs():
            codes = unpack_codes(slab.qweight, format.bits)
            levels = codes if self.table is None else self.table.view(torch.float32)[codes.int()]
            levels = torch.nn.functional.pad(levels.to(exact), (0, -format.width % format.group_size))
            scale, zero, offset = (
                part[..., None] if isinstance(part, Tensor) else part for part in slab.statistics(exact)
            )
            values = levels.unflatten(1, (format.groups, -1)).sub_(zero).mul_(scale).sub_(offset)
            dense[rows] = self._original_order(values.flatten(1))
        return dense

    def _original_order(self, stored: Tensor) -> Tensor:
        if self.columns is None:
            return stored[:, : self.format.in_features]
        return stored.index_select(1, self.positions())


def check_finite(name: str, values: Tensor) -> None:
    # The extremes carry any NaN or infinity, and need no temporary of the tensor's size.
    if values.numel() and not all(extreme.isfinite() for extreme in values.aminmax()):
        index = (~values.isfinite()).nonzero()[0].tolist()
        raise ValueError(f"{name} holds {values[tuple(index)].item()} at {index}; it must be finite")


def check_range(name: str, values: Tensor, lowest: int, highest: int) -> None:
    for extreme in values.aminmax():
        if not lowest <= int(extreme) <= highest:
            raise ValueError(f"{name} must be from {lowest} to {highest}, found {int(extreme)}")


def _describe(tensor: Tensor | None) -> str:
    return "none" if tensor is None else f"{list(tensor.shape)} {tensor.dtype}"

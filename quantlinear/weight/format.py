"""The frozen record that says how one weight is stored. docs/formats.md describes it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

FORMAT_VERSION = 1
BIT_WIDTHS = (2, 3, 4, 8)
GROUP_MULTIPLE = 8
MAX_IN_FEATURES = 1 << 24

# The order of these two tuples is part of the saved record and of the op's format code.
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
CODEBOOKS = ("int", "nf4", "fp4")

_FP4_MAGNITUDES = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
TABLES: dict[str, tuple[float, ...]] = {
    # NormalFloat quantiles from Dettmers et al., "QLoRA" (2023), as float32.
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": (*_FP4_MAGNITUDES, *(0.0 - magnitude for magnitude in _FP4_MAGNITUDES)),
}


class Offsets(IntEnum):
    """Where the offset in `W = scale * level(code) - offset` comes from."""

    SYMMETRIC = 0  # scale * 2^(bits-1) for integer codes, 0 for a table
    ZERO_POINT = 1  # scale * qzeros
    FLOAT = 2  # qzeros itself, in the scales' dtype
    CODED = 3  # scale and offset are both (nibble - a) * b


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def padded_width(columns: int, bits: int) -> int:
    """Stored codes per row: whole 16-byte units at 2, 4 and 8 bits, and whole words at 3."""
    return round_up(columns, 64 if bits == 2 else 32)


def bit_pattern_dtype(dtype: torch.dtype) -> torch.dtype:
    """The integer type that carries a float's bits, where no module cast can round them."""
    return torch.int32 if dtype == torch.float32 else torch.int16


def refuse_newer(what: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version} and this quantlinear reads up to {FORMAT_VERSION}: "
            "upgrade quantlinear"
        )


def check_codebook(bits: int, codebook: str) -> None:
    if type(bits) is not int or bits not in BIT_WIDTHS:
        raise ValueError(f"bits must be one of {BIT_WIDTHS}, got {bits!r}")
    if codebook not in CODEBOOKS:
        raise ValueError(f"codebook must be one of {CODEBOOKS}, got {codebook!r}")
    if codebook != "int" and bits != 4:
        raise ValueError(f"codebook {codebook!r} has 16 levels and needs bits=4, got bits={bits}")


def check_features(in_features: int, out_features: int) -> None:
    if not 1 <= in_features <= MAX_IN_FEATURES:
        raise ValueError(f"in_features must be from 1 to {MAX_IN_FEATURES}, got {in_features}")
    if out_features < 1:
        raise ValueError(f"out_features must be at least 1, got {out_features}")


@dataclass(frozen=True)
class WeightFormat:
    """Shapes and meaning of a weight's tensors.

    Stored position p of a row belongs to group `p // group_size`; the last group may be short, and a
    per-channel weight has `group_size == width`.
    """

    in_features: int
    out_features: int
    width: int  # stored codes per row, padding included
    bits: int
    group_size: int
    codebook: str = "int"
    offsets: Offsets = Offsets.SYMMETRIC
    scale_dtype: torch.dtype = torch.float16
    permuted: bool = False  # whether `columns` maps stored positions to input columns
    shared_rows: int = 1  # outputs that share the coefficients of coded statistics

    def __post_init__(self) -> None:
        check_codebook(self.bits, self.codebook)
        check_features(self.in_features, self.out_features)
        used = max(self.width, self.in_features) if self.permuted else self.in_features
        if self.width != padded_width(used, self.bits):
            raise ValueError(
                f"{self.in_features} inputs at {self.bits} bits are not stored in rows of {self.width} codes"
            )
        if not 0 < self.group_size <= min(self.width, MAX_IN_FEATURES) or self.group_size % GROUP_MULTIPLE:
            raise ValueError(
                f"a stored group is a multiple of {GROUP_MULTIPLE} and at most the row's {self.width} codes, "
                f"got {self.group_size}"
            )
        if self.scale_dtype not in FLOAT_DTYPES:
            raise ValueError(f"scales must be float16, bfloat16 or float32, got {self.scale_dtype}")
        if self.codebook != "int" and self.offsets != Offsets.SYMMETRIC:
            raise ValueError(f"codebook {self.codebook!r} takes no zero points or offsets")
        if self.shared_rows < 1 or self.out_features % self.shared_rows:
            raise ValueError(
                f"statistics shared by {self.shared_rows} outputs do not divide {self.out_features} outputs"
            )

    @property
    def groups(self) -> int:
        return -(-self.width // self.group_size)

    @property
    def nbytes(self) -> int:
        return sum(
            torch.Size(shape).numel() * dtype.itemsize for shape, dtype in self.tensor_specs().values()
        )

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / (self.in_features * self.out_features)

    def tensor_specs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Shape and dtype of each tensor that a weight of this format has."""
        per_group = (self.out_features, self.groups)
        floats = bit_pattern_dtype(self.scale_dtype)
        specs: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "qweight": ((self.out_features, self.width * self.bits // 32), torch.int32),
            "scales": (per_group, torch.uint8 if self.offsets == Offsets.CODED else floats),
        }
        if self.offsets == Offsets.CODED:
            specs["qzeros"] = ((self.out_features // self.shared_rows, 4 * self.groups), floats)
        elif self.offsets != Offsets.SYMMETRIC:
            specs["qzeros"] = (per_group, torch.uint8 if self.offsets == Offsets.ZERO_POINT else floats)
        if self.codebook != "int":
            specs["table"] = ((16,), torch.int32)
        if self.permuted:
            specs["columns"] = ((self.width,), torch.int32)
        return specs

    @property
    def code(self) -> int:
        """What the tensors' shapes do not tell, as one integer for the op. csrc/weight.h reads it too."""
        return (
            self.bits
            | int(self.offsets) << 4
            | FLOAT_DTYPES.index(self.scale_dtype) << 6
            | CODEBOOKS.index(self.codebook) << 8
            | self.group_size << 10
            | self.in_features << 36
        )

    @classmethod
    def from_code(
        cls, code: int, out_features: int, words: int, permuted: bool, qzeros_rows: int
    ) -> WeightFormat:
        bits, offsets = code & 15, Offsets(code >> 4 & 3)
        if bits not in BIT_WIDTHS or 3 in (code >> 6 & 3, code >> 8 & 3):
            raise ValueError(f"{code} is not the code of a weight format")
        return cls(
            in_features=code >> 36,
            out_features=out_features,
            width=words * 32 // bits,
            bits=bits,
            group_size=code >> 10 & (1 << 26) - 1,
            codebook=CODEBOOKS[code >> 8 & 3],
            offsets=offsets,
            scale_dtype=FLOAT_DTYPES[code >> 6 & 3],
            permuted=permuted,
            shared_rows=out_features // max(qzeros_rows, 1) if offsets == Offsets.CODED else 1,
        )

    def to_record(self, device: torch.device | str | None = None) -> Tensor:
        """The tensor that is saved beside the weight."""
        fields = (
            *(FORMAT_VERSION, self.in_features, self.out_features, self.width, self.bits, self.group_size),
            *(CODEBOOKS.index(self.codebook), self.offsets, FLOAT_DTYPES.index(self.scale_dtype)),
            *(self.permuted, self.shared_rows),
        )
        return torch.tensor([int(field) for field in fields], dtype=torch.int32, device=device)

    @classmethod
    def from_record(cls, record: Tensor) -> WeightFormat:
        fields = record.flatten().tolist()
        if fields:
            refuse_newer("the weight", fields[0])
        if record.dtype != torch.int32 or len(fields) != 11 or min(fields) < 0:
            raise ValueError(f"the format record is damaged: {fields[:16]}")
        _, inputs, outputs, width, bits, group_size, codebook, offsets, dtype, permuted, shared_rows = fields
        if codebook >= len(CODEBOOKS) or offsets >= len(Offsets) or dtype >= len(FLOAT_DTYPES):
            raise ValueError(f"the format record is damaged: {fields}")
        kinds = CODEBOOKS[codebook], Offsets(offsets), FLOAT_DTYPES[dtype]
        return cls(inputs, outputs, width, bits, group_size, *kinds, bool(permuted), shared_rows)

    def __str__(self) -> str:
        parts = [f"int{self.bits}" if self.codebook == "int" else self.codebook]
        parts.append("per-channel" if self.groups == 1 else f"g{self.group_size}")
        if self.codebook == "int":
            parts.append(("symmetric", "zero-point", "float-offset", "coded-statistics")[self.offsets])
        if self.permuted:
            parts.append("permuted")
        return " ".join(parts)

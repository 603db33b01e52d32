"""Every kernel that can be compiled. Shapes, statistics, block shapes and epilogues are run-time values."""

from functools import cache
from typing import Literal, NamedTuple

import torch

from quantlinear.weight import FLOAT_DTYPES, Offsets, WeightFormat

HALF_DTYPES = (torch.float16, torch.bfloat16)
_TYPES = dict(zip(FLOAT_DTYPES, ("kFloat16", "kBFloat16", "kFloat32"), strict=True))

Operand = Literal["raw", "centered", "scaled"]  # csrc/cuda/decode.cuh explains them


class Kernel(NamedTuple):
    """A template, which lives in the source file of its name, and its arguments."""

    name: str
    arguments: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name}<{', '.join(self.arguments)}>"


class Matmul(NamedTuple):
    dtype: torch.dtype
    bits: int
    table: bool
    operand: Operand
    fold: int  # codes that the tensor cores sum before a scale applies
    tiles: int  # of 8 tokens, in one block

    @property
    def slice(self) -> int:
        """Codes of a row that a warp takes from each stage: 64 bytes, where that leaves room for x."""
        return 256 if (self.bits, self.operand, self.fold) == (2, "raw", 128) else 128

    @property
    def kernel(self) -> Kernel:
        numbers = map(str, (self.fold, self.slice, self.tiles))
        codes = str(self.bits), str(self.table).lower(), f"k{self.operand.title()}"
        return Kernel("matmul", (_TYPES[self.dtype], *codes, *numbers))

    def __str__(self) -> str:
        family = "decode" if self.tiles <= 2 else "small batch"
        return f"{family}, {8 * self.tiles} rows, {self.operand}"


def span(format: WeightFormat) -> int:
    """The longest aligned run of codes, up to 128, that always lies in one group."""
    return 128 if format.groups == 1 else min(128, format.group_size & -format.group_size)


def matmuls(format: WeightFormat, dtype: torch.dtype) -> list[Matmul]:
    """The variants that can multiply by this format, by rising tiles. Each takes any number of rows."""
    if format.bits not in (2, 4) or dtype not in HALF_DTYPES:
        return []
    whole_zeros = format.offsets in (Offsets.SYMMETRIC, Offsets.ZERO_POINT)
    return _matmuls(dtype, format.bits, format.codebook != "int", span(format), whole_zeros)


@cache
def _matmuls(dtype: torch.dtype, bits: int, table: bool, span: int, whole_zeros: bool) -> list[Matmul]:
    def family(operand: Operand, fold: int, *tiles: int) -> list[Matmul]:
        return [Matmul(dtype, bits, table, operand, fold, count) for count in tiles]

    if span < 64:
        return family("scaled", 64, 1, 2, 4)
    if table:
        return family("raw", 64, 1, 2, 4, 8)
    # With two tiles, the raw form's check of its own accuracy does not fit the registers.
    return family("raw", span, 1) + (family("centered", 64, 2, 4, 8) if whole_zeros else [])


def prepare(dtype: torch.dtype) -> Kernel:
    return Kernel("prepare", (_TYPES[dtype],))


def finish(dtype: torch.dtype) -> Kernel:
    return Kernel("finish", (_TYPES[dtype],))


def dequantize(dtype: torch.dtype, bits: int, table: bool) -> Kernel:
    return Kernel("dequantize", (_TYPES[dtype], f"u{8 * dtype.itemsize}", str(bits), str(table).lower()))


ALL_MATMULS = tuple(
    dict.fromkeys(
        variant
        for dtype in HALF_DTYPES
        for bits, table in ((4, False), (2, False), (4, True))
        for codes in (128, 64, 32)
        for variant in _matmuls(dtype, bits, table, codes, True)
    )
)
ALL_KERNELS = (
    *(variant.kernel for variant in ALL_MATMULS),
    *(kernel(dtype) for kernel in (prepare, finish) for dtype in HALF_DTYPES),
    *(dequantize(dtype, bits, False) for dtype in FLOAT_DTYPES for bits in (2, 3, 4, 8)),
    *(dequantize(dtype, 4, True) for dtype in FLOAT_DTYPES),
)

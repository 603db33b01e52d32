"""The one packed format that every checkpoint is converted into and every kernel reads."""

from quantlinear.weight.build import from_codes, from_words, slice_columns
from quantlinear.weight.codes import pack_codes, unpack_codes
from quantlinear.weight.format import BIT_WIDTHS, FLOAT_DTYPES, TABLES, Offsets, WeightFormat
from quantlinear.weight.packed import PackedWeight

__all__ = [
    "BIT_WIDTHS",
    "FLOAT_DTYPES",
    "TABLES",
    "Offsets",
    "PackedWeight",
    "WeightFormat",
    "from_codes",
    "from_words",
    "pack_codes",
    "slice_columns",
    "unpack_codes",
]

"""One cuBLAS product with float32 sums and a 16-bit result, which torch offers only by a global flag.

This is the call that `torch.mm` makes when `allow_bf16_reduced_precision_reduction` is off, on the handle
that torch keeps for the calling thread. The numbers are those of cublas_api.h and library_types.h.
"""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _DEFAULT_ALGORITHM, _NO_REDUCED_PRECISION = 68, -1, 16
_ALLOCATION_FAILED = 3

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_MATRIX = _POINTER, _INT, _INT  # address, type and pitch
_SIGNATURES = {
    "cublasSetMathMode": (_POINTER, _INT),
    "cublasSetPointerMode_v2": (_POINTER, _INT),
    "cublasGemmEx": (_POINTER, *[_INT] * 5, _POINTER, *_MATRIX, *_MATRIX, _POINTER, *_MATRIX, _INT, _INT),
}


@cache
def library() -> ctypes.CDLL | None:
    """The very cuBLAS that torch uses, found among its library's dependencies. None if there is none."""
    try:
        found = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
        for name, signature in _SIGNATURES.items():
            getattr(found, name).argtypes = signature
    except (OSError, AttributeError):
        return None
    return found


def takes(values: Tensor, *sizes: int) -> bool:
    """Whether `multiply` takes this matrix, in products that have these other sizes."""
    return (
        values.is_cuda
        and values.dtype != torch.float32
        and max(*values.shape, *sizes) < 1 << 31
        and library() is not None
    )


def multiply(
    left: Tensor, right: Tensor, out: Tensor, scale: float | Tensor = 1.0, add: bool = False
) -> None:
    """`out = scale * left @ right`, plus `out` itself with `add`, rounded once.

    All are contiguous, but `right` may be a transpose. `out` has the others' 16-bit type or is float32.
    """
    on_device = isinstance(scale, Tensor)
    factors: Tensor | ctypes.Array[ctypes.c_float]
    if isinstance(scale, Tensor):
        factors = F.pad(scale.view(1), (0, 1), value=float(add))
        alpha = factors.data_ptr()
    else:
        factors = (ctypes.c_float * 2)(scale, add)
        alpha = ctypes.addressof(factors)
    (rows, terms), columns, transposed = left.shape, out.shape[1], not right.is_contiguous()
    with torch.cuda.device(out.get_device()):
        handle = torch.cuda.current_blas_handle()  # torch points it at the current stream
        try:
            _call("cublasSetMathMode", handle, _NO_REDUCED_PRECISION)
            _call("cublasSetPointerMode_v2", handle, on_device)
            # cuBLAS reads by columns, so it is asked for the transpose, `right.T @ left.T`.
            _call(
                *("cublasGemmEx", handle, transposed, False, columns, rows, terms, alpha),
                *(right.data_ptr(), _TYPES[right.dtype], terms if transposed else columns),
                *(left.data_ptr(), _TYPES[left.dtype], terms, alpha + 4),
                *(out.data_ptr(), _TYPES[out.dtype], columns, _COMPUTE_32F, _DEFAULT_ALGORITHM),
            )
        finally:
            _call("cublasSetPointerMode_v2", handle, 0)
            _call("cublasSetMathMode", handle, 0)


def _call(name: str, *arguments: int) -> None:
    if status := getattr(library(), name)(*arguments):
        kind = torch.OutOfMemoryError if status == _ALLOCATION_FAILED else RuntimeError
        raise kind(f"{name} failed with cuBLAS status {status}")

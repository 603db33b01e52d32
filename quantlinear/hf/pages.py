"""Give back the pages of the checkpoint that `from_pretrained` has mapped and we have finished with.

It maps each file whole, and the weights that stay in floating point keep that mapping for the model's life.
Left alone, every page that was read stays resident: the whole dense model.
"""

import ctypes
import mmap
import sys
from pathlib import Path
from typing import Any

import psutil

# Listing the mappings takes tens of milliseconds, and longer as the process grows. So it waits until this
# much has been read, and is done only so many times.
_RELEASE_BYTES = 32 << 20
_MOST_RELEASES = 24


class MappedFiles:
    """Made before the files are mapped, so that it can leave other models' mappings of them alone."""

    def __init__(self, files: list[Path]) -> None:
        self._paths = {str(file.resolve()) for file in files} if sys.platform == "linux" else set()
        self._earlier = {mapping.addr for mapping in self._mappings()}
        self._read_bytes = 0
        self._step = max(_RELEASE_BYTES, sum(file.stat().st_size for file in files) // _MOST_RELEASES)

    def release(self, read_bytes: int) -> None:
        self._read_bytes += read_bytes
        if self._read_bytes < self._step:
            return
        self._read_bytes = 0
        for mapping in self._mappings():
            # A page that was never written is read from the file again when it is next needed.
            if mapping.addr not in self._earlier and not mapping.anonymous and not mapping.swap:
                start, stop = (int(address, 16) for address in mapping.addr.split("-"))
                span = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
                ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)

    def _mappings(self) -> list[Any]:
        if not self._paths:
            return []
        return [entry for entry in psutil.Process().memory_maps(grouped=False) if entry.path in self._paths]

"""Keep the heap from growing with the temporaries of a long run of conversions."""

import ctypes
import sys

import psutil

# Temporaries that are reused stay below this. Giving those back would only cost page faults.
_SLACK_BYTES = 128 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class HeapTrimmer:
    """glibc does not reuse a freed aligned block for another of its size, and torch aligns every tensor.

    Between the weights that stay, those holes would remain resident, and add half to a model's size.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._expected_bytes = self._process.memory_info().rss

    def count(self, kept_bytes: int) -> None:
        self._expected_bytes += kept_bytes
        if _malloc_trim is not None and self._process.memory_info().rss > self._expected_bytes + _SLACK_BYTES:
            _malloc_trim(0)
            self._expected_bytes = self._process.memory_info().rss

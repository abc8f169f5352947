"""Process-wide settings for threads that pass large arrays. The Python API leaves them alone."""

import ctypes
import sys
from contextlib import suppress

SWITCH_INTERVAL_SECONDS = 0.0005  # a thread that returns from a kernel must not wait long for the GIL

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_MALLOC_SETTINGS = {
    # With a heap per thread, each retains its own peak, and the peaks add up.
    _M_ARENA_MAX: 1,
    # These are the highest values that glibc adapts to. Below them, every batch causes page faults.
    _M_MMAP_THRESHOLD: 32 << 20,
    _M_TRIM_THRESHOLD: 64 << 20,
}


def configure_runtime() -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    with suppress(AttributeError):  # another C library
        for parameter, value in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)

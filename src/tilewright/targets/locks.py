"""CPython's own locks, which native threads can take and release with no GIL, on any system."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_void_p


def python_address(name: str) -> int:
    """The address of a function of Python's C interface."""
    return ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0


def new_held_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(c_void_p)(python_address("PyThread_allocate_lock"))()
    ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(python_address("PyThread_acquire_lock"))(lock, 1)
    return lock


def wait_and_free(lock: int) -> None:
    """Sleeps, without the GIL, until a held lock is released."""
    ctypes.CFUNCTYPE(c_int, c_void_p, c_int)(python_address("PyThread_acquire_lock"))(lock, 1)
    ctypes.PYFUNCTYPE(None, c_void_p)(python_address("PyThread_free_lock"))(lock)

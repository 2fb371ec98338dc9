"""Finds the OpenMP runtime that the process has loaded already.

Its idle threads spin, so beside PyTorch any other pool is slower than no threads at all.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

TORCH_EXTENSION = "torch._C"

_LIBRARIES = ("libgomp.so.1", "libomp.so.5", "libomp.so", "libiomp5.so", "libomp.dylib")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


class OpenMp(NamedTuple):
    """The addresses of two functions that GNU's, LLVM's and Intel's runtimes all have."""

    parallel: int
    thread_number: int


def _is_forked() -> bool:
    """Tells of a fork that came before this package was imported, too."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def find_loaded() -> OpenMp | None:
    """None after a fork, where the runtime would wait for ever for its parent's threads."""
    if not hasattr(os, "RTLD_NOLOAD") or _is_forked():
        return None
    # A search from PyTorch's extension reaches its runtime, whatever the wheel renamed it to.
    torch_path = getattr(sys.modules.get(TORCH_EXTENSION), "__file__", None)
    for name in (torch_path, *_LIBRARIES):
        try:
            library = ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
            functions = library.GOMP_parallel, library.omp_get_thread_num
        except (OSError, AttributeError):
            continue
        return OpenMp(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))
    return None

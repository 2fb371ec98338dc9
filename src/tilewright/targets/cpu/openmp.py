"""Finds the OpenMP runtime that the process has loaded already.

Its idle threads spin, so beside PyTorch any other pool is slower than no threads at all.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tilewright.targets.cpu.host import read_setting

TORCH_EXTENSION = "torch._C"

_LIBRARIES = ("libiomp5.so", "libomp.so.5", "libomp.so", "libomp.dylib", "libgomp.so.1")
_RUNTIME_PATH = r" (/.*/lib(?:gomp|iomp5|omp)[-.][^/\n]*)$"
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


def _loaded(names: Iterable[str | None]) -> Iterator[ctypes.CDLL]:
    """Those that are in the process, and have OpenMP's functions. Nothing new is loaded."""
    for name in names:
        with suppress(OSError):
            if hasattr(library := ctypes.CDLL(name, mode=os.RTLD_NOLOAD), "GOMP_parallel"):
                yield library


def _shared() -> ctypes.CDLL | None:
    """None after a fork, where the runtime would wait for ever for its parent's threads."""
    if not hasattr(os, "RTLD_NOLOAD") or _is_forked():
        return None
    # As the linker resolves PyTorch's own calls: first the global scope, where a preloaded runtime
    # replaces its own, and then its extension's libraries, whatever the wheel renamed them to.
    torch_path = getattr(sys.modules.get(TORCH_EXTENSION), "__file__", None)
    return next(_loaded((None, torch_path, *_LIBRARIES)), None)


def find_loaded() -> OpenMp | None:
    """The runtime whose threads run our kernels, if there is one."""
    if (library := _shared()) is None:
        return None
    functions = library.GOMP_parallel, library.omp_get_thread_num
    return OpenMp(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))


def _places(library: ctypes.CDLL | None) -> Iterator[int]:
    """The processors to which a runtime binds its threads: none, if it does not."""
    if library and hasattr(library, "omp_get_num_places") and library.omp_get_proc_bind():
        for place in range(library.omp_get_num_places()):
            numbers = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, numbers)
            yield from numbers


def team_processors() -> set[int]:
    """Those to which the runtime of `find_loaded` confines its threads, if it does."""
    return set(_places(_shared()))


def bound_processors() -> set[int]:
    """The processors to which any loaded runtime binds its threads.

    Under `OMP_PROC_BIND` a runtime cuts the mask that it finds into places, and confines the
    thread that started it to the first. Wheels bring renamed copies, and each of those does so.
    """
    paths = re.findall(_RUNTIME_PATH, read_setting(Path("/proc/self/maps")), re.MULTILINE)
    return {number for library in _loaded(set(paths)) for number in _places(library)}

"""Choosing an export's files by target, and writing all of them or none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from tilewright.errors import ArgumentError
from tilewright.export import cpu, cuda, opencl
from tilewright.export.interface import Interface
from tilewright.ir.expr import LoadedIndex
from tilewright.passes.analysis import nodes_in
from tilewright.targets.base import Target
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.xe.target import XeTarget

_SUFFIXES = (".h", ".o", ".cu", ".cl")


def stem_of(path: Path) -> str:
    """`conv`, `conv.h` and `conv.cu` all name one export."""
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder: give the files a name, such as {path / 'kernel'}")
    return path.stem if path.suffix in _SUFFIXES else path.name


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Nothing is replaced until everything has been written."""
    unfinished: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            if path.exists() and not path.is_file():
                raise ArgumentError(f"cannot write {path}: it is not an ordinary file")
            unfinished[path] = path.with_name(f".{os.urandom(8).hex()}.unfinished")
            unfinished[path].write_bytes(data)
        for path, written in unfinished.items():
            written.replace(path)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for written in unfinished.values():
            with contextlib.suppress(OSError):
                written.unlink()


def export(interface: Interface, target: Target, folder: Path) -> list[Path]:
    nodes = (node for kernel in interface.program.kernels for node in nodes_in(kernel.body))
    if any(isinstance(node, LoadedIndex) for node in nodes):
        raise ArgumentError(
            "a kernel with a loaded index cannot be exported: nothing would report a bad one"
        )
    match target:
        case CpuTarget():
            files = cpu.files(interface, target)
        case CudaTarget():
            files = cuda.files(interface, target)
        case XeTarget():
            files = opencl.files(interface, target)
        case _:
            raise ArgumentError("an interpreter's kernel cannot be exported: name a real target")
    contents = {folder / f"{interface.stem}{suffix}": data for suffix, data in files.items()}
    write_all(contents)
    return list(contents)

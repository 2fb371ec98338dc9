"""Choosing an export's files by target, and writing all of them or none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from tilewright.errors import ArgumentError
from tilewright.export import cpu, cuda, opencl
from tilewright.export.interface import Interface
from tilewright.targets.base import Target
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.xe.target import XeTarget

_SUFFIXES = (".h", ".o", ".cu", ".cl", ".weights")

Contents: TypeAlias = bytes | Iterable[bytes | memoryview]  # a large file comes in pieces


def stem_of(path: Path) -> str:
    """`conv`, `conv.h` and `conv.cu` all name one export."""
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder: give the files a name, such as {path / 'kernel'}")
    return path.stem if path.suffix in _SUFFIXES else path.name


def write_all(contents: Mapping[Path, Contents]) -> None:
    """Nothing is replaced until everything has been written."""
    unfinished: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            if path.exists() and not path.is_file():
                raise ArgumentError(f"cannot write {path}: it is not an ordinary file")
            unfinished[path] = path.with_name(f".{os.urandom(8).hex()}.unfinished")
            with unfinished[path].open("wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
        for path, written in unfinished.items():
            written.replace(path)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for written in unfinished.values():
            with contextlib.suppress(OSError):
                written.unlink()


def export(
    interface: Interface, target: Target, folder: Path, weights: Contents | None = None
) -> list[Path]:
    match target:
        case CpuTarget():
            files = cpu.files(interface, target)
        case CudaTarget():
            files = cuda.files(interface, target)
        case XeTarget():
            files = opencl.files(interface, target)
        case _:
            raise ArgumentError("an interpreter's kernel cannot be exported: name a real target")
    all_ = {**files, **({} if weights is None else {".weights": weights})}
    contents = {folder / f"{interface.stem}{suffix}": data for suffix, data in all_.items()}
    write_all(contents)
    return list(contents)

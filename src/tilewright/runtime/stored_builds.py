"""Builds in the disk cache. An entry is one line of JSON, and then each stage's machine code."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import json
import os
from collections.abc import Sequence
from enum import Enum
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType

from tilewright.ir.expr import Expr
from tilewright.ir.types import Type
from tilewright.runtime import disk
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.stages import NativeStage
from tilewright.targets import host_program
from tilewright.targets.compiled import NativeTarget

_WITHOUT_BEARING_ON_CODE = {"__pycache__", "bench", "cli", "torch"}


def key_of(recipe: Recipe, labels: Sequence[str], target: NativeTarget) -> str:
    table = target.capabilities
    # All that a device or the environment can change in a table of this name.
    limits = table.staging_bytes, table.processor_registers, table.processor_subgroups
    machine = table.name, table.rates, limits, " ".join(table.instructions)
    parts = (host_program.VERSION, target.toolchain, machine, recipe, tuple(labels))
    return hashlib.sha256(_source_digest() + _spelled(parts).encode()).hexdigest()


def load(key: str, target: NativeTarget) -> list[NativeStage] | None:
    contents = disk.read(key)
    if contents is None:
        return None
    entry = io.BytesIO(contents)
    return [
        NativeStage(stage["host"], stage["digest"], entry.read(stage["code_bytes"]), target)
        for stage in json.loads(entry.readline())["stages"]
    ]


def save(key: str, stages: Sequence[NativeStage]) -> None:
    described = [{"host": s.host, "digest": s.digest, "code_bytes": len(s.code)} for s in stages]
    header = json.dumps({"version": host_program.VERSION, "stages": described})
    disk.write(key, b"".join([header.encode(), b"\n", *(stage.code for stage in stages)]))


@cache
def _source_digest() -> bytes:
    digest = hashlib.sha256()
    for folder, packages, names in os.walk(Path(__file__).parents[1]):
        packages[:] = sorted(set(packages) - _WITHOUT_BEARING_ON_CODE)
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".json")):  # it may be installed as bytecode alone
                digest.update(Path(folder, name).read_bytes() + b"\0")
    return digest.digest()


def _spelled(value: object) -> str:
    """Text that is the same in every process, and differs for values that compare unequal."""
    if value is None or isinstance(value, int | float | str | Enum | Type):
        return repr(value)
    if isinstance(value, tuple):
        return f"({','.join(map(_spelled, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_spelled, value)))}}}"
    if isinstance(value, FunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, Expr) and value.operands:
        return _digest(value)
    return _spelled_fields(value)


@lru_cache(maxsize=4096)
def _digest(term: Expr) -> str:
    """A term uses its parts many times, so its text could be of any length."""
    return hashlib.sha256(_spelled_fields(term).encode()).hexdigest()[:32]


def _spelled_fields(value: object) -> str:
    assert dataclasses.is_dataclass(value), value
    fields = (getattr(value, field.name) for field in dataclasses.fields(value) if field.compare)
    return type(value).__name__ + _spelled(tuple(fields))

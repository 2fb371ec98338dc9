"""The largest calls that are taken. Past these, compiling takes too long or memory runs out."""

from __future__ import annotations

import math
import os

from tilewright.errors import ArgumentError, NotEnoughMemory
from tilewright.problems.arithmetic.floats import FUNCTIONS
from tilewright.problems.formula import LEAVES, Formula
from tilewright.runtime.arrays import Shape

MAX_RANK = 32
MAX_ELEMENTS = 2**40
MAX_OPERANDS = 64
MAX_OPERATIONS = 256  # passes recurse through a chain of them, within Python's 1,000 frames
MAX_FUNCTIONS = 32

_LONG_FUNCTIONS = (*FUNCTIONS.keys() - {"sqrt"}, "pow", "floordiv", "mod")


def check_shape(name: str, shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ArgumentError(f"{name} has {len(shape)} axes, and at most {MAX_RANK} are supported")
    # An empty array's other axes still decide its strides, and its partner's shape.
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ArgumentError(f"{name} has shape {shape}, and at most 2**40 elements are supported")


def check_epilogue_size(formula: Formula, operands: int, name: str = "epilogue") -> None:
    names = [instruction[0] for instruction in formula if instruction[0] not in LEAVES]
    functions = sum(each in _LONG_FUNCTIONS for each in names)
    for count, most, what in (
        (operands, MAX_OPERANDS, "operands"),
        (len(names), MAX_OPERATIONS, "operations"),
        (functions, MAX_FUNCTIONS, "functions such as exp and gelu"),
    ):
        if count > most:
            raise ArgumentError(f"{name} has {count} {what}, and at most {most} are supported")


def check_host_memory(result_bytes: int, workspace_bytes: int) -> None:
    """A system that overcommits would grant such memory, and kill the process as it is written."""
    if not hasattr(os, "sysconf"):  # Windows does not overcommit
        return
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if result_bytes + workspace_bytes > installed:
        raise NotEnoughMemory(
            f"the call needs {result_bytes / 2**30:.1f} GiB for a new result and "
            f"{workspace_bytes / 2**30:.1f} GiB of workspace, "
            f"but this machine has {installed / 2**30:.1f} GiB"
        )

"""A model as the importer reads it: operations with named inputs and outputs, and its weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.graph.nodes import Input
from tilewright.ir import types
from tilewright.ir.types import ELEMENT_TYPES, Type
from tilewright.runtime.mapped_files import drop_pages

HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# By their numbers in ONNX's `TensorProto.DataType`.
TYPES: dict[int, Type] = {
    1: types.F32,
    2: types.U8,
    3: types.S8,
    4: types.U16,
    5: types.S16,
    6: types.S32,
    7: types.S64,
    9: types.BOOL,
    10: types.F16,
    11: types.F64,
    12: types.U32,
    16: types.BF16,
}


def number_of(type_: Type) -> int:
    return next(number for number, each in TYPES.items() if each is type_)


class TensorInfo(NamedTuple):
    """An input or an output of a model.

    A dynamic axis has its name, or None if it has none. `shape` is None if the file gives no rank.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True, eq=False, repr=False)
class Initializer(Input):
    """A tensor whose values are in the file, or follow from it."""

    array: HostArray

    @staticmethod
    def of(array: HostArray) -> Initializer:
        return Initializer(array.shape, ELEMENT_TYPES[array.dtype.name], (), array)

    @cached_property
    def largest(self) -> int:
        """The greatest magnitude among its integers."""
        found = max(-int(self.array.min(initial=0)), int(self.array.max(initial=0)))
        drop_pages(self.array.ctypes.data, self.array.nbytes)
        return found


class Operation(NamedTuple):
    """One of ONNX's nodes. An input or an output that is left out has an empty name.

    Attributes' names are in snake case, as the rules' parameters are.
    """

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def blocks(self) -> list[Block]:
        return [x for x in self.attributes.values() if isinstance(x, Block)]

    def reads(self) -> Iterator[str]:
        """With the names that its branches read."""
        yield from self.inputs
        for block in self.blocks:
            yield from block.outputs
            for operation in block.operations:
                yield from operation.reads()


class Block(NamedTuple):
    """A model's main graph, or a branch."""

    operations: Sequence[Operation]
    weights: Mapping[str, Initializer]
    outputs: Sequence[str]

    def all_operations(self) -> Iterator[Operation]:
        """With those of the branches inside it."""
        for operation in self.operations:
            yield operation
            for block in operation.blocks:
                yield from block.all_operations()


class Source(NamedTuple):
    title: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    main: Block


def quoted(name: str) -> str:
    """A name from a file, short enough for a message."""
    return repr(name if len(name) <= 80 else f"...{name[-77:]}")

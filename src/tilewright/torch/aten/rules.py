"""The table of operators that are translated directly.

A rule takes a `Call` and then the operator's own arguments, with nodes for tensors and index
expressions for sizes. It returns a node, or one for each of several results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch

from tilewright.graph.nodes import Node, Shape
from tilewright.ir.expr import Index
from tilewright.ir.types import ELEMENT_TYPES, Type
from tilewright.torch.aten.sizes import Unsupported

Rule: TypeAlias = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

aten = torch.ops.aten
RULES: dict[Any, Rule] = {}
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64")
TYPES = {
    getattr(torch, name): ELEMENT_TYPES[name]
    for name in (*_NAMES, "float16", "bfloat16", "float32", "float64")
}


@dataclass
class Call:
    """`shape` and `type` are those of the first result, and `traced` are the fake arguments.

    A rule adds to `outside` a condition that holds for any index which is out of range.
    """

    shapes: list[Shape]
    type: Type
    traced: tuple[Any, ...]
    device: torch.device
    joins: dict[tuple[Any, ...], Node]  # all that the graph has, by their axis and parts
    feeds_a_matmul: bool  # and nothing else reads its result
    outside: list[Node] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]


def overloads(names: str) -> list[Any]:
    """From text such as `add.Tensor,Scalar relu`. Those that this PyTorch lacks are skipped."""
    found = []
    for word in names.split():
        name, _, kinds = word.partition(".")
        packet = getattr(aten, name, None)
        found += [getattr(packet, kind, None) for kind in (kinds or "default").split(",")]
    return [each for each in found if each is not None]


def rule(names: str, *others: Any) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys((*overloads(names), *others), function))
        return function

    return register


def axis_of(x: Node, dim: int) -> int:
    if not x.rank:
        raise Unsupported("it names an axis of a tensor that has none")
    return dim % x.rank


def fixed(*sizes: Index) -> tuple[int, ...]:
    if not all(isinstance(size, int) for size in sizes):
        raise Unsupported("a size that has to be constant varies")
    return tuple(map(int, sizes))

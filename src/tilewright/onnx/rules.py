"""The table of operators, and what a rule may ask while it translates one.

A rule takes a `Call`, then the operator's inputs as nodes (None for one that is left out), and its
attributes by name. It returns a node or a tuple of them, or else `OnHost`, `Counted` or
`Branch`. It raises `ArgumentError` for shapes that do not fit, since no kernel checks them again.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.graph.nodes import Input, Node, Shape, View, positions
from tilewright.graph.ops import maps, views
from tilewright.ir.expr import Index
from tilewright.ir.types import Kind, Type
from tilewright.onnx.known import Known
from tilewright.onnx.sizes import Sizes
from tilewright.onnx.source import Block, HostArray, Operation, quoted

_Function = TypeVar("_Function", bound=Callable[..., Any])


class OnHost(NamedTuple):
    """NumPy computes the results, which have these types and shapes.

    A size that is None depends on the data.
    """

    function: Callable[..., Sequence[HostArray]]
    inputs: Sequence[Node]
    results: Sequence[tuple[Type, Sequence[Index | None]]]


class Counted(NamedTuple):
    """The rule is to be called again, with this tensor as one more input, which is a size."""

    size: Node


class Branch(NamedTuple):
    """The operation's outputs are those of this block."""

    block: Block


@dataclass(frozen=True, eq=False, repr=False)
class Seed(Input):
    """Two int32 that the host draws for each call."""

    generator: np.random.Generator


class Bytes(NamedTuple):
    """8-bit integers that stand for `(values - zero) * scale`. Those two broadcast against them."""

    values: Node
    scale: Node
    zero: Node | None

    def _parameters(self) -> Iterator[Node]:
        for x in filter(None, (self.scale, self.zero)):
            yield views.reshape(x, (*[1] * (self.values.rank - x.rank), *x.shape))

    def is_even(self, *axes: int) -> bool:
        """Whether the scale and the zero point stay the same along these axes."""
        return all(x.shape[axis] == 1 for x in self._parameters() for axis in axes)

    def arranged(self, order: Sequence[int]) -> Bytes:
        values, scale, *zero = (views.permute(x, order) for x in (self.values, *self._parameters()))
        return Bytes(values, scale, next(iter(zero), None))


class Options(NamedTuple):
    """What `tw.load` was asked for, and what suits the target's quantised products."""

    narrow: Type | None = None  # in which the products of a float32 model are computed
    weights: str | None = None  # the format to which linear layers' weights are rounded
    is_exported: bool = False  # so there is no NumPy to run an operator
    trims_epilogues: bool = False  # of requantising, which on a CPU can rival a short sum
    is_unsigned_faster: bool = False  # for the bytes that are multiplied by signed weights


@dataclass(frozen=True)
class Rule:
    """The inputs named in `sizes` and `constants` arrive as flat lists of their values.

    Sizes may be expressions, and constants are numbers. `only` has the supported values of those
    attributes that have others.
    """

    function: Callable[..., Any]
    sizes: Collection[str]
    constants: Collection[str]
    only: Mapping[str, Collection[Any]]
    draws: bool
    on_host: bool

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return [*inspect.signature(self.function).parameters.values()][1:]

    @cached_property
    def input_names(self) -> list[str]:
        return [x.name for x in self.parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    def refusals(self, operation: Operation) -> Iterator[str]:
        for name, value in operation.attributes.items():
            if name in self.only and value not in self.only[name]:
                yield f"{name}={quoted(str(value))}"
            elif not any(x.name == name or x.kind is x.VAR_KEYWORD for x in self.parameters):
                yield f"attribute {quoted(name)}"
        if not any(x.kind is x.VAR_POSITIONAL for x in self.parameters):
            extra = enumerate(operation.inputs[(count := len(self.input_names)) :], count)
            yield from (f"input {number}" for number, name in extra if name)


RULES: dict[str, Rule] = {}


def rule(
    names: str,
    *,
    sizes: str = "",
    constants: str = "",
    only: Mapping[str, Collection[Any]] | None = None,
    draws: bool = False,
    on_host: bool = False,
) -> Callable[[_Function], _Function]:
    """Each argument that is text has names with spaces between them."""

    def register(function: _Function) -> _Function:
        made = Rule(function, sizes.split(), constants.split(), only or {}, draws, on_host)
        RULES.update(dict.fromkeys(names.split(), made))
        return function

    return register


@dataclass
class Memo:
    """What the rules of one graph leave for later ones."""

    made: dict[tuple[Any, ...], Node] = field(default_factory=dict)  # by `Call.once`
    joins: dict[tuple[Any, ...], Node] = field(default_factory=dict)
    nan_tests: dict[Node, Node] = field(default_factory=dict)  # the tensor that each one tests
    # For each softmax that has some rows set to zero: which rows, and the softmax.
    hidden_rows: dict[Node, tuple[Node, Node]] = field(default_factory=dict)
    dequantized: dict[Node, Bytes] = field(default_factory=dict)  # what each was made from
    unsigned: dict[Node, Node] = field(default_factory=dict)  # signed bytes, plus 128


@dataclass
class Call:
    """`outputs` says which of its results the operation has a name for.

    A rule adds to `faults` a condition that holds for any index which is out of range.
    """

    sizes: Sizes
    known: Known
    options: Options
    memo: Memo
    types: Sequence[Type | None]  # of the inputs
    outputs: Sequence[bool]
    faults: list[Node] = field(default_factory=list)

    def once(self, function: Callable[..., Node], *arguments: Any) -> Node:
        """The same node for the same arguments, so that products see that they share an input."""
        if (key := (function.__name__, *arguments)) not in self.memo.made:
            self.memo.made[key] = function(*arguments)
        return self.memo.made[key]

    def described(self, x: Node) -> str:
        return str(tuple(map(self.sizes.value, x.shape)))

    def fixed(self, x: Node, axes: Collection[int] | None = None) -> Node:
        """With constant sizes along these axes, or all."""
        pairs = enumerate(x.shape)
        shape = [self.sizes.pinned(n) if axes is None or a in axes else n for a, n in pairs]
        return self.fitted(x, shape)

    def fitted(self, x: Node, shape: Sequence[Index]) -> Node:
        """With its sizes written as these are, which they must equal."""
        if x.shape == (*shape,):
            return x
        if x.rank != len(shape) or not all(map(self.sizes.are_equal, x.shape, shape)):
            wanted = tuple(map(self.sizes.value, shape))
            raise ArgumentError(f"a tensor has shape {self.described(x)} where {wanted} is needed")
        own = positions(x.rank)
        return View((*shape,), x.type, (x,), own, True, own, is_reshape=True)

    def joint_shape(self, *shapes: Sequence[Index]) -> Shape:
        """That to which they all broadcast."""
        rank, joint = max(map(len, shapes)), list[Index]()
        for column in zip(*((*[1] * (rank - len(x)), *x) for x in shapes), strict=True):
            sizes = sorted(dict.fromkeys(column), key=lambda n: not isinstance(n, int))
            longer = [n for n in sizes if self.sizes.value(n) != 1]
            joint.append(next(iter(longer or [n for n in sizes if n != 1]), 1))
        return tuple(joint)

    def stretching(self, x: Node, shape: Sequence[Index]) -> Node:
        """With each size written as 1, or as that of the shape to which it must broadcast."""
        own = shape[len(shape) - x.rank :] if x.rank <= len(shape) else ()
        if len(own) == x.rank:
            sizes = [
                n if m != 1 and self.sizes.are_equal(m, n) else 1
                for m, n in zip(x.shape, own, strict=True)
            ]
            if all(map(self.sizes.are_equal, x.shape, sizes)):
                return self.fitted(x, sizes)
        wanted = tuple(map(self.sizes.value, shape))
        raise ArgumentError(f"shape {self.described(x)} does not broadcast to {wanted}")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ArgumentError(problem)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"there is no axis {axis} among {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    own = [axis_of(axis, rank) for axis in axes]
    require(len({*own}) == len(own), f"axes {[*axes]} repeat")
    return own


def floats(x: Node) -> Node:
    require(x.type.kind is Kind.FLOAT, f"it takes floats, not {x.type.numpy_name}")
    return x


def is_empty(x: Node) -> bool:
    return 0 in x.shape


def in_type(x: Node, type_: Type) -> Node:
    """A result that was computed in a wider type, in its own."""
    are_floats = x.type.kind is type_.kind is Kind.FLOAT
    return maps.retyped(x, type_) if are_floats else maps.cast(x, type_)

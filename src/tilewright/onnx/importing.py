"""Translating a model's operations into nodes, until one needs a value that only a call has.

That ends a graph. What later operations still need is stored, the host reads the value, and a copy
of the importer goes on from there.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.api.explain_graphs import Origin
from tilewright.api.limits import check_host_memory, check_shape
from tilewright.errors import ArgumentError, NotEnoughMemory
from tilewright.graph.nodes import Input, Node, View, in_order
from tilewright.graph.ops import maps
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import Type
from tilewright.onnx.known import MOST_ELEMENTS, Known
from tilewright.onnx.operators import RULES
from tilewright.onnx.rules import Branch, Call, Counted, Memo, OnHost, Options, is_empty, require
from tilewright.onnx.sizes import Sizes
from tilewright.onnx.source import Block, Initializer, Operation, quoted

Value: TypeAlias = "Node | list[Node]"  # a tensor, or a sequence of them

_MOST_READ = 4096  # elements of a tensor that an operator needs as sizes
_LARGE_BYTES = 2**30  # from which a tensor is held against the machine's memory
# What a rule raises on inputs of the wrong kind or number, which the checker does not look at.
_MISFITS = (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError)


class Stop(NamedTuple):
    """Why a graph ends: the host reads these tensors, as sizes or else for `on_host`."""

    operation: Operation
    tensors: Sequence[Node]
    on_host: OnHost | None = None


class Importer:
    """`origins` has each node's operation, and `faults` the conditions that must not hold."""

    def __init__(
        self, main: Block, inputs: dict[str, Node], sizes: Sizes, options: Options
    ) -> None:
        self.sizes, self._options, self._known = sizes, options, Known(sizes, {})
        self._values: dict[str, Value] = {**main.weights, **inputs}
        self._pending, self._outputs = [*reversed(main.operations)], main.outputs
        self._memo = Memo()
        self.origins: dict[Node, Origin] = {}
        self.faults: dict[Node, str] = {}

    def forked(self) -> Importer:
        other = copy.copy(self)
        vars(other).update((name, copy.copy(value)) for name, value in vars(self).items())
        other.sizes, other._memo = self.sizes.forked(), Memo()
        other._known = Known(other.sizes, self._known.elements)
        return other

    def run(self) -> Stop | None:
        """None at the model's end."""
        while self._pending:
            operation = self._pending[-1]
            try:
                if stop := self._translate(operation):
                    return stop
            except (*_MISFITS, NotEnoughMemory) as error:
                class_ = NotEnoughMemory if isinstance(error, NotEnoughMemory) else ArgumentError
                where = f"{operation.operator} node {quoted(operation.name)}"
                raise class_(f"{where}: {error}") from error
        return None

    def outputs(self) -> list[Node]:
        found = [self._values.get(name) for name in self._outputs]
        require(all(isinstance(x, Node) for x in found), "an output of the model is not a tensor")
        return found  # type: ignore[return-value]

    def _translate(self, operation: Operation) -> Stop | None:
        rule = RULES[operation.operator]
        given: list[Any] = [self._values[name] if name else None for name in operation.inputs]
        while given and given[-1] is None:
            given.pop()
        types = [x.type if isinstance(x, Node) else None for x in given]
        named = enumerate(rule.input_names[: len(given)])
        read = {n: x for n, x in named if given[n] and (x in rule.sizes or x in rule.constants)}
        if unknown := {given[n]: None for n in read if self._known.of(given[n]) is None}:
            for x in unknown:
                count = math.prod(map(self.sizes.pinned, x.shape))
                require(count <= _MOST_READ, f"it is given {count} sizes")
            return Stop(operation, [*unknown])
        for number, name in read.items():
            elements = self._known.of(given[number]) or []
            if name in rule.constants:
                elements = [self.sizes.pinned(x) for x in elements]
            given[number] = elements
        wanted = [*map(bool, operation.outputs)]
        call = Call(self.sizes, self._known, self._options, self._memo, types, wanted)
        result = rule.function(call, *given, **operation.attributes)
        self._pending.pop()
        for fault in call.faults:
            if (flags := self._known.of(fault)) is not None or is_empty(fault):
                require(not any(flags or ()), "an index is out of range, or a divisor is zero")
            else:
                self.faults[fault] = operation.name
        if isinstance(result, OnHost):
            return Stop(operation, result.inputs, result)
        if isinstance(result, Branch):
            self._enter(result.block, operation)
        elif isinstance(result, Counted):
            name = f"\0size of {operation.outputs[0]}"
            self._define(operation._replace(outputs=(name,)), [result.size])
            self._pending.append(operation._replace(inputs=(*operation.inputs, name)))
        else:
            self._define(operation, result if isinstance(result, tuple) else (result,))
        return None

    def _enter(self, block: Block, operation: Operation) -> None:
        self._values |= block.weights
        for inner, outer in zip(block.outputs, operation.outputs, strict=True):
            self._pending.append(Operation("Identity", operation.name, (inner,), (outer,), {}))
        self._pending += reversed(block.operations)

    def _define(self, operation: Operation, results: Sequence[Value | None]) -> None:
        origin = Origin(operation.name, operation.operator)
        for number, name in enumerate(operation.outputs):
            if name:
                result = results[number] if number < len(results) else None
                if result is None:
                    raise ArgumentError(f"its output {number} is not supported")
                parts = [self._settled(x, origin) for x in _tensors([result])]
                self._values[name] = parts if isinstance(result, list) else parts[0]

    def _settled(self, x: Node, origin: Origin) -> Node:
        """The node that later operations get for a rule's result."""
        shape = tuple(map(self.sizes.value, x.shape))
        check_shape("its result", shape)
        if (size_bytes := math.prod(shape) * x.type.bytes) > _LARGE_BYTES:
            check_host_memory(size_bytes, 0)
        if is_empty(x):
            return maps.filled(0, x.type, x.shape)
        if not isinstance(x, Input) and (elements := self._known.of(x)) is not None:
            return self._known.node_of(elements, shape, x.type)
        for made in in_order([x], self.origins.__contains__):
            require(not is_empty(made), "it does not take an empty tensor")
            self.origins.setdefault(made, origin)
        return x

    def _live(self) -> dict[str, Value]:
        names = {*self._outputs, *(name for x in self._pending for name in x.reads())}
        return {name: value for name, value in self._values.items() if name in names}

    def to_keep(self) -> list[Node]:
        """What later operations read, and would otherwise have to compute a second time."""
        live, varying, worked = [*_tensors(self._live().values())], set[Node](), set[Node]()
        for x in in_order(live, lambda _: False):
            if (isinstance(x, Input) and not isinstance(x, Initializer)) or varying & {*x.inputs}:
                varying.add(x)
                if not isinstance(x, Input | View) or worked & {*x.inputs}:
                    worked.add(x)
        return [x for x in dict.fromkeys(live) if x in worked]

    def stored(self, inputs: Mapping[Node, Node]) -> None:
        """A graph has run, and these inputs stand for its results from now on."""
        self._values = {
            name: [inputs.get(x, x) for x in value]
            if isinstance(value, list)
            else inputs.get(value, value)
            for name, value in self._live().items()
        }
        self._memo, self.faults = Memo(), {}

    def observe_values(self, tensor: Node, numbers: Iterator[float]) -> None:
        """Takes as many of the call's next numbers as the tensor has elements."""
        shape = [*map(self.sizes.value, tensor.shape)]
        elements = [self.sizes.observe(next(numbers)) for _ in range(math.prod(shape))]
        self._known.elements[tensor] = elements
        if len(elements) <= MOST_ELEMENTS and any(isinstance(x, Expr) for x in elements):
            # Others that read it then see the same variables.
            literal = self._known.node_of(elements, shape, tensor.type)
            self._values |= {name: literal for name, x in self._values.items() if x is tensor}

    def observe_results(self, stop: Stop, inputs: Sequence[Node]) -> None:
        self._define(stop.operation, inputs)

    def observed_input(
        self, type_: Type, shape: Iterable[Index | None], numbers: Iterator[float]
    ) -> Input:
        """Each size that is None is the call's next number."""
        sizes: list[Any] = [self.sizes.observe(next(numbers)) if n is None else n for n in shape]
        return Input((*sizes,), type_, ())


def _tensors(values: Iterable[Value]) -> Iterator[Node]:
    for value in values:
        yield from value if isinstance(value, list) else [value]

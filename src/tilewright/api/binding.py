"""One call's arguments as the tensors and scalars of a problem.

This is where the checks that all operations share are made: devices, types, broadcasting, `out`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.api import limits, options
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.expr import Var, variable
from tilewright.ir.types import BOOL, F32, F64, S32, Type
from tilewright.problems.formula import Formula, shows_float32
from tilewright.problems.operations import Problem
from tilewright.problems.reorder import named_layout
from tilewright.problems.result import Result
from tilewright.problems.stored import Stored, pointer_to
from tilewright.runtime.arguments import NUMBERS, framework_for, leaves
from tilewright.runtime.arrays import (
    HOST,
    ArrayFacts,
    Device,
    Shape,
    dense_strides,
    storage_type,
)
from tilewright.runtime.composites import Quantized, Several, Tensor
from tilewright.runtime.frameworks.base import Framework
from tilewright.runtime.machines import machine_for
from tilewright.runtime.recipes import Recipe, Stretch

OUT = "out"


@dataclass(frozen=True)
class NewResult:
    """The array to allocate, and the layout and shape that make it a `Tensor` if it is one."""

    facts: ArrayFacts
    blocked: tuple[str, Shape] | None = None


def operand_name(position: int) -> str:
    return f"operands[{position}]"


def shape_of(tensor: Stored) -> Shape:
    return tuple(map(int, tensor.shape))


def check_broadcasts(name: str, shape: Shape, against: str, full: Shape, hint: str = "") -> None:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    if len(shape) > len(full) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ArgumentError(
            f"{name} has shape {shape}, which does not broadcast to {against}'s {full}{hint}"
        )


def _identifier(name: str) -> str:
    return re.sub(r"\W", "", name.replace(".", "_").replace("operands", "operand"))


class Binding:
    """`values` are the arguments in the order of their addresses: inputs, operands, and `out`.

    `constants` are a layer's own, and come after them. The epilogue's numbers come first of all.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        constants: Mapping[str, Any],
        formula: Formula | None,
        common: options.Common,
        to_run: bool,
    ) -> None:
        self.values = {**values, **constants}
        self._items = {
            f"{name}[{position}]": item
            for name, value in values.items()
            if isinstance(value, Several)
            for position, item in enumerate(value.items)
        }
        self.common = common
        self._formula = formula
        found = [leaf for name, value in self.values.items() for leaf in leaves(name, value)]
        self._constant_names = [n for name in constants for n, _ in leaves(name, constants[name])]
        self.numbers = {name: float(leaf) for name, leaf in found if isinstance(leaf, NUMBERS)}
        arrays = {name: leaf for name, leaf in found if name not in self.numbers}
        self.frameworks = {name: framework_for(array, name) for name, array in arrays.items()}
        self.facts = {name: self.frameworks[name].facts(arrays[name], name) for name in arrays}
        self.device = self._common_device(to_run)
        self.machine = machine_for(common.target, self.device, to_run)
        self.new_result: NewResult | None = None
        self.further_results: dict[str, ArrayFacts] = {}  # which are always new
        types = [common.out_type, *(facts.type for facts in self.facts.values())]
        stored = self.facts[OUT].type if OUT in self.facts else common.out_type
        is_whole = any(x.type.is_integer for name, x in self.facts.items() if name != OUT)
        is_wide = F64 in types or (is_whole and stored is not None and shows_float32(stored))
        self._number_type = F64 if is_wide else F32
        self._epilogue_scalars = self._numbered(self._number_type)

    def _common_device(self, to_run: bool) -> Device | None:
        placed = {name: facts.device for name, facts in self.facts.items() if facts.device}
        if to_run and (missing := [name for name in self.facts if name not in placed]):
            raise ArgumentTypeError(f"{missing[0]} is a placeholder, which only tw.explain takes")
        first, device = next(iter(placed.items()), ("", None))
        for name, other in placed.items():
            if other != device:
                raise ArgumentError(f"{first} is on {device}, but {name} is on {other}")
            ours, theirs = self.frameworks[first], self.frameworks[name]
            if device != HOST and ours is not theirs:
                raise ArgumentTypeError(
                    f"{first} is from {ours.name} and {name} from {theirs.name}, "
                    "whose streams differ: convert one of them"
                )
        return device

    def pointer(self, name: str) -> Var:
        facts = self.result_facts if name == OUT else (self.facts | self.further_results)[name]
        alignment = facts.alignment_bytes(self.machine.useful_alignment_bytes)
        return pointer_to(_identifier(name), alignment)

    def scalar(self, name: str) -> Var:
        return variable(_identifier(name), self._number_type)

    @property
    def result_facts(self) -> ArrayFacts:
        return self.new_result.facts if self.new_result else self.facts[OUT]

    def _numbered(self, type_: Type) -> tuple[Var, ...]:
        count = sum(instruction[0] == "number" for instruction in self._formula or ())
        return tuple(variable(f"number{position}", type_) for position in range(count))

    def type_of(self, name: str) -> Type:
        return self.facts[name].type

    def stored(self, name: str, value: Any) -> Stored:
        """The array or blocked tensor that `leaves` calls `name`."""
        if value is None or isinstance(value, Quantized):
            raise ArgumentTypeError(f"{name} must be an array here, not {type(value).__name__}")
        blocked = (value.layout, value.shape) if isinstance(value, Tensor) else None
        return self._stored(name, self.facts[name], blocked)

    def _stored(self, name: str, facts: ArrayFacts, blocked: tuple[str, Shape] | None) -> Stored:
        is_new = name == OUT and self.new_result
        limits.check_shape("the result" if is_new else name, facts.shape)
        label, pointer, type_ = _identifier(name), self.pointer(name), storage_type(facts.type)
        if blocked is None:
            return Stored.strided(label, pointer, type_, facts.shape, facts.canonical_strides)
        tag = options.text(f"{name}.layout", blocked[0])
        shape = options.shape(f"{name}.shape", blocked[1])
        layout = named_layout(tag, type_, shape)
        contiguous = replace(facts, strides=dense_strides(facts.shape))
        is_contiguous = facts.is_empty or facts.steps == contiguous.steps
        if math.prod(facts.shape) != layout.tile.elements or not is_contiguous:
            raise ArgumentError(
                f"{name}.buffer must be contiguous, with {layout.tile.elements} elements for "
                f"shape {shape} in layout {tag!r}, but its shape is {facts.shape}"
            )
        return Stored.laid_out(label, pointer, layout, shape)

    def tensor(self, name: str) -> Stored:
        """An argument that is not quantised."""
        stored = self.stored(name, (self.values | self._items)[name])
        if self.type_of(name).bits < 8:
            raise ArgumentTypeError(f"{name} is 4-bit, which only the values of a tw.Quantized are")
        return stored

    def names_in(self, name: str) -> list[str]:
        """Of the items of an argument that has several."""
        return [item for item in self._items if item.startswith(f"{name}[")]

    def optional_tensor(self, name: str) -> Stored | None:
        return None if self.values.get(name) is None else self.tensor(name)

    def result(
        self,
        shape: Shape,
        usual_type: Type,
        bias: Stored | None = None,
        order: Sequence[int] | None = None,
        layout: str | None = None,
    ) -> Result:
        """A new result has its axes in `order`, outermost first, or is a `Tensor` in `layout`."""
        operands = [name for name in self.values if name.startswith("operands")]
        if operands and self._formula is None:
            raise ArgumentError("operands were given, but there is no epilogue to take them")
        limits.check_epilogue_size(self._formula or (), len(operands))
        tensors = tuple(map(self.tensor, operands))
        for name, tensor in zip(operands, tensors, strict=True):
            check_broadcasts(name, shape_of(tensor), "the result", shape)
        if self.values[OUT] is not None:
            output = self._given_output(shape)
        else:
            type_ = self.common.out_type or usual_type
            blocked = None if layout is None else (layout, shape)
            if layout is not None:
                shape, order = (int(named_layout(layout, type_, shape).tile.elements),), None
            elif not self.first_framework.has_strides:
                order = None
            facts = ArrayFacts(shape, dense_strides(shape, order), type_, self.device, 0)
            self.new_result = NewResult(facts, blocked)
            output = self._stored(OUT, facts, blocked)
        booleans = frozenset(i for i, name in enumerate(operands) if self.type_of(name) is BOOL)
        result = Result(output, bias, tensors, self._formula, self._numbered(F64), booleans)
        # A sum of narrow integers is wider than they are.
        value_type = S32 if usual_type.is_integer and usual_type.bits < 32 else usual_type
        may_widen = self._epilogue_scalars and self.machine.target.capabilities.has_float64
        if may_widen and result.takes_float64_numbers(value_type):
            self._epilogue_scalars = result.numbers
        return replace(result, numbers=self._epilogue_scalars)

    def further_result(
        self, name: str, shape: Shape, type_: Type, order: Sequence[int] | None = None
    ) -> Stored:
        """A new array, which the call returns after those before it."""
        strides = dense_strides(shape, order if self.first_framework.has_strides else None)
        self.further_results[name] = ArrayFacts(shape, strides, type_, self.device, 0)
        return self._stored(name, self.further_results[name], None)

    @property
    def first_framework(self) -> Framework:
        """That of the first input, whose kind of array the result is."""
        return next(iter(self.frameworks.values()))

    def _given_output(self, shape: Shape) -> Stored:
        output, facts, asked = self.tensor(OUT), self.facts[OUT], self.common.out_type
        if output.shape != shape:
            raise ArgumentError(f"out has shape {output.shape}, but the result's is {shape}")
        if facts.type is BOOL:
            raise ArgumentTypeError("out has type bool, but a result is a number")
        if asked is not None and asked is not facts.type:
            raise ArgumentTypeError(
                f"out has type {facts.type.numpy_name}, but out_dtype is {asked.numpy_name}"
            )
        if facts.may_overlap_itself:
            raise ArgumentError(f"out has strides {facts.strides}, so its elements may overlap")
        return output

    @property
    def array_names(self) -> list[str]:
        """In the order of their addresses. A new result takes the place of `out`."""
        changing = [n for n in self.facts if n != OUT and n not in self._constant_names]
        return [*self.further_results, *changing, OUT, *self.constant_arrays]

    @property
    def constant_arrays(self) -> list[str]:
        return [name for name in self._constant_names if name in self.facts]

    @property
    def constant_numbers(self) -> list[str]:
        return [name for name in self._constant_names if name in self.numbers]

    @property
    def extents_bytes(self) -> dict[str, tuple[int, int]]:
        facts = {**self.facts, OUT: self.result_facts, **self.further_results}
        return {self.pointer(name).name: facts[name].extent_bytes for name in self.array_names}

    def recipe(
        self, make: Callable[..., Problem], *arguments: Hashable, stretches: Sequence[Stretch] = ()
    ) -> Recipe:
        constants = [*map(self.pointer, self.constant_arrays)]
        constants += map(self.scalar, self.constant_numbers)
        return Recipe(
            make,
            arguments,
            tuple(map(self.pointer, self.array_names)),
            (*self._epilogue_scalars, *map(self.scalar, self.numbers)),
            frozenset(constants),
            tuple(stretches),
        )

"""Copying a tensor to another layout or type, and the names that layouts go by."""

from __future__ import annotations

import re
from collections.abc import Sequence
from string import ascii_lowercase

from tilewright.errors import ArgumentError
from tilewright.ir.types import Type
from tilewright.problems.access import Access
from tilewright.problems.dimensions import Role, anonymous
from tilewright.problems.operations import Map, Problem
from tilewright.problems.result import Result
from tilewright.problems.steps import Steps
from tilewright.problems.stored import Stored
from tilewright.tensor.layout import Layout
from tilewright.tensor.tags import layout_from_tag
from tilewright.tensor.tile import Tile

# The logical order of activations, of weights, and of weights with a group axis.
_LETTER_ORDERS = tuple(
    lead + spatial for lead in ("nc", "oi", "goi") for spatial in ("", "w", "hw", "dhw")
)


def reorder(x: Stored, result: Result) -> Problem:
    steps = Steps()
    if not x.is_empty:
        dst = Access.elementwise(Role.DST, result.output)
        inputs = (Access(Role.SRC, dst.axes, dst.loops).view(x), *result.input_views(dst))
        steps.add(Map(dst.loops, inputs, dst.view(result.output), result.epilogue(x.type)))
    return steps.problem(result.numbers)


def named_layout(tag: str, type_: Type, shape: Sequence[int]) -> Layout:
    """The dense layout, over the anonymous dimensions, of `nhwc`, `OIhw4i8o` or `aBcd16b`."""
    letters = sorted(re.split(r"\d", tag)[0].lower())
    order = next((order for order in _LETTER_ORDERS if sorted(order) == letters), "")
    if order and len(order) != len(shape):
        raise ArgumentError(f"layout {tag!r} has {len(order)} axes, but the array has {len(shape)}")
    numbered = ascii_lowercase[: len(order)]
    translated = tag.translate(str.maketrans(order + order.upper(), numbered + numbered.upper()))
    if len(shape) > len(ascii_lowercase) or (order and set(re.findall("[a-z]", tag)) - set(order)):
        raise ArgumentError(f"layout {tag!r} does not name the axes of shape {tuple(shape)}")
    try:
        sizes = Tile(zip(anonymous(len(shape)), shape, strict=True))
        return layout_from_tag(translated, type_, sizes)
    except ArgumentError as error:
        raise ArgumentError(str(error).replace(repr(translated), repr(tag))) from None

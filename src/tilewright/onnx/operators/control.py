"""Branches, and sequences of tensors whose length is known while importing."""

from __future__ import annotations

from typing import Any

from tilewright.graph.nodes import Node
from tilewright.graph.ops import views
from tilewright.ir.types import S64
from tilewright.onnx.operators.views import concatenate, split
from tilewright.onnx.rules import Branch, Call, axis_of, require, rule
from tilewright.onnx.source import Block

_LONGEST_SEQUENCE = 4096


@rule("If", constants="condition")
def _branch(call: Call, condition: Any, *, then_branch: Block, else_branch: Block) -> Branch:
    require(len(condition) == 1, "its condition must have one element")
    return Branch(then_branch if condition[0] else else_branch)


@rule("SequenceConstruct")
def _sequence(call: Call, *tensors: Node) -> list[Node]:
    return [*tensors]


@rule("SequenceEmpty")
def _empty_sequence(call: Call, *, dtype: int = 1) -> list[Node]:
    return []


@rule("SequenceLength")
def _length(call: Call, sequence: list[Node]) -> Node:
    return call.known.node_of([len(sequence)], (), S64)


@rule("SequenceAt", constants="position")
def _element(call: Call, sequence: list[Node], position: list[int]) -> Node:
    return sequence[position[0]]


@rule("SequenceInsert", constants="position")
def _inserted(call: Call, sequence: list[Node], x: Node, position: Any = None) -> list[Node]:
    (at,) = position or [len(sequence)]
    require(abs(at) <= len(sequence), f"position {at} is outside the sequence")
    return [*sequence[:at], x, *sequence[at:]]


@rule("SplitToSequence", constants="sizes")
def _split_to_sequence(
    call: Call, x: Node, sizes: Any = None, *, axis: int = 0, keepdims: int = 1
) -> list[Node]:
    total, own = call.sizes.pinned(x.shape[axis := axis_of(axis, x.rank)]), sizes or [1]
    if len(own) == 1:
        require(own[0] > 0 and total <= _LONGEST_SEQUENCE * own[0], "it makes too many parts")
        own = [min(own[0], total - start) for start in range(0, total, own[0])]
    parts = split(call, x, axis, own)
    return parts if sizes or keepdims else [views.select(part, axis, 0) for part in parts]


@rule("ConcatFromSequence")
def _joined(call: Call, sequence: list[Node], *, axis: int, new_axis: int = 0) -> Node:
    if new_axis:
        axis = axis_of(axis, sequence[0].rank + 1)
        sequence = [views.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in sequence]
    return concatenate(call, *sequence, axis=axis)

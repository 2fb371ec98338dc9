"""Collecting a problem's steps, with the workspaces that pass values between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilewright.ir import arith
from tilewright.ir.expr import Const, Index, Var
from tilewright.ir.kernel import Workspace
from tilewright.ir.types import Type
from tilewright.problems.access import Access
from tilewright.problems.dimensions import anonymous
from tilewright.problems.operations import (
    Chained,
    Contraction,
    Fused,
    Map,
    Problem,
    Reduction,
    Step,
    Tallied,
)
from tilewright.problems.result import Result
from tilewright.problems.rows import Bundle, Rows
from tilewright.problems.stored import Stored, pointer_to
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import index_of
from tilewright.tensor.view import View

WORKSPACE_ALIGNMENT_BYTES = 64


def views_of(step: Step) -> tuple[View, ...]:
    """What the step reads, and what it writes."""
    match step:
        case Contraction():
            return step.a, step.b, *step.operands, step.c
        case Reduction():
            return step.source, *step.operands, step.output
        case Map():
            return *step.inputs, step.output
        case Chained() | Tallied():
            return tuple(view for part in step.parts for view in views_of(part))
        case Fused():
            return step.draft.views
        case Rows() | Bundle():
            return step.views
        case _:
            return tuple(Access.elementwise(x.name, x).view(x) for x in step.tensors)


def fill(result: Result, value: Const, access: Access) -> Map:
    """The epilogue of a constant, for outputs into which nothing is summed."""
    epilogue = result.epilogue(value.type)
    inputs, output = result.input_views(access), access.view(result.output)
    return Map(access.loops, inputs, output, lambda *loaded: epilogue(value, *loaded))


class Steps:
    """Builds a `Problem`: its steps in order, and the workspaces between them."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._workspaces: list[Workspace] = []

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def workspace(self, name: str, like: Stored, type_: Type) -> Stored:
        """A dense tensor whose axes lie in memory in the order of another's."""
        return self.dense(name, like.shape, type_, like.memory_order)

    def dense(
        self, name: str, shape: Sequence[Index], type_: Type, order: Sequence[int] = ()
    ) -> Stored:
        """A workspace whose axes lie in this `order`, outermost first, or else in their own."""
        names = anonymous(len(shape))
        layout = Layout.dense(type_, [(names[i], shape[i]) for i in order or range(len(shape))])
        return Stored.laid_out(name, self._allocated(name, layout), layout, shape)

    def scratch(self, name: str, layout: Layout) -> View:
        """A dense workspace over a step's own dimensions. Several may be given the same name."""
        return View.of(name, self._allocated(f"{name}{len(self._workspaces)}", layout), layout)

    def _allocated(self, name: str, dense: Layout) -> Var:
        pointer = pointer_to(name, WORKSPACE_ALIGNMENT_BYTES)
        size_bytes = arith.product([*(block.size for block in dense.blocks), dense.type.bytes])
        self._workspaces.append(Workspace(pointer, arith.as_index(size_bytes)))
        return pointer

    @contextmanager
    def unblocked(self, result: Result) -> Iterator[Result]:
        """A result with plain strides. Only a map knows to zero a blocked layout's padding."""
        output = result.output
        if not output.is_blocked:
            yield result
            return
        dense = self.workspace("unblocked", output, output.type)
        yield replace(result, output=dense)
        access = Access.elementwise(output.name, output)
        source = replace(access, role=dense.name).view(dense)
        self.add(Map(access.loops, (source,), access.view(output)))

    def problem(self, scalars: tuple[Var, ...] = ()) -> Problem:
        views = [view for step in self._steps for view in views_of(step)]
        pointers = dict.fromkeys(view.pointer for view in views)
        own = {workspace.pointer for workspace in self._workspaces}
        arrays = tuple(p for p in pointers if isinstance(p, Var) and p not in own)
        return Problem(
            tuple(self._steps), arrays, scalars, _symbols(views), tuple(self._workspaces)
        )


def _symbols(views: list[View]) -> tuple[Var, ...]:
    """The sizes and strides that are left to the launch."""
    found: set[Var] = set()
    for view in views:
        indexing = view.indexing
        parts = [indexing.offset_over_parts, *indexing.shape.values(), *view.sizes.values()]
        parts += [side for mask in indexing.masks for side in (mask.value, mask.bound)]
        free = {leaf for part in parts if not isinstance(part, int) for leaf in part.free}
        found |= {leaf for leaf in free if isinstance(leaf, Var)} - set(map(index_of, view.sizes))
    return tuple(sorted(found, key=lambda symbol: symbol.name))

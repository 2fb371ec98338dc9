"""A program being put together, and a schedule's offer to add to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Var, variable
from tilewright.ir.kernel import Kernel, Workspace
from tilewright.ir.requirements import Requirements
from tilewright.ir.types import Space, pointer_type
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import contiguous_run, distance, significant
from tilewright.tensor.layout import Layout
from tilewright.tensor.view import View

WORKSPACE_ALIGNMENT = 64
SECTOR_BYTES = 32  # the least that a GPU's caches move
LAUNCH_CLOCKS = 3500  # of each kernel, before its first result and after its last
_SLIVER_PASSES = 2.5

Kind = tuple[str, ...]


def tensor_bytes(view: View) -> int:
    """What the view can touch of its tensor."""
    elements = min(typical(view.indexing.shape.elements), typical(view.sizes.elements))
    return elements * view.type.bytes


def memory_clocks(caps: Capabilities, problem: Contraction) -> float:
    views = (problem.a, problem.b, problem.c, *problem.operands)
    return sum(map(tensor_bytes, views)) / caps.rates.memory_bytes_per_clock


def sliver_clocks(caps: Capabilities, problem: Contraction) -> float:
    """What it adds if the batch's products each write their own part of the result's sectors."""
    c = problem.c
    run = typical(contiguous_run(c, problem.m | problem.n).elements)
    shared = any(distance(c, dim) == run for dim in significant(problem.batch))
    is_sliver = shared and run * c.type.bytes < SECTOR_BYTES
    return is_sliver * _SLIVER_PASSES * tensor_bytes(c) / caps.rates.memory_bytes_per_clock


def overlapped(work_clocks: float, memory: float) -> float:
    """A whole kernel's time: arithmetic and memory traffic overlap, but never perfectly."""
    return LAUNCH_CLOCKS + max(work_clocks, memory) + 0.2 * min(work_clocks, memory)


@dataclass
class Assembly:
    """`constants` are the pointers whose contents never change, so that repacking them is free."""

    caps: Capabilities
    known: Requirements = field(default_factory=Requirements)
    constants: frozenset[Var] = frozenset()
    kernels: list[Kernel] = field(default_factory=list)
    workspaces: list[Workspace] = field(default_factory=list)

    def fork(self) -> Assembly:
        return replace(self, kernels=list(self.kernels), workspaces=list(self.workspaces))

    def is_constant(self, view: View) -> bool:
        return view.pointer.free <= self.constants

    def workspace(self, name: str, layout: Layout) -> Expr:
        # The builder's own names end in a number, so this one must not.
        pointer = variable(
            f"{name}_{len(self.workspaces)}_ptr",
            pointer_type(Space.GLOBAL),
            multiple=WORKSPACE_ALIGNMENT,
        )
        elements = arith.product(x for b in layout.blocks[-1:] for x in (b.size, b.known_stride))
        self.workspaces.append(Workspace(pointer, arith.as_index(elements * layout.type.bytes)))
        return pointer


@dataclass(frozen=True)
class Candidate:
    """One way to run a step. `build` adds its kernels, or raises `Refused`.

    `kind` is its schedule's name, and then a word for each feature that changes the kernels' form.
    """

    label: str
    kind: Kind
    clocks: float
    build: Callable[[Assembly], None]
    is_whole: bool = False  # it also does all that the step's `whole` stands for

    def with_feature(self, word: str, text: str = "") -> Candidate:
        return replace(self, label=f"{self.label}, {text or word}", kind=(*self.kind, word))


def kind_of(*words: str, **features: object) -> Kind:
    """The words, and then the names of those features that are true."""
    return (*words, *(word for word, holds in features.items() if holds))

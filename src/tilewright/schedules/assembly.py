"""A program being put together, and the candidates for each of its steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from tilewright.ir import arith
from tilewright.ir.expr import Var, variable
from tilewright.ir.kernel import Kernel, Workspace
from tilewright.ir.requirements import Requirements
from tilewright.ir.types import Space, pointer_type
from tilewright.plan.capabilities import Capabilities
from tilewright.tensor.layout import Layout
from tilewright.tensor.view import View
from tilewright.tiles.ir import TileProgram
from tilewright.tiles.lowering.kernel import lower_tiles
from tilewright.tiles.tallies import Tally, add_tally
from tilewright.tiles.twins import Twin, add_twin

WORKSPACE_ALIGNMENT = 64
SECTOR_BYTES = 32  # the least that a GPU's caches move

Kind = tuple[str, ...]


@dataclass
class Assembly:
    """`constants` are the pointers whose contents never change, so that repacking them is free.

    `sought` are labels, as from a tuning file, whose candidates a search must not prune, however
    costly they look.
    """

    caps: Capabilities
    known: Requirements = field(default_factory=Requirements)
    constants: frozenset[Var] = frozenset()
    kernels: list[Kernel] = field(default_factory=list)
    workspaces: list[Workspace] = field(default_factory=list)
    sought: tuple[str, ...] = ()
    reversible: frozenset[Var] = frozenset()  # the kernels that touch these may run backwards
    twin: Twin | None = None
    tally: Tally | None = None

    def fork(self) -> Assembly:
        return replace(self, kernels=list(self.kernels), workspaces=list(self.workspaces))

    def is_constant(self, view: View) -> bool:
        return view.pointer.free <= self.constants

    def seeks(self, text: str) -> list[str]:
        """The sought labels that contain the text."""
        return [label for label in self.sought if text in label]

    def add(self, program: TileProgram, weight_sweeps: tuple[int, int] | None = None) -> None:
        program = add_twin(program, self.twin) if self.twin else program
        program = add_tally(program, self.tally) if self.tally else program
        if not program.is_uneven and any(x.pointer.free & self.reversible for x in program.views):
            program = replace(program, is_reversible=True)
        kernel = lower_tiles(program, self.caps, self.known)
        self.kernels.append(replace(kernel, weight_sweeps=weight_sweeps or kernel.weight_sweeps))

    def workspace(self, name: str, layout: Layout) -> Var:
        # The builder's own names end in a number, so this one must not.
        pointer = variable(
            f"{name}_{len(self.workspaces)}_ptr",
            pointer_type(Space.GLOBAL),
            multiple=WORKSPACE_ALIGNMENT,
        )
        elements = arith.product(x for b in layout.blocks[-1:] for x in (b.size, b.known_stride))
        self.workspaces.append(Workspace(pointer, arith.as_index(elements * layout.type.bytes)))
        return pointer


class Packing(Enum):
    """The copy of `b` that a candidate reads."""

    SHARED = auto()  # its layout depends on nothing but `b` and the target
    NONE = auto()
    OWN = auto()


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
    charged_steps: int = 0  # so many of the following steps are in its `clocks` too
    has_prologues: bool = False  # it computes the step's operands itself
    packing: Packing = Packing.NONE

    def with_feature(self, word: str, text: str = "") -> Candidate:
        return replace(self, label=f"{self.label}, {text or word}", kind=(*self.kind, word))


def kind_of(*words: str, **features: object) -> Kind:
    """The words, and then the names of those features that are true."""
    return (*words, *(word for word, holds in features.items() if holds))


def extents_in(text: str, dims: Iterable[str]) -> dict[str, int]:
    """Reads a label's tile back: `oh2 kw3` has 2 along `oh`, 3 along `kw` and 1 along the rest."""
    found = {dim: re.search(rf"(?:^| ){re.escape(dim)}([0-9]{{1,9}})(?: |$)", text) for dim in dims}
    return {dim: int(match[1]) if match else 1 for dim, match in found.items()}

"""What the runtime needs of a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tilewright.ir.kernel import Program
from tilewright.plan.capabilities import Capabilities


class Executable(Protocol):
    def __call__(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int] = (),
        scalars: Sequence[float] = (),
        stream: int = 0,
    ) -> None:
        """Runs the program. Safe from several threads at once.

        `addresses` are those of the program's arrays, then of its workspaces. The caller has
        checked the requirements.
        """


class Target(Protocol):
    @property
    def capabilities(self) -> Capabilities: ...

    def source(self, program: Program) -> str:
        """The code of a lowered program. Needs no device."""

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> Executable:
        """Compiles a lowered program.

        `extents` gives, for each array and workspace, the bytes that belong to it as a half-open
        range relative to its address. They are for targets that check or copy host arrays.
        """

"""The interpreter as a target."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from tilewright.errors import ExecutionError
from tilewright.ir.kernel import Program
from tilewright.ir.printer import format_program
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.interpreter.global_memory import Extent, GlobalMemory
from tilewright.targets.interpreter.launch import CompiledKernel


def _require_count(what: str, given: Sequence[object], wanted: Sequence[object]) -> None:
    if len(given) != len(wanted):
        raise ExecutionError(f"the program needs {len(wanted)} {what}, but got {len(given)}")


class InterpretedProgram:
    """A program that the interpreter can run.

    `counts` tells of the last run: how often subgroups ran each class of statement, by its name,
    and the scalar `"multiplications"` of `Multiply` and `Fma`.
    """

    def __init__(
        self, program: Program, extents: Sequence[tuple[int, int]], target: InterpreterTarget
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._program, self._extents, self._seed = program, extents, target.seed
        self._pointers = (*program.arrays, *(space.pointer for space in program.workspaces))
        _require_count("extents", extents, self._pointers)
        self._kernels = [CompiledKernel(kernel, target.capabilities) for kernel in program.kernels]

    def __call__(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int] = (),
        scalars: Sequence[float] = (),
        stream: int = 0,
    ) -> None:
        program = self._program
        _require_count("addresses", addresses, self._pointers)
        _require_count("sizes", sizes, program.sizes)
        _require_count("scalars", scalars, program.scalars)
        known = dict(zip(program.sizes, map(int, sizes), strict=True))
        if (fact := program.requirements.first_failure(known)) is not None:
            raise ExecutionError(f"the sizes {known} break the requirement {fact}")
        names = [var.name for var in (*self._pointers, *program.sizes, *program.scalars)]
        arguments = dict(zip(names, (*addresses, *sizes, *scalars), strict=True))
        extents = [
            Extent(names[i], addresses[i] + low, addresses[i] + high, i >= len(program.arrays))
            for i, (low, high) in enumerate(self._extents)
        ]
        memory = GlobalMemory(extents, {size for k in self._kernels for size in k.zero_pages})
        order, counts = Random(self._seed), Counter[str]()
        # Overflow and NaN are results here, as they are on the hardware.
        with np.errstate(all="ignore"):
            for kernel in self._kernels:
                kernel.run(arguments, known, memory, order, counts)
        self.counts = counts


@dataclass(frozen=True)
class InterpreterTarget:
    """Runs programs for the machine that `capabilities` describes, on the host's memory.

    `seed` picks the order in which groups and subgroups run.
    """

    capabilities: Capabilities
    seed: int = 0

    def source(self, program: Program) -> str:
        return format_program(program)

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> InterpretedProgram:
        return InterpretedProgram(program, extents, self)

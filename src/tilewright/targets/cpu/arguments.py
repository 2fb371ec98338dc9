"""The block of 8-byte words that is a program's one argument.

In order: the team (see `Team`), the addresses, the scalars as float64, the sizes, and for each
kernel its number of groups and its derived values.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import KernelError
from tilewright.ir.expr import Var
from tilewright.ir.kernel import Program
from tilewright.targets.host_program import HostProgram, evaluate, named_sizes, with_derived

ENTRY = "launch"  # the function that takes the block
WORD_BYTES = 8

_STEPS_WORTH_A_TEAM = 20_000  # a few microseconds, which is what starting one takes


class Team(NamedTuple):
    """The threads that run a call. It has a `pool` of ours, or OpenMP's `thread_number`."""

    threads: int
    fork: int  # the function that starts a task on every thread, and waits for them
    thread_number: int
    pool: int
    cursors: int  # a cache line for each thread
    staging: int
    staging_stride_bytes: int

    def pack(self) -> bytes:
        return struct.pack(f"{len(self)}Q", *self)


class Arguments:
    """Where a kernel finds its values."""

    def __init__(self, program: Program) -> None:
        self.program = program
        pointers = [*program.arrays, *(workspace.pointer for workspace in program.workspaces)]
        shared = [*pointers, *program.scalars, *program.sizes]
        self._shared_words = {var.name: at for at, var in enumerate(shared, len(Team._fields))}
        self._group_words = [len(Team._fields) + len(shared)]
        for kernel in program.kernels:
            self._group_words.append(self._group_words[-1] + 1 + len(kernel.derived))

    def groups_word(self, kernel_number: int) -> int:
        return self._group_words[kernel_number]

    def word(self, kernel_number: int, parameter: Var) -> int:
        kernel = self.program.kernels[kernel_number]
        for at, derived in enumerate(kernel.derived, self.groups_word(kernel_number) + 1):
            if derived.var.name == parameter.name:
                return at
        if parameter.name not in self._shared_words:
            raise KernelError(f"the program has no value for {parameter} of {kernel.name}")
        return self._shared_words[parameter.name]


def pack_sizes(program: HostProgram, sizes: Sequence[int]) -> tuple[bytes, int]:
    """All the words that follow from the sizes, and the most groups that are worth sharing out."""
    given = named_sizes(program, sizes)
    words, most_groups = list(sizes), 0
    for launch in program["launches"]:
        values = with_derived(launch, given)
        groups = evaluate(launch["groups"], values)
        words += [groups, *(values[name] for name in launch["derived"])]
        if groups * launch["most_steps"] > _STEPS_WORTH_A_TEAM:
            most_groups = max(most_groups, groups)
    return struct.pack(f"{len(words)}q", *words), most_groups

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
from tilewright.ir.rewrite import substitute

WORD_BYTES = 8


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
    def __init__(self, program: Program) -> None:
        self.program = program
        pointers = [*program.arrays, *(workspace.pointer for workspace in program.workspaces)]
        self.addresses_and_scalars = struct.Struct(f"{len(pointers)}Q{len(program.scalars)}d")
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

    def pack_sizes(self, sizes: Sequence[int]) -> tuple[bytes, int]:
        """All the words that follow from the sizes, and the most groups of any kernel."""
        given = dict(zip(self.program.sizes, sizes, strict=True))
        by_name = {var.name: size for var, size in given.items()}
        words, most_groups = list(sizes), 0
        for kernel in self.program.kernels:
            bindings = given | {p: by_name[p.name] for p in kernel.parameters if p.name in by_name}
            derived = kernel.derive(bindings)
            groups = int(substitute(kernel.groups, bindings | derived))
            words += [groups, *(derived[entry.var] for entry in kernel.derived)]
            most_groups = max(most_groups, groups)
        return struct.pack(f"{len(words)}q", *words), most_groups

"""The plan of a call, for people."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from tilewright.api.named_calls import named_call
from tilewright.ir.kernel import Kernel, Program
from tilewright.problems.printer import format_problem
from tilewright.runtime.compiling import split_preparations
from tilewright.runtime.machines import Machine
from tilewright.runtime.recipes import Recipe, preferring
from tilewright.runtime.tables import BUILD_LOCK
from tilewright.runtime.tuning_file import labels_for


class Explanation:
    """Print it for the problem as views, and for each kernel's schedule, plans and launch."""

    def __init__(self, recipe: Recipe, machine: Machine) -> None:
        self._recipe, self._machine = recipe, machine
        self._tuned = labels_for(recipe, machine)
        self._program = recipe.program(machine, preferring(self._tuned))

    @property
    def schedule(self) -> str:
        """The short name of the main kernel's schedule."""
        from tilewright.schedules import lanewise

        # The plain schedule also makes the copies before a contraction, and the sums after one.
        kernels = self._program.kernels
        main = [kernel for kernel in kernels if kernel.name != lanewise.NAME] or kernels
        return main[-1].notes[0] if main else "nothing to launch"

    @cached_property
    def source(self) -> str:
        """The code that the target compiles."""
        with BUILD_LOCK:
            return self._machine.target.source(self._lowered)

    @cached_property
    def passes(self) -> str:
        """The IR after each pass."""
        from tilewright.passes.pipeline import format_trace, lower_program

        steps: list[Any] = []
        with BUILD_LOCK:
            lower_program(self._program, self._machine.target.capabilities, steps)
            return format_trace(steps)

    @cached_property
    def _lowered(self) -> Program:
        from tilewright.passes.pipeline import lower_program

        return lower_program(self._program, self._machine.target.capabilities)

    def _lines(self) -> Iterator[str]:
        program = self._lowered
        *preparations, main = split_preparations(program, self._recipe)
        yield f"target {self._machine.target.capabilities.name}"
        yield format_problem(self._recipe.problem)
        yield from (f"size {size}: from {size.low} to {size.high}" for size in program.sizes)
        yield from (f"tuning prefers {label}" for label in self._tuned)
        for preparation in preparations:
            yield from _kernel_lines(preparation.kernels[0], ", run once for the layer")
        for kernel in main.kernels:
            yield from _kernel_lines(kernel, "")
        yield from (f"workspace {w.pointer}: {w.size_bytes} bytes" for w in program.workspaces)
        yield f"requirements: {', '.join(map(str, program.requirements)) or 'none'}"

    def __repr__(self) -> str:
        with BUILD_LOCK:
            return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def _kernel_lines(kernel: Kernel, remark: str) -> Iterator[str]:
    yield (
        f"kernel {kernel.name}: {kernel.groups} groups x {kernel.subgroups} subgroups x "
        f"{kernel.lanes} lanes, {kernel.staging_bytes} bytes of staging{remark}"
    )
    yield from (f"  {note}" for note in kernel.notes)


def explain(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The plan for `operation(*args, **kwargs)`, which is not run.

    `operation` is a function such as `tw.conv`, or a layer. A `target=` need not be present on
    this machine. The result prints as text, and has `.schedule`, `.source` and `.passes`.
    """
    with BUILD_LOCK:
        call = named_call("explain", operation, args, kwargs, to_run=False)
        machine = call.binding.machine
        return Explanation(call.dispatcher.families.foresee(call.recipe, machine), machine)

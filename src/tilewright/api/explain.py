"""The plan of a call, for people."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, overload

from tilewright.api.binding import OUT
from tilewright.api.named_calls import named_call
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, DeviceError
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Var
from tilewright.ir.kernel import Kernel, Program
from tilewright.problems.operations import (
    Attention,
    AttentionBackward,
    Contraction,
    Grouped,
    Problem,
)
from tilewright.problems.printer import format_problem
from tilewright.problems.steps import views_of
from tilewright.runtime.compiling import split_preparations
from tilewright.runtime.machines import Machine
from tilewright.runtime.problem_names import name_of
from tilewright.runtime.recipes import Noting, Recipe
from tilewright.runtime.tuning_file import labels_for
from tilewright.tensor.view import View

if TYPE_CHECKING:
    from tilewright.passes.pipeline import PassRecord
    from tilewright.report.cuts import ModelExplanation
    from tilewright.report.page import Resources, Work
    from tilewright.targets.cuda.driver import Compiled

_SCREEN_LINES = 48
_Value = TypeVar("_Value")

# By a framework's class of models, what explains a call of one. Its face adds the entry.
MODEL_EXPLAINERS: dict[type, Callable[..., Any]] = {}


class Subject(NamedTuple):
    """What a program computes: as text, the views that it moves, and the arrays that it writes."""

    title: str
    text: str
    views: Sequence[View]
    flops: int
    outputs: Collection[Var]
    further_results: Sequence[Var] = ()  # those of the outputs that a function returns after `out`

    @staticmethod
    def of(title: str, problem: Problem, *outputs: Var) -> Subject:
        products = (step for step in problem.steps if isinstance(step, Contraction))
        flops = sum(2 * typical((s.batch | s.m | s.n | s.k).elements) for s in products)
        others = Attention, AttentionBackward, Grouped
        flops += sum(step.flops for step in problem.steps if isinstance(step, others))
        views = [view for step in problem.steps for view in views_of(step)]
        return Subject(title, format_problem(problem), views, flops, outputs)


class _Once(cached_property[_Value]):
    """Computed under the build lock, which has to come before the lock that Python 3.11 adds."""

    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            with BUILD_LOCK:
                return super().__get__(instance, owner)


class Explanation:
    """What `explain` returns. Printed, it is a screen of text; a notebook shows the whole page."""

    def __init__(self, recipe: Recipe, machine: Machine, subject: Subject) -> None:
        self._recipe, self._machine, self._subject = recipe, machine, subject
        self._capabilities = machine.target.capabilities
        self._tuned = labels_for(recipe, machine)
        self._chosen = Noting(self._tuned)
        self._program = recipe.program(machine, self._chosen)
        self._steps: list[PassRecord] = []  # filled as the program is lowered

    @property
    def schedule(self) -> str:
        """The short name of the main kernel's schedule."""
        kernels = self._program.kernels
        return kernels[self._main].notes[0] if kernels else "nothing to launch"

    @_Once
    def source(self) -> str:
        """The code that the target compiles."""
        return self._machine.target.source(self._lowered)

    @_Once
    def assembly(self) -> str:
        """The PTX of a CUDA target, or the assembly of a CPU target."""
        from tilewright.targets.cpu.target import CpuTarget

        if self._compiled:
            return self._compiled.ptx
        if not isinstance(target := self._machine.target, CpuTarget):
            raise ArgumentError("only the cpu and cuda targets have assembly to show")
        return target.assembly(self._lowered)

    @_Once
    def resources(self) -> list[Resources]:
        """For each launch: `.kernel`, `.shared_bytes` and, on CUDA, `.registers` and
        `.spilled_bytes` (elsewhere None)."""
        from tilewright.report.resources import resources_of

        return resources_of(self._lowered, self._compiled.log if self._compiled else "")

    @_Once
    def passes(self) -> str:
        """The IR after each pass."""
        from tilewright.passes.pipeline import format_trace

        return format_trace(self._steps) if self._lowered.kernels else ""

    def html(self, title: str | None = None) -> str:
        """One self-contained page, with pictures of the plans, the passes and the source."""
        from tilewright.report.page import Report, page
        from tilewright.report.resources import resources_of

        with BUILD_LOCK:
            program, subject = self._lowered, self._subject
            try:
                resources, remark = self.resources, "Only CUDA reports registers and spills."
                remark = "Registers are for one thread, from ptxas." if self._compiled else remark
            except DeviceError as error:
                resources, remark = resources_of(program, ""), str(error)
            steps = (section.partition("\n") for section in f"\n\n{self.passes}".split("\n\n== "))
            report = Report(
                subject.title if title is None else title,
                self._capabilities.name,
                self._summary(),
                subject.text,
                list(self._facts()),
                self._advice(),
                self._kernels(),
                list(map(str, program.requirements)) + self._alignments(),
                resources,
                remark,
                self._work(),
                [(heading, ir) for heading, _, ir in steps if heading],
                self.source,
            )
            return page(report)

    def export(self, path: str | os.PathLike[str], title: str | None = None) -> list[Path]:
        """Writes the kernel for use with no Python, and returns the files' paths.

        Args:
            path: The files' folder and name. For `out/conv` they are `conv.h` and one of `conv.o`,
                `conv.cu` and `conv.cl`, and the entry point is `tw_conv`. A layer also has
                `tw_conv_pack`, which packs its weights once, for `tw_conv_packed`.
            title: Goes into a comment.
        """
        from tilewright.export import files, kernels

        with BUILD_LOCK:
            interface = kernels.interface_of(
                files.stem_of(Path(path)),
                [*filter(None, [title]), *name_of(self._recipe).split("; ")],
                self._lowered,
                self._recipe,
                self._subject.outputs,
                self._subject.further_results,
            )
            return files.export(interface, self._machine.target, Path(path).parent)

    @_Once
    def _lowered(self) -> Program:
        from tilewright.passes.pipeline import lower_program

        self._steps.clear()
        return lower_program(self._program, self._capabilities, self._steps)

    @_Once
    def _compiled(self) -> Compiled | None:
        from tilewright.targets.cuda.target import CudaTarget

        target = self._machine.target
        return target.compile(self._lowered) if isinstance(target, CudaTarget) else None

    @property
    def _main(self) -> int:
        """The position of the main kernel: that of the step which is estimated to take longest."""
        from tilewright.schedules.generic.attention.forward import JOIN_NAME
        from tilewright.schedules.generic.plain import kernel as plain

        kernels, steps = (
            self._program.kernels,
            zip(self._chosen.taken, self._chosen.added, strict=True),
        )
        own = max(steps, key=lambda step: step[0].clocks)[1] if self._chosen.taken else kernels
        # These make the copies before a product, and put its parts together afterwards.
        main = ([x for x in own if x.name not in (plain.NAME, JOIN_NAME)] or own)[-1]
        return next(number for number, kernel in enumerate(kernels) if kernel is main)

    def _work(self) -> Work:
        from tilewright.report.resources import work_of

        return work_of(self._subject.flops, self._subject.views, self._lowered, self._capabilities)

    def _summary(self) -> list[str]:
        from tilewright.report.summary import summary
        from tilewright.schedules.cost.kernels import call_clocks

        caps, program, taken = self._capabilities, self._lowered, self._chosen.taken
        if not program.kernels:
            return []
        launched = split_preparations(program, self._recipe)[-1].kernels
        clocks = call_clocks(caps, taken) if taken else None
        return summary(program.kernels[self._main], launched, clocks, self._work(), caps)

    def _kernels(self) -> list[tuple[Kernel, str]]:
        """Each with its heading."""
        *preparations, main = split_preparations(self._lowered, self._recipe)
        once = [(part.kernels[0], ", run once for the layer") for part in preparations]
        return [
            (
                kernel,
                f"kernel {kernel.name}: {kernel.groups} groups x {kernel.subgroups} subgroups x "
                f"{kernel.lanes} lanes, {kernel.staging_bytes} bytes of staging{remark}",
            )
            for kernel, remark in (*once, *((kernel, "") for kernel in main.kernels))
        ]

    def _facts(self) -> Iterator[str]:
        program = self._lowered
        yield from (f"size {size}: from {size.low} to {size.high}" for size in program.sizes)
        yield from (f"tuning prefers {label}" for label in self._tuned)
        yield from (f"workspace {w.pointer}: {w.size_bytes} bytes" for w in program.workspaces)

    def _alignments(self) -> list[str]:
        return [f"{x} is a multiple of {x.multiple} bytes" for x in self._program.arrays]

    def _advice(self) -> list[str]:
        from tilewright.report.advice import changes

        arrays = set(self._program.arrays) - self._recipe.constants
        views = [view for view in self._subject.views if view.pointer.free <= arrays]
        return changes(views, self._program.kernels, self._capabilities)

    def _lines(self, detailed: Sequence[Kernel]) -> Iterator[str]:
        for kernel, heading in self._kernels():
            yield heading
            if any(kernel is other for other in detailed):
                yield from (f"  {note}" for note in kernel.notes)

    def __repr__(self) -> str:
        with BUILD_LOCK:
            program = self._lowered
            summary = self._summary()
            start = [f"target {self._capabilities.name}", *self._subject.text.splitlines()]
            end = [*self._facts(), *(f"advice: {line}" for line in self._advice())]
            end.append(f"requirements: {', '.join(map(str, program.requirements)) or 'none'}")
            lines = [*summary, *start, *self._lines(program.kernels), *end]
            if len(lines) > _SCREEN_LINES:
                kept = list(self._lines([program.kernels[self._main]] if summary else []))
                quarter = (_SCREEN_LINES - len(summary)) // 4
                lines = [*summary, *_cut(start, quarter), *_cut(kept, 2 * quarter - 1)]
                lines += _cut(end, quarter)
                lines.append("(shortened: the HTML page has every plan)")
            return "\n".join(lines)

    def _repr_html_(self) -> str:
        from tilewright.report.markup import framed

        return framed(self.html())


def _cut(lines: list[str], most: int) -> list[str]:
    """Keeps the first line and the last ones."""
    return lines if len(lines) <= most else [lines[0], "...", *lines[2 - most :]]


class _Model(Protocol):
    def named_modules(self) -> Any: ...


@overload
def explain(operation: _Model, /, *args: Any, **kwargs: Any) -> ModelExplanation: ...
@overload
def explain(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation: ...
def explain(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The plan for `operation(*args, **kwargs)`, which is not run.

    `operation` is a function such as `tw.conv`, a layer, or a kernel of `tilewright.lang`. A
    `target=` need not be present on this machine. The result is an `Explanation`.

    A PyTorch model, by either route, is run, and gives a `ModelExplanation` of its kernels.
    """
    for class_, explainer in MODEL_EXPLAINERS.items():
        if isinstance(operation, class_):
            return explainer(operation, *args, **kwargs)
    with BUILD_LOCK:
        if own := getattr(operation, "_explanation", None):
            return own(args, kwargs)
        call = named_call("explain", operation, args, kwargs, to_run=False)
        machine = call.binding.machine
        recipe = call.dispatcher.families.serving_recipe(call.recipe, machine)
        title = getattr(operation, "__name__", type(operation).__name__)
        out, *further = map(call.binding.pointer, (OUT, *call.binding.further_results))
        subject = Subject.of(title, recipe.problem, out, *further)._replace(further_results=further)
        return Explanation(recipe, machine, subject)

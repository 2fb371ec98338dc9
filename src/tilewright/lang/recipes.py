"""A kernel's function run on some arguments, as a recipe that the runtime can cache and tune."""

from __future__ import annotations

import hashlib
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from tilewright.api.explain import Explanation, Subject
from tilewright.errors import KernelError, TilewrightError
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Var, variable
from tilewright.ir.kernel import Kernel
from tilewright.ir.types import F32, F64, Type
from tilewright.lang.carrying import Carrying
from tilewright.lang.elements import Elements, Setting
from tilewright.lang.record import RECORDING, Load, Loop, Multiply, Record, Store, Window
from tilewright.lang.sums import with_own_sums
from tilewright.lang.translation import tile_program
from tilewright.lang.values import numbered
from tilewright.lang.views import argument
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.formula import needs_float64
from tilewright.problems.operations import Fused, Problem
from tilewright.problems.stored import Stored
from tilewright.report.advice import unmet_demand
from tilewright.runtime.machines import Machine
from tilewright.runtime.recipes import Recipe
from tilewright.tensor.tile import Tile
from tilewright.tiles.lines import Line, Mistake, is_ours


def identifier(name: str) -> str:
    """Python's names may hold letters that C's may not."""
    return re.sub(r"[^A-Za-z0-9_]", lambda letter: f"u{ord(letter[0]):x}", name)


def windows_in(launch: Loop) -> Iterator[tuple[Window, Line]]:
    for statement in launch.walk():
        if isinstance(statement, Load | Store | Multiply):
            fields = vars(statement).values()
            yield from ((x, statement.line) for x in fields if isinstance(x, Window))


def _all_sizes(launch: Loop) -> tuple[Tile, dict[str, int]]:
    """Those of the tile's dimensions and its pipelines', and the extents that are settled."""
    sizes, pins = Tile(), dict[str, int]()
    for loop in (launch, *launch.all(Loop)):
        for what, old, new in (("size", sizes, loop.sizes), ("extent", pins, loop.pins)):
            if changed := [dim for dim in new if dim in old and old[dim] != new[dim]]:
                raise Mistake(loop.line, f"{changed[0]} has another {what} here than above")
        sizes, pins = sizes | loop.sizes, {**pins, **loop.pins}
    return sizes, pins


def _flops(loop: Loop) -> int:
    """Of its multiplies. Each works along the dimensions of its operands."""
    sizes = _all_sizes(loop)[0]
    return sum(2 * typical(sizes.only(x.a.dims | x.b.dims).elements) for x in loop.all(Multiply))


def _step(launch: Loop, setting: Setting) -> Fused:
    demanded = [(window, line) for window, line in windows_in(launch) if window.demand]

    def check(kernel: Kernel, caps: Capabilities) -> None:
        for window, line in demanded:
            if why := unmet_demand(window.demand or "", window.view, kernel, caps):
                raise Mistake(line, why)

    demands = frozenset(window.demand or "" for window, _ in demanded)
    program = partial(tile_program, with_own_sums(launch, setting.real), setting)
    return Fused(program, _all_sizes(launch)[1], launch.warps, demands, check)


@dataclass(frozen=True)
class KernelRecipe(Recipe):
    """`make` is the user's function. The arguments are its arrays, then a digest of its record."""

    launches: tuple[Loop, ...] = field(default=(), compare=False)
    setting: Setting = field(default=Setting("", {}, F32), compare=False)
    has_empty_loop: bool = field(default=False, compare=False)

    @cached_property
    def problem(self) -> Problem:
        steps = tuple(_step(launch, self.setting) for launch in self.launches)
        return Problem(steps, self.arrays, self.scalars, self.sizes)

    def explained(self, machine: Machine, written: Sequence[str]) -> Explanation:
        windows = {str(w): w for launch in self.launches for w, _ in windows_in(launch)}
        lines = [f"{self.setting.name}, written in tilewright.lang"]
        lines += [f"  {w}: {w.array.type} over {w.sizes}" for w in windows.values()]
        flops = sum(_flops(launch) for launch in self.launches)
        views = [window.view for window in windows.values()]
        outputs = {x.pointer for x in self.arguments[:-1] if x.name in written}
        subject = Subject(self.make.__name__, "\n".join(lines), views, flops, outputs)
        return Explanation(self, machine, subject)


def _run(function: Callable[..., object], arguments: Mapping[str, Any], record: Record) -> None:
    RECORDING.append(record)
    try:
        returned = function(**arguments)
    except TilewrightError as error:
        theirs = [(f, n) for f, n in traceback.walk_tb(error.__traceback__) if not is_ours(f)]
        if theirs:
            frame, number = theirs[-1]
            error.args = (Line(frame.f_code.co_filename, number).blamed(error),)
        raise
    finally:
        RECORDING.pop()
    if record.open_loops:
        cause = "this loop was left early, but Python must run its body to the end"
        raise Mistake(record.open_loops[-1].line, cause)
    if record.carried:
        raise record.carried
    if returned is not None:
        code = function.__code__
        cause = "a kernel returns nothing: it stores to an array that its caller gives"
        raise KernelError(Line(code.co_filename, code.co_firstlineno).blamed(cause))


class Scalar(NamedTuple):
    """A float argument. `type_name` is a NumPy scalar's, and is empty for a Python float."""

    name: str
    type_name: str


@dataclass(frozen=True)
class Recorder:
    """Runs a kernel's function. `written` and `booleans` name some of its arrays."""

    function: Callable[..., Any]
    written: frozenset[str]
    booleans: frozenset[str]
    caps: Capabilities

    def recipe(self, arguments: Mapping[str, Any], sizes: Sequence[Var] = ()) -> KernelRecipe:
        """Each argument is a `Stored` array, a `Scalar` or a constant.

        Bounds are checked only where there are no symbolic `sizes`.
        """
        record, given = Record(self.written, checks_bounds=not sizes), dict(arguments)
        arrays = [x for x in arguments.values() if isinstance(x, Stored)]
        scalars: dict[int, Scalar] = {}
        for name, value in arguments.items():
            if isinstance(value, Stored):
                given[name] = argument(value)
            elif isinstance(value, Scalar):
                scalars[number := record.new_number()] = value
                given[name] = numbered(number)
        _run(self.function, given, record)
        launches = tuple(x for x in record.launches if isinstance(x, Loop) and x.all(Store))
        real = F64 if any(array.type is F64 for array in arrays) else F32
        setting = self._setting(launches, scalars, real)
        spelled = (launches, scalars, sorted(self.booleans), setting.number_type)
        return KernelRecipe(
            self.function,
            (*arrays, hashlib.sha256(repr(spelled).encode()).hexdigest()),
            tuple(array.pointer for array in arrays),
            tuple(setting.scalars.values()),
            frozenset(),
            sizes=tuple(sizes),
            launches=launches,
            setting=setting,
            has_empty_loop=record.has_empty_loop,
        )

    def _setting(
        self, launches: Sequence[Loop], scalars: Mapping[int, Scalar], real: Type
    ) -> Setting:
        """Float arguments are passed as float32, unless that would lose something."""

        def passed_as(type_: Type) -> dict[int, Var]:
            return {number: variable(x.name, type_) for number, x in scalars.items()}

        widest = F64 if self.caps.has_float64 else real
        type_names = {number: x.type_name for number, x in scalars.items()}
        name = identifier(self.function.__name__)
        setting = Setting(name, passed_as(widest), real, widest, self.booleans, type_names)
        if not scalars or widest is real:
            return setting
        results = []
        for launch in launches:
            sizes, launch = _all_sizes(launch)[0], with_own_sums(launch, real)
            whole = Tile((dim, arith.as_index(n).high) for dim, n in sizes.items())
            results += Carrying(launch, Elements(launch, setting), whole).results
        is_wide = needs_float64(setting.scalars.values(), results)
        return setting if is_wide else replace(setting, scalars=passed_as(F32))

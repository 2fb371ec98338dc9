"""Reporting loaded indices that are out of range, or that would store an element twice.

Masks make a kernel safe, but silent. So a small program, written here in the language, goes over
its indices first, and sets one flag for each kind of mistake that it finds.

Equal indices are found with a workspace that has a cell for each place they could name. One launch
stores each index's own number to its cell, and the next reads it back: of two that share a cell,
one finds the other's number. So the workspace needs no clearing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import LoadedIndexError
from tilewright.ir import arith, values
from tilewright.ir.expr import FALSE, Expr, Index
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import S32, S64
from tilewright.lang import indices
from tilewright.lang.gathers import Gather, inside, split_gathered
from tilewright.lang.loops import tiles
from tilewright.lang.recipes import KernelRecipe, Recorder, windows_in
from tilewright.lang.record import Dimension, Loop, Store, Window, recording
from tilewright.lang.values import store
from tilewright.lang.views import Array, View
from tilewright.problems.stored import Stored, pointer_to
from tilewright.runtime.arrays import ALIGNMENT_BYTES, HOST
from tilewright.runtime.compiling import build
from tilewright.runtime.flags import Flags, MappedFlags, flags_to_wait_for
from tilewright.runtime.launching import Place, runner
from tilewright.runtime.machines import Machine, machine_for
from tilewright.runtime.stages import Extents
from tilewright.targets.compiled import Bound
from tilewright.targets.host_program import Workspace
from tilewright.tensor.loaded import index_in
from tilewright.tensor.tile import Tile, index_of

_ONCE = (Dimension("once", Tile(once=1)),)


@dataclass(frozen=True)
class _Check:
    """`message` is reported if `fails` holds anywhere. One of repeats has `cells` to fill first."""

    message: str
    fails: Expr
    dimensions: tuple[Dimension, ...]
    cells: Window | None = None


def _gathers(launches: Sequence[Loop]) -> list[Gather]:
    """Each after those that its own indices go through."""

    def within(window: Window) -> Iterator[Gather]:
        if isinstance(window, Gather):
            for index in window.indices:
                yield from (x for source in index._sources for x in within(source.window))
            yield window

    return [x for launch in launches for window, _ in windows_in(launch) for x in within(window)]


def index_arrays(launches: Sequence[Loop]) -> dict[str, Stored]:
    """The arrays that indices are loaded from, by name."""
    sources = (s for gather in _gathers(launches) for x in gather.indices for s in x._sources)
    return {source.window.array.name: source.window.array for source in sources}


def _range_checks(gather: Gather) -> Iterator[_Check]:
    for axis in gather.loaded_axes if gather.fill is None else ():
        index, name = gather.indices[axis], gather.array.name
        cause = f"{index} is out of range for axis {axis} of {name}"
        yield _Check(gather.line.blamed(cause), ~inside(gather, [axis]), index._dimensions)


def _number_of(dimensions: Sequence[Dimension]) -> Index:
    """Differs from each point of the dimensions to every other."""
    number: Index = 0
    for part, size in (item for dimension in dimensions for item in dimension.parts.items()):
        number = number * size + index_of(part)
    return number


def _repeat_checks(gather: Gather, name: str) -> Iterator[_Check]:
    places, _ = split_gathered(gather)
    stores_nothing = inside(gather, range(gather.array.rank)) is FALSE
    if places.sizes.elements == 1 or stores_nothing:
        return
    shape = places.array.shape
    strides = [arith.product(shape[axis + 1 :]) for axis in range(len(shape))]
    type_ = S32 if arith.as_index(places.sizes.elements).high <= S32.limits[1] else S64
    array = Stored.strided(name, pointer_to(name, ALIGNMENT_BYTES), type_, shape, strides)
    cells = replace(places, array=array, fill=0)
    is_lost = ~values.equal(index_in(cells.view), _number_of(cells.dimensions))
    message = gather.line.blamed(f"{gather} is stored to, but its indices name an element twice")
    yield _Check(message, inside(cells, range(len(shape))) & is_lost, cells.dimensions, cells)


def _checks(launches: Sequence[Loop]) -> list[_Check]:
    """Those of repeats come first."""
    stored = {x.window for launch in launches for x in launch.all(Store)}
    gathers = list(dict.fromkeys(_gathers(launches)))
    found = [
        check
        for number, gather in enumerate(x for x in gathers if x in stored)
        for check in _repeat_checks(gather, f"_cells{number}")
    ]
    found += [check for gather in gathers for check in _range_checks(gather)]
    return [check for check in dict.fromkeys(found) if check.fails is not FALSE]


def check_indices(checks: Sequence[_Check], flags: Array, **_: Array) -> None:
    """The program. The other keywords are its arrays, which the checks already hold."""
    record = recording()
    record.checks_bounds = False  # here, many lanes may store to one element
    for cells in (check.cells for check in checks if check.cells):
        numbers = indices.Index(_number_of(cells.dimensions), cells.dimensions)
        for tile in tiles(View(cells)):
            store(View(cells)[tile], numbers)
    by_dimensions: dict[tuple[Dimension, ...], list[View]] = {}
    for number, check in enumerate(checks):
        dimensions = check.dimensions or _ONCE
        where_failed = Window(
            flags._stored, (values.select(check.fails, number, -1),), dimensions, 0
        )
        by_dimensions.setdefault(dimensions, []).append(View(where_failed))
    for views in by_dimensions.values():
        for tile in tiles(views[0]):
            for view in views:
                store(view[tile], 1)
    record.carried = None  # the variables that were watched are those of the kernel's caller


def _checker(
    checks: Sequence[_Check],
    recipe: KernelRecipe,
    sizes: Mapping[str, int],
    extents: Extents,
    machine: Machine,
    place: Place,
) -> Callable[[Sequence[int], Flags], None]:
    """A function that launches the checks, given the addresses of the kernel's own arrays."""
    if place.device == HOST and not machine.native:  # an interpreter would refuse the races
        machine = machine_for("cpu", HOST, to_run=True)
    read = list(index_arrays(recipe.launches).values())
    flags = Stored.strided("_flags", pointer_to("_flags", S32.bytes), S32, (len(checks),), (1,))
    cells = [check.cells.array for check in checks if check.cells]
    arrays = {f"array{number}": x for number, x in enumerate([*read, *cells])}
    written = frozenset(array.name for array in (flags, *cells))
    recorder = Recorder(check_indices, written, frozenset(), machine.target.capabilities)
    own = recorder.recipe({"checks": checks, "flags": flags, **arrays}, recipe.sizes)
    known = {size: sizes[size.name] for size in recipe.sizes}
    size_bytes = {
        x.pointer.name: int(substitute(arith.product(x.shape), known)) * x.type.bytes
        for x in (flags, *cells)
    }
    all_extents = {**extents, **{name: (0, n) for name, n in size_bytes.items()}}
    launch = build(own, machine).main.bind(sizes, all_extents)
    workspaces = [
        Workspace(name=name, alignment_bytes=ALIGNMENT_BYTES, size_bytes=size_bytes[name])
        for name in (array.pointer.name for array in cells)
    ]
    allocate = place.workspace_allocator(workspaces, {})
    framework = place.framework if cells and place.device.kind == "cuda" else None
    run = runner(launch, place.stream, None, allocate, None, [], [], framework)
    used = [recipe.arrays.index(array.pointer) for array in read]
    return lambda addresses, flags: run([flags.address, *[addresses[i] for i in used]], [], None)


class Reports:
    """Adds the checks to one kernel's launches, and holds what CUDA calls have yet to report."""

    def __init__(self) -> None:
        self._mapped: dict[Hashable, tuple[Flags, Sequence[str]]] = {}

    def raise_pending(self) -> None:
        for flags, messages in list(self._mapped.values()):
            if raised := flags.take():
                raise LoadedIndexError(f"in an earlier call: {messages[raised[0]]}")

    def checking(
        self,
        launch: Bound,
        recipe: KernelRecipe,
        sizes: Mapping[str, int],
        extents: Extents,
        machine: Machine,
        place: Place,
    ) -> Bound:
        """`launch` itself, if the recipe has nothing to check. The caller holds the build lock."""
        if not (checks := _checks(recipe.launches)):
            return launch
        check = _checker(checks, recipe, sizes, extents, machine, place)
        messages = tuple(check.message for check in checks)

        def launch_and_raise(addresses: Sequence[int], numbers: Sequence[float], on: int) -> None:
            check(addresses, flags := flags_to_wait_for(len(checks), place.device))
            raised = flags.take()
            if not (raised and checks[raised[0]].cells):  # repeats would make it race
                launch(addresses, numbers, on)
            if raised:
                raise LoadedIndexError(messages[raised[0]])

        if place.device.kind != "cuda":
            return launch_and_raise
        if (key := (messages, place.device)) not in self._mapped:
            self._mapped[key] = MappedFlags(len(checks), place.device), messages
        mapped, _ = self._mapped[key]

        def raise_and_launch(addresses: Sequence[int], numbers: Sequence[float], on: int) -> None:
            self.raise_pending()
            check(addresses, mapped)
            launch(addresses, numbers, on)

        return raise_and_launch

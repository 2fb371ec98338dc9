"""A graph's launches, compiled and linked into one host program."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tilewright.graph.memory import shared_slots
from tilewright.graph.partition.launches import Buffer, Launch, Role
from tilewright.ir.expr import Expr, Var
from tilewright.runtime.arenas import Arena
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.compiling import build
from tilewright.runtime.folding import Constant, Folding, Step
from tilewright.runtime.launching import Place
from tilewright.runtime.linking import Address, Call, link
from tilewright.runtime.machines import machine_for
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.side_by_side import compile_side_by_side
from tilewright.runtime.stages import Build, Stage
from tilewright.runtime.tuning_file import labels_for
from tilewright.targets.host_program import Term, evaluate, pointer_names
from tilewright.targets.hosting import index_term

_REMEMBERED_SIZES = 1024
_TIMED_CALLS = 5
_PAGE_BYTES = 4096


def _leaves(value: Any) -> Iterator[object]:
    """The variables of the expressions in some nested tuples and dataclasses."""
    if isinstance(value, Expr):
        yield from value.free
    elif isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _leaves(getattr(value, field.name))


def _recipe(launch: Launch, sizes: Sequence[Var]) -> Recipe:
    used = {*_leaves(launch.arguments)} if sizes else ()
    fixed = (x.pointer for x in launch.arrays if x.buffer.role.is_fixed)
    return Recipe(
        launch.make,
        launch.arguments,
        tuple(x.pointer for x in launch.arrays),
        tuple(scalar for scalar, _ in launch.scalars),
        frozenset(fixed if launch.packs else ()),
        sizes=tuple(size for size in sizes if size in used),
    )


def compile_launches(
    launches: Sequence[Launch], sizes: Sequence[Var], place: Place, processes: int
) -> None:
    """Side by side, ahead of the plans that will have them."""
    compile_side_by_side((_recipe(x, sizes) for x in launches), place.device, processes)


def _centred(slot: Sequence[Buffer], sizes: dict[Buffer, Term]) -> Iterator[tuple[Buffer, int]]:
    """The bytes before each buffer that put it in the middle of its slot.

    Each half of the slot then stays with one half of the threads, whatever its buffer's size, and
    a store seldom has to take its line from the cache of a distant core.
    """
    known = {x: size for x in slot if isinstance(size := sizes[x], int)}
    most = max(known.values(), default=0)
    return ((x, (most - size) // (2 * _PAGE_BYTES) * _PAGE_BYTES) for x, size in known.items())


class Arguments(NamedTuple):
    """The buffers whose addresses a call gives, in order, and the sizes that it gives."""

    buffers: Sequence[Buffer]
    sizes: Sequence[Var]


class Outline:
    """What a plan launches and where its arrays lie, whether it is to be run or exported.

    The `calls` of its `steps` take the addresses of the arguments, then of the `constants`, which
    the steps that run `once` make, and then of the slots that temporaries share. A slot is as large
    as the largest of its `slot_sizes`.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        arguments: Arguments,
        build_of: Callable[[Recipe, bool], Build],
    ) -> None:
        """`build_of` is also told whether the launch is a constant's."""
        build_of = cache(build_of)
        self.sizes: dict[Buffer, Term] = {}
        self.once: list[Step] = []
        self.steps: list[Step] = []
        for launch in launches:
            recipe = _recipe(launch, arguments.sizes)
            *preparations, main = self._steps_of(
                launch, recipe, build_of(recipe, launch.is_constant)
            )
            self.once += preparations
            (self.once if launch.is_constant else self.steps).append(main)
        used: list[list[Buffer]] = []  # by the steps that may run at once
        for step in self.steps:
            used += [[]] * (not step.launch.is_beside)
            used[-1] += (buffer for buffer, _ in step.arrays if buffer)
        self.constants = list({x: None for each in used for x in each if x.role is Role.CONSTANT})
        slots = shared_slots([[x for x in each if x.role is Role.TEMPORARY] for each in used])
        self.slot_sizes = [
            [*{repr(self.sizes[x]): self.sizes[x] for x in s}.values()] for s in slots
        ]
        self.scalars = [number for step in self.steps for number in step.scalars]
        owners = [*([x] for x in (*arguments.buffers, *self.constants)), *slots]
        bases = {buffer: number for number, buffers in enumerate(owners) for buffer in buffers}
        margins = {x: n for slot in slots for x, n in _centred(slot, self.sizes)}
        self.calls = [*self._calls(bases, margins)]

    def _steps_of(self, launch: Launch, recipe: Recipe, built: Build) -> Iterator[Step]:
        known = {x.pointer.name: (x.buffer, index_term(x.offset_bytes)) for x in launch.arrays}
        for x in launch.arrays:
            self.sizes.setdefault(x.buffer, index_term(x.buffer.size_bytes))
        numbers = {scalar.name: number for scalar, number in launch.scalars}

        def step(stage: Stage, role: Role, identity: Hashable) -> Step:
            own = []
            for space in stage.host["workspaces"]:
                size = space["size_bytes"]
                typical = evaluate(size, {x.name: x.example or 1 for x in recipe.sizes})
                own.append(buffer := Buffer(role, typical))
                known[space["name"]], self.sizes[buffer] = (buffer, 0), size
            # Weights that have been packed are not read again, and need not even exist.
            kernels = stage.host["launches"]
            read = {name for x in kernels for name in x["parameters"]}
            read |= {each["pointer"] for x in kernels for each in x["tensor_maps"]}
            arrays = [known[x] if x in read else (None, 0) for x in pointer_names(stage.host)]
            written = own if role is Role.CONSTANT else launch.written
            scalars = [numbers[name] for name in stage.host["scalars"]]
            return Step(stage, arrays, scalars, written, identity, launch)

        for stage in built.preparations:
            yield step(stage, Role.CONSTANT, stage.digest)
        yield step(built.main, Role.TEMPORARY, recipe)

    def _calls(self, bases: dict[Buffer, int], margins: dict[Buffer, int]) -> Iterator[Call]:
        def address(x: Buffer, offset: Term) -> Address:
            start = ["+", margins[x], offset] if margins.get(x) else offset
            return Address(bases[x], start, self.sizes[x])

        scalars = 0
        for step in self.steps:
            addresses = [address(x, at) if x else Address(0, 0, 0) for x, at in step.arrays]
            own = range(scalars, scalars := scalars + len(step.scalars))
            sizes = {x: x for x in step.stage.host["sizes"]}
            yield Call(step.stage, sizes, addresses, own, step.launch.is_beside)


class Plan:
    """The caller of the constructor holds the build lock. Calls are safe from several threads."""

    def __init__(
        self,
        launches: Sequence[Launch],
        arguments: Arguments,
        place: Place,
        target: str | None = None,
    ) -> None:
        self._place, self._arguments, self._arena = place, arguments, Arena(place)
        machine = machine_for(target, place.device, to_run=True)
        outline = Outline(
            launches, arguments, lambda x, _: build(x, machine, labels_for(x, machine))
        )
        self.steps, self._scalars = outline.steps, outline.scalars
        self._constants, self._slot_sizes = outline.constants, outline.slot_sizes
        self._folding = Folding(outline.once, outline.sizes, place)
        self._linked = link(outline.calls, [x.name for x in arguments.sizes], machine)
        self.layout = lru_cache(_REMEMBERED_SIZES)(self._layout)

    def _layout(self, sizes: tuple[int, ...]) -> list[int] | None:
        """Where each slot starts in the arena, and where that ends. None if a kernel refuses."""
        named = {x.name: size for x, size in zip(self._arguments.sizes, sizes, strict=True)}
        if self._linked.refused(sizes):
            return None
        starts = [0]
        for terms in self._slot_sizes:
            starts.append(starts[-1] + Arena.padded(max(evaluate(x, named) for x in terms)))
        return starts

    def constants(
        self, addresses: Sequence[int], keys: Sequence[Hashable] | None
    ) -> list[Constant]:
        """Computes what follows from the frozen arguments, or finds that another plan has.

        An argument's key stands for its contents. With no keys, nothing is shared.
        """
        buffers = self._arguments.buffers
        given = dict(zip(buffers, addresses, strict=False))
        known = dict(zip(buffers, keys, strict=False)) if keys else None
        return self._folding.made(self._constants, given, known)

    def __call__(self, addresses: list[int], sizes: tuple[int, ...]) -> None:
        """The arguments' addresses, and then the constants'. It must have a `layout` for the
        sizes."""
        memory = self._add_slots(addresses, sizes)
        self._linked(addresses, sizes, self._scalars, self._arena.stream())
        del memory

    def seconds(self, addresses: list[int], sizes: tuple[int, ...]) -> list[float]:
        """The time of each of the `steps`. They run many times, so what they write is of no use."""
        memory = self._add_slots(addresses, sizes)
        count = _TIMED_CALLS if self._place.device == HOST else 1
        rounds = [self._linked.seconds(addresses, sizes, self._scalars) for _ in range(count)]
        del memory
        return [*map(statistics.median, zip(*rounds, strict=True))]

    def _add_slots(self, addresses: list[int], sizes: tuple[int, ...]) -> Array:
        """Returns the memory that has them."""
        starts = self.layout(sizes)
        assert starts
        memory, start = self._arena.of(starts[-1])
        addresses += [start + offset for offset in starts[:-1]]
        return memory

"""A graph's launches, compiled and linked into a host program, or one for each leg."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from types import MappingProxyType
from typing import Any, NamedTuple

from tilewright.graph.in_place import taken_places
from tilewright.graph.legs import legs_of
from tilewright.graph.memory import Life, Lifetimes, lifetimes
from tilewright.graph.partition.launches import Buffer, Launch, Role
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Var
from tilewright.runtime.arenas import Arena, allocate
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.compiling import build
from tilewright.runtime.folding import Constant, Folding, Step
from tilewright.runtime.launching import Place
from tilewright.runtime.linking import Address, Call, Linked, link
from tilewright.runtime.machines import machine_for
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.side_by_side import compile_side_by_side
from tilewright.runtime.stages import Build, Stage
from tilewright.runtime.temporaries import Slot, blocks_of
from tilewright.runtime.tuning_file import labels_for
from tilewright.targets.host_program import Term, evaluate, pointer_names
from tilewright.targets.hosting import index_term

_REMEMBERED_SIZES = 1024
_TIMED_CALLS = 5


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
        settled=launch.settled,
    )


def compile_launches(
    launches: Sequence[Launch], sizes: Sequence[Var], place: Place, processes: int
) -> None:
    """Side by side, ahead of the plans that will have them."""
    compile_side_by_side((_recipe(x, sizes) for x in launches), place.device, processes)


class Arguments(NamedTuple):
    """The buffers whose addresses a call gives, in order, and the sizes that it gives.

    The caller can allocate a `transient` result late, and free such an input early. Each has a key
    for its memory, which several inputs may share. With none, a plan has one leg.
    """

    buffers: Sequence[Buffer]
    sizes: Sequence[Var]
    transient: Mapping[Buffer, Hashable] = MappingProxyType({})


class Leg(NamedTuple):
    """Steps that one native call runs. The others are positions among the arguments."""

    steps: slice
    new: Sequence[int]  # results that no earlier leg uses
    spent: Sequence[int]  # transient inputs that the leg before was the last to use


def _lives(lives: Lifetimes, steps: int, transient: Mapping[Buffer, Hashable]) -> Iterator[Life]:
    inputs: dict[Hashable, Life] = {}
    for buffer, (first, last) in lives.items():
        size = typical(buffer.size_bytes)
        if buffer.role is Role.TEMPORARY:
            yield Life(first, last, size)
        elif buffer in transient and buffer.role is Role.RESULT:
            yield Life(first, steps, size)
        elif buffer in transient:
            other = inputs.get(key := transient[buffer], Life(-1, last, size))
            inputs[key] = Life(-1, max(last, other.last), max(size, other.size_bytes))
    yield from inputs.values()


def _legs(
    runs: Sequence[range], in_legs: Lifetimes, starts: Sequence[int], arguments: Arguments
) -> list[Leg]:
    """The `runs` count groups of steps. `starts` has each group's first step, and then the end."""
    new, spent = ([list[int]() for _ in range(len(runs) + 1)] for _ in range(2))
    for position, buffer in enumerate(arguments.buffers):
        first, last = in_legs.get(buffer, (0, -1))
        if buffer.role is Role.RESULT:
            new[first].append(position)
        elif buffer in arguments.transient:
            spent[last + 1].append(position)
    return [
        Leg(slice(starts[x.start], starts[x.stop]), new[n], spent[n]) for n, x in enumerate(runs)
    ]


class Outline:
    """What a plan launches and where its arrays lie, whether it is to be run or exported.

    The `calls` of its `steps` take the addresses of the arguments, then of the `constants`, which
    the steps that run `once` make, and then of the temporaries' `slots`, block after block.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        arguments: Arguments,
        build_of: Callable[[Recipe, bool], Build],
    ) -> None:
        """`build_of` is also told whether the launch is a constant's."""
        build_of = cache(build_of)
        self.taken = taken_places(launches)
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
        lives, runs = lifetimes(used), [range(len(used))]
        self.constants = [x for x in lives if x.role is Role.CONSTANT]
        if arguments.transient:
            runs = legs_of([*_lives(lives, len(used), arguments.transient)], len(used))
        leg_of = [number for number, run in enumerate(runs) for _ in run]
        in_legs = {x: (leg_of[first], leg_of[last]) for x, (first, last) in lives.items()}
        starts = [n for n, step in enumerate(self.steps) if not step.launch.is_beside]
        self.legs = _legs(runs, in_legs, [*starts, len(self.steps)], arguments)
        self.blocks = blocks_of(lives, in_legs, self.sizes)
        self.slots = [slot for block in self.blocks for slot in block.slots]
        self.scalars = [number for step in self.steps for number in step.scalars]
        owners = [*([x] for x in (*arguments.buffers, *self.constants))]
        owners += ([*slot.offsets] for slot in self.slots)
        bases = {buffer: number for number, buffers in enumerate(owners) for buffer in buffers}
        margins = {x: n for slot in self.slots for x, n in slot.offsets.items()}
        self.calls = [*self._calls(bases, margins)]

    def _steps_of(self, launch: Launch, recipe: Recipe, built: Build) -> Iterator[Step]:
        known: dict[str, tuple[Buffer, Term]] = {}
        for pointer, buffer, offset_bytes in launch.arrays:
            known[pointer.name] = self.taken.get(buffer, buffer), index_term(offset_bytes)
            self.sizes.setdefault(buffer, index_term(buffer.size_bytes))
        numbers = {scalar.name: number for scalar, number in launch.scalars}

        def step(stage: Stage, role: Role, identity: Hashable) -> Step:
            own = []
            for space in stage.host["workspaces"]:
                size = space["size_bytes"]
                example = evaluate(size, {x.name: x.example or 1 for x in recipe.sizes})
                own.append(buffer := Buffer(role, example))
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
            arrays = enumerate(step.arrays if step.launch.packs else ())
            packed = ((n, x) for n, (x, _) in arrays if x and x.role is Role.CONSTANT)
            found = ((n, evaluate(self.sizes[x], {})) for n, x in packed)
            weights = max(found, key=lambda x: x[1], default=None)
            yield Call(step.stage, sizes, addresses, own, step.launch.is_beside, weights)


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
        self.steps, self._scalars, self.legs = outline.steps, outline.scalars, outline.legs
        self._constants, self._blocks = outline.constants, outline.blocks
        self._used = {x for step in self.steps for x, _ in step.arrays}
        self._in_place = [any(x in outline.taken for x in y.launch.written) for y in self.steps]
        self._folding = Folding(outline.once, outline.sizes, place)
        names = [x.name for x in arguments.sizes]
        self._linked = [link(outline.calls[leg.steps], names, machine) for leg in self.legs]
        counts = (len(block.slots) for block in self._blocks)
        self._bases = [*accumulate(counts, initial=len(arguments.buffers) + len(self._constants))]
        self.layout = lru_cache(_REMEMBERED_SIZES)(self._layout)

    def _layout(self, sizes: tuple[int, ...]) -> list[list[int]] | None:
        """For each block, where its slots start, and where it ends. None if a kernel refuses."""
        named = {x.name: size for x, size in zip(self._arguments.sizes, sizes, strict=True)}
        if any(linked.refused(sizes) for linked in self._linked):
            return None

        def size_bytes(slot: Slot) -> int:
            return Arena.padded(max(evaluate(x, named) for x in slot.sizes))

        return [[*accumulate(map(size_bytes, x.slots), initial=0)] for x in self._blocks]

    def temporary_bytes(self, sizes: tuple[int, ...]) -> int:
        """The most that a call holds at once."""
        pairs = [*zip(self._blocks, self.layout(sizes) or (), strict=True)]
        return max(
            sum(starts[-1] for x, starts in pairs if x.first_leg <= leg <= x.last_leg)
            for leg in range(len(self.legs))
        )

    def reads(self, position: int) -> bool:
        """Whether a call uses that argument itself, and not only constants that follow from it."""
        return self._arguments.buffers[position] in self._used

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

    def __call__(
        self,
        addresses: list[int],
        sizes: tuple[int, ...],
        prepare: Callable[[Leg], None] | None = None,
    ) -> None:
        """The arguments' addresses, and then the constants'. It must have a `layout` for the sizes.

        `prepare` is called before each leg, and may fill in the addresses that are new to it.
        """
        for linked in self._in_turn(addresses, sizes, prepare):
            linked(addresses, sizes, self._scalars, self._arena.stream())

    def seconds(self, addresses: list[int], sizes: tuple[int, ...]) -> list[float]:
        """The time of each of the `steps`. They run many times, so what they write is of no use."""
        is_host, scalars = self._place.device == HOST, self._scalars
        times: list[float] = []
        for linked, leg in zip(self._in_turn(addresses, sizes, None), self.legs, strict=True):
            in_place = [n for n, x in enumerate(self._in_place[leg.steps]) if x and not is_host]
            count = _TIMED_CALLS if is_host else 1
            rounds = [linked.seconds(addresses, sizes, scalars, in_place) for _ in range(count)]
            times += map(statistics.median, zip(*rounds, strict=True))
        return times

    def _in_turn(
        self, addresses: list[int], sizes: tuple[int, ...], prepare: Callable[[Leg], None] | None
    ) -> Iterator[Linked]:
        """Each leg's host program, while its blocks are held and `addresses` has their slots."""
        layout, bases, held = self.layout(sizes), self._bases, dict[int, Array]()
        assert layout is not None
        addresses += [0] * (bases[-1] - bases[0])
        for number, leg in enumerate(self.legs):
            if prepare:
                prepare(leg)
            for n, block in enumerate(self._blocks):
                if block.first_leg == number:
                    *starts, end = layout[n]
                    is_own = block.last_leg == number
                    held[n], start = self._arena.of(end) if is_own else allocate(self._place, end)
                    addresses[bases[n] : bases[n + 1]] = [start + offset for offset in starts]
            yield self._linked[number]
            held = {n: x for n, x in held.items() if self._blocks[n].last_leg > number}

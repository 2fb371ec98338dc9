"""Many compiled programs as one host program, which a single call runs in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from tilewright.build_lock import BUILD_LOCK
from tilewright.runtime.machines import Machine
from tilewright.runtime.stages import NativeStage, Stage
from tilewright.targets.compiled import Code, Runner, Signature, Use, wall_seconds
from tilewright.targets.cpu.executing import Routines
from tilewright.targets.host_program import Term, evaluate, pointer_names
from tilewright.targets.routines import Assembler


class Address(NamedTuple):
    """`size_bytes` from there on belong to the array, for the targets that check or copy it."""

    base: int  # its position among the addresses that a call gives
    offset_bytes: Term
    size_bytes: Term


class Call(NamedTuple):
    """One use of a stage. All terms are in the sizes of the whole program."""

    stage: Stage
    sizes: Mapping[str, Term]
    addresses: Sequence[Address]  # in the order of `pointer_names`
    scalars: Sequence[int]  # positions among the scalars that a call gives
    is_beside: bool = False  # as a `Use` is
    weights: tuple[int, int] | None = None  # as a `Use` has


def link(calls: Sequence[Call], size_names: Sequence[str], machine: Machine) -> Linked:
    """The caller holds the build lock, and sees that no sizes are `refused` before a call."""
    return Linked(calls, size_names, machine)


class Linked:
    """A host program. All its methods are safe from several threads at once."""

    def __init__(self, calls: Sequence[Call], size_names: Sequence[str], machine: Machine) -> None:
        self._calls, self._machine = tuple(calls), machine
        self._scalars = 1 + max((x for call in calls for x in call.scalars), default=-1)
        self._bases = 1 + max((x.base for call in calls for x in call.addresses), default=-1)
        self._signature = Signature(tuple(size_names), self._scalars, self._bases)
        self._run = _runner(self._calls, self._signature, machine)

    def __call__(
        self, bases: Sequence[int], sizes: Sequence[int], scalars: Sequence[float], stream: int
    ) -> None:
        """There may be more bases and scalars than the calls use."""
        if len(bases) != self._bases or len(scalars) != self._scalars:
            bases, scalars = bases[: self._bases], scalars[: self._scalars]
        self._run(sizes, bases, scalars, stream)

    def refused(self, sizes: Sequence[int]) -> list[int]:
        """The positions of the calls whose stages have a requirement that these sizes break."""
        return self._requirements.refused(sizes)

    @cached_property
    def _requirements(self) -> _Requirements:
        return _Requirements(self._calls, self._signature.size_names)

    def seconds(
        self,
        bases: Sequence[int],
        sizes: Sequence[int],
        scalars: Sequence[float],
        in_place: Collection[int] = (),
    ) -> list[float]:
        """The time of each call, as they run in order.

        On a CPU each runs once, and a microsecond of its time is Python's. On a CUDA GPU each runs
        many times, so one that works in place leaves other values, perhaps NaNs that would slow a
        later call. After each position that is `in_place`, the calls so far therefore run again.
        """
        given = sizes, bases[: self._bases], scalars[: self._scalars]
        seconds = self._machine.native.seconds if self._machine.native else wall_seconds
        times = []
        for position, run in enumerate(self._singles):
            times.append(seconds(partial(run, *given)))
            for earlier in self._singles[: position + 1] if position in in_place else ():
                earlier(*given, 0)
        return times

    @cached_property
    def _singles(self) -> list[Runner]:
        with BUILD_LOCK:
            return [_runner([call], self._signature, self._machine) for call in self._calls]


def _launching(calls: Sequence[Call]) -> list[Call]:
    return [
        call if before.stage.host["launches"] else call._replace(is_beside=False)
        for before, call in zip([*calls[:1], *calls], calls, strict=False)
        if call.stage.host["launches"]
    ]


def uses_of(calls: Sequence[Call], code_of: Callable[[Stage], Code]) -> list[Use]:
    """Those of the calls that launch anything, for a target to link or to export."""
    return [
        Use(code_of(stage), sizes, [x[:2] for x in addresses], scalars, beside, weights)
        for stage, sizes, addresses, scalars, beside, weights in _launching(calls)
    ]


def _runner(calls: Sequence[Call], signature: Signature, machine: Machine) -> Runner:
    if machine.native:
        return machine.native.link(uses_of(calls, _loaded), signature)
    calls = _launching(calls)

    def run(
        sizes: Sequence[int], bases: Sequence[int], scalars: Sequence[float], stream: int
    ) -> None:
        named = dict(zip(signature.size_names, sizes, strict=True))
        for stage, own, addresses, positions, *_ in calls:
            pairs = zip(pointer_names(stage.host), addresses, strict=True)
            extents = {name: (0, evaluate(x.size_bytes, named)) for name, x in pairs}
            with BUILD_LOCK:
                bound = stage.bind({name: evaluate(x, named) for name, x in own.items()}, extents)
            starts = [bases[x.base] + evaluate(x.offset_bytes, named) for x in addresses]
            bound(starts, [scalars[position] for position in positions], stream)

    return run


def _loaded(stage: Stage) -> Code:
    assert isinstance(stage, NativeStage)
    return stage.executable.code


class _Requirements:
    """A routine that says which calls' requirements fail."""

    def __init__(self, calls: Sequence[Call], size_names: Sequence[str]) -> None:
        code = Assembler(len(size_names))
        given = dict(zip(size_names, code.sizes, strict=True))
        known: dict[tuple[object, ...], int] = {}
        self._failures = []
        for stage, own, *_ in calls:
            sizes = {name: code.term(own[name], given) for name in stage.host["sizes"]}
            if (key := (stage, *sizes.values())) not in known:
                facts = (code.term(fact, sizes) for fact in stage.host["requirements"])
                known[key] = code.combine("|", map(code.negate, facts))
            self._failures.append(known[key])
        code.stop_if(code.combine("|", self._failures), 1)
        self._routines = Routines(code, [code.take()])

    def refused(self, sizes: Sequence[int]) -> list[int]:
        routines, frame = self._routines, self._routines.take_frame()
        routines.fill(frame, 0, routines.addresses[0], 0, *sizes)
        failures = self._failures if routines.execute(frame) else ()
        found = [position for position, word in enumerate(failures) if frame[word]]
        routines.idle.append(frame)
        return found

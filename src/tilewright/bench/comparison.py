"""One suite entry beside its peer and the roofline, and the geometric means of many."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.bench.arrays import Array
from tilewright.bench.calls import Expectation, call_for
from tilewright.bench.devices import Cuda, OpenCl, device_for
from tilewright.bench.outcome import Outcome
from tilewright.bench.peers import QUANTISED, Peers, peers_for
from tilewright.bench.roofline import roofline_for
from tilewright.bench.runner import Attempt, attempt, tune_call
from tilewright.bench.second_peers import second_peer_named
from tilewright.bench.suite import Entry
from tilewright.bench.timing import pin_threads, time_side_by_side
from tilewright.errors import ArgumentError
from tilewright.problems.tasks import Direction, MemoryOrder, Task
from tilewright.runtime.machines import Untuned


class _Run(NamedTuple):
    layout: MemoryOrder
    is_tuned: bool


@dataclass(frozen=True)
class Comparison:
    """One problem in each layout. Where a layout is asked for, "best" is each side's better one."""

    entry: Entry
    floor_seconds: float
    peer: str | None
    ours: dict[str, Outcome]
    peer_seconds: dict[str, float]
    tuned: dict[str, Outcome] = field(default_factory=dict)  # `ours` are never tuned
    second_peer_seconds: dict[str, float] = field(default_factory=dict)
    has_roofline: bool = True  # a CPU's is for float32 alone

    def our_time(self, layout: str, tuned: bool = False) -> float | None:
        outcomes = self.tuned if tuned else self.ours
        times = {name: o.seconds for name, o in outcomes.items() if o.seconds is not None}
        return _time_in(layout, times)

    def peer_time(self, layout: str) -> float | None:
        return _time_in(layout, self.peer_seconds)

    def second_peer_time(self, layout: str) -> float | None:
        return _time_in(layout, self.second_peer_seconds)

    def second_speedup(self, layout: str) -> float | None:
        ours, theirs = self.our_time(layout), self.second_peer_time(layout)
        return theirs / ours if ours and theirs else None

    def speedup(self, layout: str, tuned: bool = False) -> float | None:
        """The peer's time over ours: above 1, we are faster."""
        ours, theirs = self.our_time(layout, tuned), self.peer_time(layout)
        return theirs / ours if ours and theirs else None

    def share_of_roofline(self, layout: str) -> float | None:
        """None where the floor is no bound, since it counts every product of a direct sum.

        Winograd's method does fewer, and so does a kernel that beats the floor by skipping padding.
        """
        ours = self.our_time(layout)
        schedule = next((o.schedule for o in self.ours.values() if o.seconds == ours), None)
        if not (ours and self.has_roofline) or "winograd" in (schedule or ""):
            return None
        return self.floor_seconds / ours if self.floor_seconds <= ours else None


@dataclass(frozen=True)
class Mean:
    """Geometric means over a family. The counts show whether any problem had to be left out."""

    family: str
    direction: Direction
    layout: str
    problems: int
    timed: int
    compared: int
    speedup: float | None
    share_of_roofline: float | None
    tuned_speedup: float | None
    gain_from_tuning: float | None  # the untuned time over the tuned
    second_speedup: float | None


class Benchmark:
    """Runs entries by the published method: bfloat16 on a GPU, and by default float32 on a CPU."""

    def __init__(
        self,
        target: str,
        layouts: Sequence[MemoryOrder],
        tunes: bool = False,
        *,
        types: str | None = None,
        packs: bool = True,
        also: str | None = None,
    ) -> None:
        self.target, self.layouts, self.tunes = target, layouts, tunes
        self.device = device_for(target)
        on_gpu = isinstance(self.device, Cuda | OpenCl)
        if on_gpu and types not in (None, "bf16"):
            raise ArgumentError(f"a GPU's peers and roofline are for bf16, not {types}")
        self.types = types or ("bf16" if on_gpu else "f32")
        self.second = None if also is None else second_peer_named(also, target, self.types, packs)
        self.threads = None if on_gpu else pin_threads()
        self.peers = peers_for(self.device, packs)
        self.roofline = roofline_for(self.device, self.types, target)

    def prepare(self, entries: Sequence[Entry]) -> None:
        if self.second:
            layouts = self._layouts_of(self.second)
            self.second.prepare([e.task(self.types, layout) for e in entries for layout in layouts])

    def compare(self, entry: Entry) -> Comparison:
        """Never raises for the entry's own trouble, so that every problem is reported."""
        task = entry.task(self.types)
        size_bytes = call_for(task).size_bytes
        try:
            outcomes, (theirs, seconds) = self._measure(entry, size_bytes)
        except Exception as error:
            outcomes = dict.fromkeys(self._runs, Outcome.from_exception(error))
            theirs, seconds = {}, {}
        ours, tuned = (
            {str(run.layout): each for run, each in outcomes.items() if run.is_tuned == is_tuned}
            for is_tuned in (False, True)
        )
        floor = self.roofline.floor_seconds(entry.case.flops, size_bytes)
        has_roofline = self.types == "f32" or isinstance(self.device, Cuda | OpenCl)
        return Comparison(
            entry, floor, self.peers.name(task), ours, theirs, tuned, seconds, has_roofline
        )

    @property
    def _runs(self) -> list[_Run]:
        kinds = (False, True) if self.tunes else (False,)
        return [_Run(layout, is_tuned) for layout in self.layouts for is_tuned in kinds]

    def _layouts_of(self, peers: Peers) -> Sequence[MemoryOrder]:
        return peers.layouts or self.layouts

    def _measure(
        self, entry: Entry, size_bytes: int
    ) -> tuple[dict[_Run, Outcome], tuple[dict[str, float], dict[str, float]]]:
        peers, task = self.peers, entry.task(self.types)
        entered = [
            (each, layout)
            for each in (peers, self.second)
            if each and each.name(task)
            for layout in self._layouts_of(each)
        ]
        calls = {
            layout: call_for(entry.task(self.types, layout))
            for layout in (*self.layouts, *(layout for _, layout in entered))
        }
        arrays = {layout: self.device.random_inputs(call) for layout, call in calls.items()}
        expectation = Expectation(calls[self.layouts[0]], arrays[self.layouts[0]])

        outcomes: dict[_Run, Outcome] = {}
        correct: dict[_Run, Attempt] = {}
        device, prepacked = self.device, peers.prepacks(task)
        for run in self._runs:
            call, inputs = calls[run.layout], arrays[run.layout]
            target = self.target if run.is_tuned else Untuned(self.target)
            try:
                if run.is_tuned:
                    tune_call(call, inputs, target, device, prepacked=prepacked, again=False)
                first = attempt(call, inputs, expectation, target, device, prepacked=prepacked)
            except Exception as error:
                outcomes[run] = Outcome.from_exception(error)
                continue
            outcomes[run] = first.outcome
            if first.outcome.status == "ok":
                correct[run] = first

        rivals = {
            (each, layout): each.contender(entry.task(self.types, layout), *arrays[layout])
            for each, layout in entered
            if each.takes_turns
        }
        contenders = [*(first.contender for first in correct.values()), *rivals.values()]
        timings = iter(time_side_by_side(contenders, device, size_bytes))
        for run, first in correct.items():
            outcomes[run] = first.timed(next(timings))
        timed = dict(zip(rivals, timings, strict=True))
        theirs: dict[Peers | None, dict[str, float]] = {peers: {}, self.second: {}}
        for each, layout in entered:
            if (timing := timed.get((each, layout))) is None:
                alone = each.contender(entry.task(self.types, layout), *arrays[layout])
                (timing,) = time_side_by_side([alone], device, size_bytes)
            _check_peer(each, task, timing.result, expectation)
            theirs[each][layout] = timing.seconds
        for rival, times in theirs.items():
            if rival and rival.layouts and times:
                theirs[rival] = dict.fromkeys(self.layouts, min(times.values()))
        return outcomes, (theirs[peers], theirs[self.second])


def _check_peer(peers: Peers, task: Task, result: Array, expectation: Expectation) -> None:
    # Peers do not promise our contract; this only shows that they were given the same problem.
    error = expectation.judge(peers.comparable(task, result)).error
    if error > (0.5 if task.types == QUANTISED else 0.1):  # without VNNI, oneDNN's sums saturate
        raise RuntimeError(f"{peers.name(task)} is off by {error:.2g} from float64")


def summarise(comparisons: Sequence[Comparison], layouts: Sequence[str]) -> list[Mean]:
    """No mean mixes directions."""
    directions: dict[Direction, list[Comparison]] = {}
    for comparison in comparisons:
        directions.setdefault(comparison.entry.direction, []).append(comparison)
    return [mean for members in directions.values() for mean in _family_means(members, layouts)]


def _family_means(comparisons: Sequence[Comparison], layouts: Sequence[str]) -> list[Mean]:
    """Means for each family and, if there are several, for all convolutions and for everything."""
    families: dict[str, list[Comparison]] = {}
    for comparison in comparisons:
        families.setdefault(comparison.entry.family, []).append(comparison)
    groups = list(families.items())
    convolutions = [c for c in comparisons if c.entry.case.op != "matmul"]
    if len({c.entry.family for c in convolutions}) > 1 and len(convolutions) < len(comparisons):
        groups.append(("convolutions", convolutions))
    if len(families) > 1:
        groups.append(("all", list(comparisons)))
    columns = [*layouts, "best"] if len(layouts) > 1 else layouts
    return [_mean(family, members, layout) for family, members in groups for layout in columns]


def _mean(family: str, members: Sequence[Comparison], layout: str) -> Mean:
    speedups = [value for c in members if (value := c.speedup(layout))]
    shares = [value for c in members if (value := c.share_of_roofline(layout))]
    tuned = [value for c in members if (value := c.speedup(layout, tuned=True))]
    times = [(c.our_time(layout), c.our_time(layout, tuned=True)) for c in members]
    gains = [before / after for before, after in times if before and after]
    seconds = [value for c in members if (value := c.second_speedup(layout))]
    samples = (speedups, shares, tuned, gains, seconds)
    means = (statistics.geometric_mean(values) if values else None for values in samples)
    direction, timed = members[0].entry.direction, sum(bool(before) for before, _ in times)
    return Mean(family, direction, layout, len(members), timed, len(speedups), *means)


def _time_in(layout: str, times: dict[str, float]) -> float | None:
    return min(times.values(), default=None) if layout == "best" else times.get(layout)

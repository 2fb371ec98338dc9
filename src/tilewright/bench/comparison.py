"""One suite entry beside its peer and the roofline, and the geometric means of many."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.bench.attention_check import AttentionExpectation
from tilewright.bench.calls import Expectation, call_for
from tilewright.bench.devices import Cuda, OpenCl, device_for
from tilewright.bench.outcome import Outcome
from tilewright.bench.peers import QUANTISED, Peers, peers_for
from tilewright.bench.precompiling import precompile
from tilewright.bench.roofline import roofline_for
from tilewright.bench.runner import Attempt, attempt, expectation_for, inputs_for, tune_call
from tilewright.bench.second_peers import second_peer_named
from tilewright.bench.suite import Entry
from tilewright.bench.timing import Timing, pin_threads, time_side_by_side
from tilewright.problems.tasks import Direction, MemoryOrder, Task
from tilewright.runtime.machines import Untuned
from tilewright.targets.cpu.cores import allowed_processors

_KernelTimes = dict[str, dict[str, float]]  # seconds, by layout and then by a peer's kernel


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
    has_roofline: bool = True  # a CPU's is for float32 alone, and a GPU's for 16 bits
    peer_kernel_seconds: _KernelTimes = field(default_factory=dict)

    def peer_in(self, layout: str) -> str | None:
        """The name of the peer's fastest kernel."""
        kernels = self.peer_kernel_seconds.get(layout, {})
        return min(kernels, key=kernels.__getitem__, default=self.peer)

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
    """Runs entries by the published method: by default, bfloat16 on a GPU and float32 on a CPU."""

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
        self._cores, self._schedules = len(allowed_processors()), dict[Task, str]()
        self.types = types or ("bf16" if on_gpu else "f32")
        self.second = None if also is None else second_peer_named(also, target, self.types, packs)
        self.threads = None if on_gpu else pin_threads()
        self.peers = peers_for(self.device, packs)
        self.roofline = roofline_for(self.device, "bf16" if on_gpu else self.types, target)
        self._has_roofline = self.types in (("bf16", "f16") if on_gpu else ("f32",))

    def prepare(self, entries: Sequence[Entry]) -> None:
        """Compiles side by side what is slow to compile."""
        attention = [entry for entry in entries if entry.case.op == "attention"]
        tasks = [entry.task(self.types, layout) for entry in attention for layout in self.layouts]
        self._schedules = precompile(tasks, self.target, self._cores)
        if self.second:
            layouts = self.second.layouts or self.layouts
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
        floor = self.roofline.floor_seconds(task.flops, size_bytes, entry.case.scores)
        times = _fastest(theirs), tuned, _fastest(seconds)
        peer = self.peers.name(task)
        return Comparison(entry, floor, peer, ours, *times, self._has_roofline, theirs)

    @property
    def _runs(self) -> list[_Run]:
        kinds = (False, True) if self.tunes else (False,)
        return [_Run(layout, is_tuned) for layout in self.layouts for is_tuned in kinds]

    def _own_layouts(self, peers: Peers, task: Task) -> Sequence[MemoryOrder]:
        """None for attention, whose inputs lie as the network left them."""
        return () if task.case.op == "attention" else peers.layouts

    def _measure(
        self, entry: Entry, size_bytes: int
    ) -> tuple[dict[_Run, Outcome], tuple[_KernelTimes, _KernelTimes]]:
        peers, task = self.peers, entry.task(self.types)
        entered = [
            (each, layout)
            for each in (peers, self.second)
            if each and each.name(task)
            for layout in self._own_layouts(each, task) or self.layouts
        ]
        tasks = {
            layout: entry.task(self.types, layout)
            for layout in (*self.layouts, *(layout for _, layout in entered))
        }
        calls, untuned = {layout: call_for(x) for layout, x in tasks.items()}, Untuned(self.target)
        arrays = {layout: inputs_for(x, untuned, self.device) for layout, x in tasks.items()}
        expectation = expectation_for(calls[self.layouts[0]], arrays[self.layouts[0]])

        outcomes: dict[_Run, Outcome] = {}
        correct: dict[_Run, Attempt] = {}
        device, prepacked = self.device, peers.prepacks(task)
        for run in self._runs:
            call, inputs = calls[run.layout], arrays[run.layout]
            target = self.target if run.is_tuned else untuned
            schedule = None if run.is_tuned else self._schedules.get(tasks[run.layout])
            try:
                if run.is_tuned:
                    tune_call(call, inputs, target, device, prepacked=prepacked, again=False)
                first = attempt(
                    call,
                    inputs,
                    expectation,
                    target,
                    device,
                    prepacked=prepacked,
                    schedule=schedule,
                )
            except Exception as error:
                outcomes[run] = Outcome.from_exception(error)
                continue
            outcomes[run] = first.outcome
            if first.outcome.status == "ok":
                correct[run] = first

        rivals = {
            (each, layout): each.contenders(tasks[layout], *arrays[layout])
            for each, layout in entered
            if each.takes_turns
        }
        contenders = [first.contender for first in correct.values()]
        contenders += [contender for kernels in rivals.values() for contender in kernels.values()]
        timings = iter(time_side_by_side(contenders, device, size_bytes))
        for run, first in correct.items():
            outcomes[run] = first.timed(next(timings))
        timed = {key: {name: next(timings) for name in kernels} for key, kernels in rivals.items()}
        theirs: dict[Peers | None, _KernelTimes] = {peers: {}, self.second: {}}
        for each, layout in entered:
            if (kernels := timed.get((each, layout))) is None:
                alone = each.contenders(tasks[layout], *arrays[layout])
                times = time_side_by_side([*alone.values()], device, size_bytes)
                kernels = dict(zip(alone, times, strict=True))
            if kernels:
                theirs[each][layout] = _checked_times(each, task, kernels, expectation)
        for rival, by_layout in theirs.items():
            if rival and self._own_layouts(rival, task) and by_layout:
                best = min(by_layout.values(), key=lambda each: min(each.values()))
                theirs[rival] = dict.fromkeys(self.layouts, best)
        if self.second and self.second.joins_the_first:
            for key, more in theirs[self.second].items():
                theirs[peers][key] = theirs[peers].get(key, {}) | more
        return outcomes, (theirs[peers], theirs[self.second])


def _checked_times(
    peers: Peers,
    task: Task,
    kernels: dict[str, Timing],
    expectation: Expectation | AttentionExpectation,
) -> dict[str, float]:
    """Peers do not promise our contract; this only shows that they were given the same problem.

    A kernel that is wrong is left out, unless that leaves none.
    """
    most = 0.5 if task.types == QUANTISED else 0.1  # without VNNI, oneDNN's sums saturate
    errors = {n: expectation.error(peers.comparable(task, x.result)) for n, x in kernels.items()}
    if (least := min(errors.values())) > most:
        raise RuntimeError(f"{peers.name(task)} is off by {least:.2g} from float64")
    return {name: timing.seconds for name, timing in kernels.items() if errors[name] <= most}


def _fastest(times: _KernelTimes) -> dict[str, float]:
    return {layout: min(kernels.values()) for layout, kernels in times.items()}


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
    convolutions = [c for c in comparisons if c.entry.case.op.startswith("conv")]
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

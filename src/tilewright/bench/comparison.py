"""One suite entry beside its peer and the roofline, and the geometric means of many."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.bench.arrays import Array
from tilewright.bench.calls import Expectation, call_for
from tilewright.bench.devices import Cuda, OpenCl, device_for
from tilewright.bench.outcome import Outcome
from tilewright.bench.peers import peers_for
from tilewright.bench.roofline import roofline_for
from tilewright.bench.runner import Attempt, attempt
from tilewright.bench.suite import Entry
from tilewright.bench.timing import pin_threads, time_side_by_side
from tilewright.problems.batch import MemoryOrder, Task
from tilewright.problems.descriptor import Case

_BOTH_LAYOUTS: tuple[MemoryOrder, ...] = ("first", "last")


@dataclass(frozen=True)
class Comparison:
    """One problem in each layout. Where a layout is asked for, "best" is each side's better one."""

    entry: Entry
    floor_seconds: float
    peer: str | None
    ours: dict[str, Outcome]
    peer_seconds: dict[str, float]

    def our_time(self, layout: str) -> float | None:
        times = {name: o.seconds for name, o in self.ours.items() if o.seconds is not None}
        return _time_in(layout, times)

    def peer_time(self, layout: str) -> float | None:
        return _time_in(layout, self.peer_seconds)

    def speedup(self, layout: str) -> float | None:
        """The peer's time over ours: above 1, we are faster."""
        ours, theirs = self.our_time(layout), self.peer_time(layout)
        return theirs / ours if ours and theirs else None

    def share_of_roofline(self, layout: str) -> float | None:
        ours = self.our_time(layout)
        return self.floor_seconds / ours if ours else None


@dataclass(frozen=True)
class Mean:
    """Geometric means over a family. The counts show whether any problem had to be left out."""

    family: str
    layout: str
    problems: int
    timed: int
    compared: int
    speedup: float | None
    share_of_roofline: float | None


class Benchmark:
    """Runs entries by the published method: bfloat16 on a GPU, float32 on a CPU."""

    def __init__(self, target: str, layouts: Sequence[MemoryOrder]) -> None:
        self.target, self.layouts = target, layouts
        self.device = device_for(target)
        on_gpu = isinstance(self.device, Cuda | OpenCl)
        self.threads = None if on_gpu else pin_threads()
        self.types = "bf16" if on_gpu else "f32"
        self.peers = peers_for(self.device)
        self.roofline = roofline_for(self.device, self.types)

    def compare(self, entry: Entry) -> Comparison:
        """Never raises for the entry's own trouble, so that every problem is reported."""
        case = entry.case
        size_bytes = call_for(Task(case, types=self.types)).size_bytes
        try:
            ours, theirs = self._measure(case, size_bytes)
        except Exception as error:
            ours, theirs = dict.fromkeys(self.layouts, Outcome.from_exception(error)), {}
        floor = self.roofline.floor_seconds(case.flops, size_bytes)
        return Comparison(entry, floor, self.peers.name(case), ours, theirs)

    def _measure(self, case: Case, size_bytes: int) -> tuple[dict[str, Outcome], dict[str, float]]:
        peers = self.peers
        peer_layouts = _BOTH_LAYOUTS if peers.always_in_better_layout else self.layouts
        calls = {
            layout: call_for(Task(case, types=self.types, layout=layout))
            for layout in (*self.layouts, *peer_layouts)
        }
        arrays = {layout: self.device.random_inputs(call) for layout, call in calls.items()}
        expectation = Expectation(calls[self.layouts[0]], arrays[self.layouts[0]])

        outcomes: dict[str, Outcome] = {}
        correct: dict[str, Attempt] = {}
        for layout in self.layouts:
            try:
                first = attempt(
                    calls[layout],
                    arrays[layout],
                    expectation,
                    self.target,
                    self.device,
                    prepacked=peers.prepacks(case),
                )
            except Exception as error:
                outcomes[layout] = Outcome.from_exception(error)
                continue
            outcomes[layout] = first.outcome
            if first.outcome.status == "ok":
                correct[layout] = first

        rivals = {
            layout: peers.contender(case, *arrays[layout])
            for layout in peer_layouts
            if peers.name(case)
        }
        contenders = [*(first.contender for first in correct.values()), *rivals.values()]
        timings = iter(time_side_by_side(contenders, self.device, size_bytes))
        for name, first in correct.items():
            outcomes[name] = first.timed(next(timings))
        theirs: dict[str, float] = {}
        for layout, timing in zip(rivals, timings, strict=True):
            self._check_peer(case, timing.result, expectation)
            theirs[layout] = timing.seconds
        if theirs and peers.always_in_better_layout:
            theirs = dict.fromkeys(self.layouts, min(theirs.values()))
        return outcomes, theirs

    def _check_peer(self, case: Case, result: Array, expectation: Expectation) -> None:
        # Peers do not promise our contract; this only shows that they were given the same problem.
        error = expectation.judge(self.peers.comparable(case, result)).error
        if error > 0.1:
            raise RuntimeError(f"{self.peers.name(case)} is off by {error:.2g} from float64")


def summarise(comparisons: Sequence[Comparison], layouts: Sequence[str]) -> list[Mean]:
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
    speedup, share = (statistics.geometric_mean(v) if v else None for v in (speedups, shares))
    return Mean(family, layout, len(members), len(shares), len(speedups), speedup, share)


def _time_in(layout: str, times: dict[str, float]) -> float | None:
    return min(times.values(), default=None) if layout == "best" else times.get(layout)

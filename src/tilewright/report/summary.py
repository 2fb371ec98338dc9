"""What a plan opens with: its main kernel, and the estimated time, occupancy and limit."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.estimate import typical
from tilewright.ir.kernel import Kernel
from tilewright.plan.capabilities import Capabilities
from tilewright.report.page import Work

_LIMITING_SHARE = 0.5  # of the estimate


def summary(
    main: Kernel, launched: Sequence[Kernel], clocks: float | None, work: Work, caps: Capabilities
) -> list[str]:
    """`clocks` is the cost model's estimate for all the `launched` kernels, where it has one."""
    bounds = {
        "compute": work.flops / work.flops_per_second,
        "memory": work.size_bytes / work.bytes_per_second,
    }
    limit = max(bounds, key=bounds.__getitem__)
    seconds = bounds[limit] if clocks is None else clocks / (caps.rates.clock_ghz * 1e9)
    time = f"{'at least ' * (clocks is None)}{_duration(seconds)} at {caps.rates.clock_ghz:.2g} GHz"
    if (others := len(launched) - 1) > 0:
        time += f", with {others} other kernel{'s' * (others > 1)}"
    if bounds[limit] < _LIMITING_SHARE * seconds:
        limit = "latency"
    peaks = ", ".join(f"{name} {_duration(bound)}" for name, bound in bounds.items())
    return [
        f"main kernel: {main.notes[0] if main.notes else main.name}",
        f"estimated time: {time}",
        f"occupancy: {_occupancy(main, caps)}",
        f"limit: {limit} (at peak rates: {peaks})",
    ]


def _duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{round(float(f'{value:.2g}'), 2):g} {unit}"


def _occupancy(kernel: Kernel, caps: Capabilities) -> str:
    groups, processors = max(1, typical(kernel.groups)), caps.rates.processors
    waves, busy = -(-groups // processors), min(groups, processors)
    if caps.stages_in_cache:
        return f"{groups / (waves * processors):.0%} ({groups} groups for {processors} threads)"
    # Registers may allow fewer, which only the target's own compiler knows.
    room_bytes = max(caps.staging_bytes, caps.rates.near_cache_bytes * 7 // 8)
    by_staging = room_bytes // max(1, kernel.staging_bytes)
    resident = max(1, min(waves, by_staging, caps.processor_subgroups // kernel.subgroups))
    subgroups = min(groups, resident * processors) * kernel.subgroups
    return (
        f"up to {max(0.01, subgroups / (processors * caps.processor_subgroups)):.0%} "
        f"({resident * kernel.subgroups} of {caps.processor_subgroups} subgroups "
        f"on {busy} of {processors} processors)"
    )

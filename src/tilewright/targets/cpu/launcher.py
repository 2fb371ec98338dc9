"""A host program on the CPU: it fills in each kernel's arguments, and has one team run them all."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

from tilewright.build_lock import BUILD_LOCK
from tilewright.targets.compiled import Runner, Signature, Use
from tilewright.targets.cpu import dealing, host, native
from tilewright.targets.cpu.executing import Routines
from tilewright.targets.cpu.threads import packed_team
from tilewright.targets.launches import Placed, place
from tilewright.targets.routines import CONTEXT, Assembler, Word

_FEWEST_FETCHED_BYTES = 48 * 1024


def entry_name(kernel_name: str, position: int) -> str:
    """What a program's kernel is called in its object file."""
    return f"kernel{position}_{re.sub('[^A-Za-z0-9_]', '_', kernel_name)}"


@cache
def _dealing() -> native.Library:
    with BUILD_LOCK:
        return native.resident(dealing.source(host.architecture()) + dealing.SEVERAL_SOURCE)


def _dealing_address(name: str) -> int:
    return _dealing().address(name)


def _task(code: Assembler, together: Sequence[Placed], later: Placed | None = None) -> list[Word]:
    """Several small launches become the groups of one, so that each is one thread's."""
    if together[1:]:
        function, steps = code.resolved(dealing.SEVERAL, _dealing_address), dealing.SEVERAL_STEPS
        arguments = [word for each in together for word in _task(code, [each])]
        groups = code.constant(len(together))
    else:
        (each,) = together
        function, steps = each.function, dealing.steps_per_group(each.launch)
        arguments, groups = each.parameters(), each.groups
    block = code.address_of(code.block(arguments))
    return [code.constant(function), block, groups, code.constant(steps), *_ahead(code, later)]


def _ahead(code: Assembler, later: Placed | None) -> list[Word]:
    if not (later and later.weights):
        return [*map(code.constant, (0, 0, 1, 1))]
    (address, size_bytes), (sweeps, panels) = later.weights, later.launch["weight_sweeps"]
    return [address, *map(code.constant, (size_bytes // panels, sweeps, panels))]


def _later_weights(runs: Sequence[Sequence[Placed]]) -> list[Placed | None]:
    """For each run, the next launch after it whose weights are worth prefetching."""
    found: list[Placed | None] = [None]
    for first, *_ in reversed(runs):
        is_large = first.weights and first.weights[1] >= _FEWEST_FETCHED_BYTES
        found.append(first if is_large else found[-1])
    return found[-2::-1]


def assemble(
    uses: Sequence[Use], signature: Signature, is_exported: bool = False
) -> tuple[Assembler, list[Placed]]:
    """The action that runs them all, with a `dealing.Team` as the context."""
    code, placed = place(uses, signature, is_exported)
    runs: list[list[Placed]] = []
    for each in placed:
        runs += [[]] * (not each.is_beside)
        runs[-1].append(each)
    pairs = zip(runs, _later_weights(runs), strict=True)
    tasks = code.block([word for pair in pairs for word in _task(code, *pair)])
    entry = code.resolved(dealing.ENTRY, _dealing_address)
    code.call(entry, CONTEXT, code.address_of(tasks), code.constant(len(runs)))
    return code, placed


def link(uses: Sequence[Use], signature: Signature) -> Runner:
    code, placed = assemble(uses, signature)
    may_share = any(dealing.may_need_team(x.launch, code.known(x.groups)) for x in placed)
    staging_bytes = max((x.launch["staging_bytes"] for x in placed), default=0)
    routines = Routines(code, [code.take()], owner=[use.code for use in uses])
    (routine,), fill, execute = routines.addresses, routines.fill, routines.execute
    idle = routines.idle

    def run(
        sizes: Sequence[int], bases: Sequence[int], scalars: Sequence[float], stream: int
    ) -> None:
        team = packed_team(may_share, staging_bytes)
        try:  # `take_frame`, whose call would show in the time of a tiny layer
            frame = idle.pop()
        except IndexError:
            frame = routines.take_frame()
        fill(frame, 0, routine, team.address, *sizes, *scalars, *bases)
        execute(frame)
        idle.append(frame)

    return run

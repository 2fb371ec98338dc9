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
from tilewright.targets.launches import place
from tilewright.targets.routines import CONTEXT


def entry_name(kernel_name: str, position: int) -> str:
    """What a program's kernel is called in its object file."""
    return f"kernel{position}_{re.sub('[^A-Za-z0-9_]', '_', kernel_name)}"


@cache
def _run_kernels() -> int:
    with BUILD_LOCK:
        return native.resident(dealing.source(host.architecture())).address(dealing.ENTRY)


def link(uses: Sequence[Use], signature: Signature) -> Runner:
    code, placed = place(uses, signature)
    tasks = []
    for each in placed:
        arguments = code.address_of(code.block(each.parameters()))
        steps = code.constant(dealing.steps_per_group(each.launch))
        tasks += [code.constant(each.function), arguments, each.groups, steps]
    code.call(
        _run_kernels(), CONTEXT, code.address_of(code.block(tasks)), code.constant(len(placed))
    )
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

"""Which processors this process may use, and how much of their time."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from tilewright.targets.cpu import openmp
from tilewright.targets.cpu.host import PROCESSORS, read_setting


def allowed_processors() -> set[int]:
    """The affinity mask, as it was before OpenMP bound this thread to one of its places."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    mask = os.sched_getaffinity(0)
    return mask if len(mask) == os.cpu_count() else mask | openmp.bound_processors()


def unbind() -> None:
    """Lets the calling thread run on every allowed processor."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, allowed_processors())


@contextmanager
def unbound() -> Iterator[None]:
    """For starting threads and processes, which inherit the calling thread's mask."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    unbind()
    try:
        yield
    finally:
        if own:
            os.sched_setaffinity(0, own)


def _cpu_cgroups(process: Path) -> Iterator[Path]:
    """The folders of the process's control group and its ancestors, under cgroup v1 or v2."""
    groups = {}
    for line in read_setting(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_setting(process / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if group := groups.get(filesystem.partition(" ")[0]):
            root, mount_point = mount.split()[3:5]
            # A container may be shown only its own group, under another name.
            is_inside = group.is_relative_to(root) and ".." not in group.parts
            below = group.relative_to(root) if is_inside else PurePosixPath()
            yield from (Path(mount_point, level) for level in (below, *below.parents))


def quota_cores(process: Path = Path("/proc/self")) -> float:
    """The tightest limit on processor time, in cores. It is infinite if there is none."""
    limits = [math.inf]
    for folder in _cpu_cgroups(process):
        setting = read_setting(folder / "cpu.max").split()
        setting = setting or [read_setting(folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if all(map(str.isdigit, setting)):
            limits.append(int(setting[0]) / int(setting[1]))
    return min(limits)


def usable_cores() -> int:
    """Within the quota. Hardware threads of one core share its FMA units, so they count once."""
    cores = {
        read_setting(PROCESSORS / f"cpu{number}/topology/thread_siblings_list") or number
        for number in openmp.team_processors() or allowed_processors()
    }
    return math.ceil(min(len(cores), quota_cores()))

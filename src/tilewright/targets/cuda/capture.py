"""Ties the lifetime of Python objects to the CUDA graph that a stream is capturing.

A graph records addresses, and uses them at every replay, long after the call has returned. So the
graph is given a CUDA user object, which its executables inherit, and whose destructor the driver
runs when the last of them is destroyed and idle. That happens on a driver thread, which must
neither call CUDA nor wait for the GIL. The destructor is therefore CPython's C function that
releases a lock, and a thread of ours that sleeps on that lock then drops the objects.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tilewright.targets import locks
from tilewright.targets.cuda.driver import checked, cuda


@dataclass
class Capture:
    """What one graph keeps alive."""

    held: dict[int, object] = field(default_factory=dict)
    # By framework's name: whether its allocator already reserves new memory for this graph.
    reserves: dict[str, bool] = field(default_factory=dict)

    def keep(self, owner: object) -> None:
        self.held[id(owner)] = owner


_CAPTURES: dict[int, Capture] = {}  # by the driver's number, which is never reused
_REGISTERING = threading.Lock()


def capture_query() -> Callable[[int], tuple[Any, Any]]:
    """The driver's own function, for a launch to call: `query(stream)[1]` is true in a capture."""
    query: Callable[[int], tuple[Any, Any]] = cuda().cuStreamIsCapturing
    return query


def capture_on(stream: int) -> Capture | None:
    """The capture that is under way on a stream, if any. The default stream, 0, has none."""
    driver = cuda()
    if not driver.cuStreamIsCapturing(stream)[1]:
        return None
    error, status, number, graph, *_ = driver.cuStreamGetCaptureInfo(stream)
    if error or status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return None  # an invalidated capture makes no graph
    with _REGISTERING:
        if int(number) not in _CAPTURES:
            _register(int(number), graph)
        return _CAPTURES[int(number)]


def _register(number: int, graph: Any) -> None:
    driver, lock = cuda(), locks.new_held_lock()
    destructor = driver.CUhostFn(locks.python_address("PyThread_release_lock"))
    asynchronous = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    token = checked(driver.cuUserObjectCreate(lock, destructor, 1, asynchronous))
    moved = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    checked(driver.cuGraphRetainUserObject(graph, token, 1, moved))
    _CAPTURES[number] = Capture()
    threading.Thread(target=_outlive, args=(number, lock), name="tilewright", daemon=True).start()


def _outlive(number: int, lock: int) -> None:
    locks.wait_and_free(lock)
    # In any other mode, freeing memory here would invalidate another thread's capture.
    driver = cuda()
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    driver.cuThreadExchangeStreamCaptureMode(relaxed)
    del _CAPTURES[number]

"""Keeps the memory that a captured CUDA graph uses valid for as long as it can be replayed."""

from __future__ import annotations

from tilewright.runtime.arrays import Array
from tilewright.runtime.frameworks.base import Framework
from tilewright.targets.cuda.capture import capture_on


def keep_for_graph(stream: int, owner: object) -> None:
    """If the CUDA stream is capturing, `owner` lives until the graph and its executables have gone.

    It is for memory that was allocated before the capture. It must not refer to the graph, or
    neither would ever be freed.
    """
    if stream and (capture := capture_on(stream)):
        capture.keep(owner)


def keep_new_for_graph(
    stream: int, framework: Framework, arrays: tuple[Array | None, ...], owner: object = None
) -> None:
    """`keep_for_graph`, also for arrays that were allocated just now.

    An allocator that knows of the capture is left to reuse those within the graph.
    """
    if not (stream and (capture := capture_on(stream))):
        return
    capture.keep(owner)
    for array in (x for x in arrays if x is not None and 0 not in x.shape):
        if framework.name not in capture.reserves:
            capture.reserves[framework.name] = framework.is_reserved_for_graph(array)
        if not capture.reserves[framework.name]:
            capture.keep(array)

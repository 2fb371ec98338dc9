"""The report of who ran each product of one call: convolutions, matmuls, attention and the like.

Our kernels and graphs announce themselves, and a dispatch mode sees what reaches PyTorch's own
kernels. So the report says what happened, and not what was meant to.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import traceback
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.errors import ArgumentTypeError
from tilewright.torch import call_stack
from tilewright.torch.work import work_of

TAKEN, FUSED, LEFT = "taken", "fused", "left"
WHY_LEFT = "tilewright_why_left"  # the key of a traced node's annotation

_UNSEEN = "it is called outside the layers and graphs that tilewright runs"


@dataclass(frozen=True)
class Entry:
    """`detail` lists what was fused, or says why the operation was left or not fused.

    `flops` is 0 for an operator whose work is not known.
    """

    layer: str
    operation: str
    status: str
    detail: str
    flops: int


@dataclass(frozen=True)
class Report:
    """Print it, or read its `entries` and its `share`."""

    entries: tuple[Entry, ...]

    @property
    def share(self) -> float:
        """The fraction of the counted FLOPs that ran in tilewright's kernels."""
        ours = sum(entry.flops for entry in self.entries if entry.status != LEFT)
        return ours / (sum(entry.flops for entry in self.entries) or 1)

    def __repr__(self) -> str:
        rows = [("layer", "operation", "MFLOP", "status", "detail")]
        rows += [
            (e.layer or "-", e.operation, f"{e.flops / 1e6:.1f}", e.status, e.detail)
            for e in self.entries
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        counts = Counter(entry.status for entry in self.entries)
        summary = ", ".join(f"{counts[status]} {status}" for status in (FUSED, TAKEN, LEFT))
        summary += f": {self.share:.1%} of the FLOPs ran in tilewright"
        if unknown := sorted({e.operation for e in self.entries if not e.flops}):
            summary += f", not counting {', '.join(unknown)}"
        return "\n".join([*lines, summary])


@dataclass(frozen=True)
class Scope:
    layer: str | None = None  # by default, the one whose code is running
    why_unfused: str = ""
    why_left: str = ""
    is_announced: bool = False


class _Recording(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.scope = Scope()
        self.flops: Counter[Entry] = Counter()
        self.outside: dict[Any, None] = {}  # every operator that ran in no graph of ours

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, entry: Entry) -> None:
        self.flops[replace(entry, flops=0)] += entry.flops or 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.scope.is_announced:
            return op(*args, **kwargs)
        result = NotImplemented
        if op.namespace == "aten" and not any(getattr(x, "is_nested", False) for x in args):
            with self:  # inference mode does not take `linear` and the like apart
                result = op.decompose(*args, **kwargs)
        if result is NotImplemented:
            result, self.outside[op] = op(*args, **kwargs), None
            for operation, flops, reason in work_of(op, args, result):
                detail = self.scope.why_left or reason or call_stack.why_uncaptured() or _UNSEEN
                self.add(Entry(current_layer(), operation, LEFT, detail, flops))
        return result


RECORDINGS: list[_Recording] = []  # not per thread, as a GPU's backward pass has its own


@contextlib.contextmanager
def scope(**changes: Any) -> Iterator[None]:
    before = [(recording, recording.scope) for recording in RECORDINGS]
    for recording, outer in before:
        recording.scope = replace(outer, **changes)
    try:
        yield
    finally:
        for recording, outer in before:
            recording.scope = outer


def current_layer() -> str:
    layer = RECORDINGS[-1].scope.layer if RECORDINGS else ""
    return call_stack.running_layer() if layer is None else layer


def announce_kernel(operation: str, flops: int) -> None:
    for recording in RECORDINGS:
        if reason := recording.scope.why_unfused:
            reason = f"not fused: {call_stack.why_uncaptured() or reason}"
        recording.add(Entry(current_layer(), operation, TAKEN, reason, flops))


def with_plain_flops(entries: Iterable[Entry]) -> list[Entry]:
    """With SymPy's expressions for symbolic counts, which outlive their tracer."""
    return [
        replace(x, flops=x.flops.node.expr) if isinstance(x.flops, torch.SymInt) else x
        for x in entries
    ]


def announce(entries: Iterable[Entry], sizes: Mapping[Any, int]) -> None:
    """That a graph does their work, at these values of its symbols."""
    outer = current_layer()
    for entry in with_plain_flops(entries):
        flops: Any = entry.flops
        if not isinstance(flops, int | None):
            flops = int(known) if (known := flops.subs(sizes)).is_number else 0
        layer = ".".join(filter(None, (outer, entry.layer)))
        for recording in RECORDINGS:
            recording.add(replace(entry, layer=layer, flops=flops or 0))


def leave(reason: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Calls one of PyTorch's functions in place of ours."""
    if torch.compiler.is_dynamo_compiling():
        return function(*args)
    if traceback.has_preserved_node_meta():  # a graph is being traced
        with traceback.annotate({WHY_LEFT: reason}):
            return function(*args)
    if not RECORDINGS:
        return function(*args)
    with scope(why_left=reason):
        return function(*args)


def report(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls `model(*args, **kwargs)`, and lists each product that ran, with its FLOPs.

    An entry is `taken` by a tilewright kernel, `fused` with what follows it, or `left` to PyTorch,
    with the reason. `model` may be any callable, such as a whole training step.
    """
    if not callable(model):
        raise ArgumentTypeError(f"model must be a module or a function, not {type(model).__name__}")
    RECORDINGS.append(recording := _Recording())
    try:
        with recording:
            model(*args, **kwargs)
    finally:
        RECORDINGS.remove(recording)
    return Report(tuple(replace(entry, flops=flops) for entry, flops in recording.flops.items()))

"""The report of who ran each convolution and matmul of one call.

Our kernels and graphs announce themselves, and a dispatch mode sees what reaches PyTorch's own
kernels. So the report says what happened, and not what was meant to.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.errors import ArgumentTypeError
from tilewright.torch import products

TAKEN, FUSED, LEFT = "taken", "fused", "left"

_UNSEEN = "it is called outside the layers and graphs that tilewright runs"


@dataclass(frozen=True)
class Entry:
    """`detail` lists what was fused, or says why the operation was left or not fused."""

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
        return "\n".join([*lines, f"{summary}: {self.share:.1%} of the FLOPs ran in tilewright"])


@dataclass(frozen=True)
class Scope:
    layer: str = ""
    why_unfused: str = ""
    why_left: str = _UNSEEN
    is_announced: bool = False


class _Recording(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.scope = Scope()
        self.flops: Counter[Entry] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, entry: Entry) -> None:
        self.flops[replace(entry, flops=0)] += entry.flops

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.scope.is_announced or getattr(op, "namespace", None) != "aten":
            return op(*args, **kwargs)
        with self:  # inference mode does not take `linear` and the like apart
            result = op.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = op(*args, **kwargs)
            for operation, flops, reason in products.work_of(op, args):
                detail = reason or self.scope.why_left
                self.add(Entry(self.scope.layer, operation, LEFT, detail, flops))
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
    return RECORDINGS[-1].scope.layer if RECORDINGS else ""


def announce_kernel(operation: str, flops: int) -> None:
    for recording in RECORDINGS:
        recording.add(
            Entry(recording.scope.layer, operation, TAKEN, recording.scope.why_unfused, flops)
        )


def announcing(run: Callable[..., Any], entries: Iterable[Entry]) -> Callable[..., Any]:
    """`run`, which is a graph that does the work of `entries`."""

    def announced(*args: Any) -> Any:
        if not RECORDINGS:
            return run(*args)
        for recording in RECORDINGS:
            for entry in entries:
                recording.add(entry)
        with scope(is_announced=True):
            return run(*args)

    return announced


def leave(reason: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Calls one of PyTorch's functions in place of ours."""
    if torch.compiler.is_compiling() or not RECORDINGS:
        return function(*args)
    with scope(why_left=reason):
        return function(*args)


def report(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls `model(*args, **kwargs)`, and lists each convolution and matmul that ran.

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

"""Finding what Python carries from one turn of a loop to the next, which a kernel cannot.

One run of a loop's body stands for every turn. That is wrong if the body leaves something for the
next turn, as `best = tw.maximum(best, x)` and `count += 1` do. So the body is run again, and
must record the same statements and leave the same data in its variables.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tilewright.api.tracing import Value, trace
from tilewright.errors import KernelError
from tilewright.lang.record import Loop, Statement, Term, recording
from tilewright.lang.values import Accumulator
from tilewright.lang.views import Array, Tile, View
from tilewright.tiles.lines import Mistake, is_ours

_DEEPEST, _MOST_ITEMS = 3, 32
_TRACED = (Value, Accumulator, View, Array, Tile)


def _user_frames() -> list[FrameType]:
    """From the loop's own out to the kernel's function."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frames and is_ours(frame)):
        frames += [] if is_ours(frame) else [frame]
        frame = frame.f_back
    return frames


def _variables(frames: list[FrameType]) -> dict[tuple[int, str], Any]:
    found: dict[tuple[int, str], Any] = {}
    for depth, frame in enumerate(frames):
        named = {n: frame.f_globals[n] for n in frame.f_code.co_names if n in frame.f_globals}
        found |= {(depth, name): x for name, x in (named | dict(frame.f_locals)).items()}
    return found


def _data_in(value: Any, traced: Callable[[object], object] = type, depth: int = 0) -> object:
    """A copy to compare. The language's objects are new in each run, so `traced` names them."""
    if isinstance(value, _TRACED):
        return traced(value)
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    if depth == _DEEPEST or isinstance(value, ModuleType | FunctionType | type):
        return None
    held = value if isinstance(value, list | tuple | set | dict) else getattr(value, "__dict__", ())
    items = itertools.islice(held.values() if isinstance(held, dict) else held, _MOST_ITEMS)
    return len(held), [_data_in(x, traced, depth + 1) for x in items]


def _is_live(value: object) -> bool:
    """Whether the coming loop could use it: whether no loop that made it has ended."""
    record = recording()
    try:
        match value:
            case Value():
                for number in Term(trace(lambda _: value, 0)[0], (), frozenset()).inputs:
                    record.dims_of(number)
            case Accumulator():
                record.dims_of(value._number)
            case View():
                value._uncut()
            case Tile():
                return value._loop in record.open_loops
            case list() | tuple():
                return all(_is_live(x) for x in value if isinstance(x, _TRACED))
    except KernelError:
        return False
    return True


def _narrows(old: object, new: object) -> bool:
    """Whether a name went from an array or a view to a part of it, or to what was loaded."""
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) > 0 and all(map(_narrows, old, new))
    if isinstance(old, View) and isinstance(new, View):
        return new._window is old._window and len(new._loops) > len(old._loops)
    if isinstance(old, Array) and isinstance(new, View):
        return new._window.array is old._stored
    return isinstance(old, Array | View) and isinstance(new, Value)


def _spelled(part: object, renumber: Callable[[int], int]) -> object:
    if isinstance(part, Term):
        steps = [
            (name, renumber(rest[0])) if name == "input" else (name, *rest)
            for name, *rest in part.formula
        ]
        return steps, repr(part.numbers)
    if isinstance(part, Statement):
        return type(part), [
            renumber(x) if name in ("number", "accumulator") else _spelled(x, renumber)
            for name, x in vars(part).items()
        ]
    return [_spelled(x, renumber) for x in part] if isinstance(part, list) else repr(part)


def turns(loop: Loop, turn: Any) -> Iterator[Any]:
    """Runs the body of a loop that is open. The record keeps the first run, and any mistake."""
    record, frames = recording(), _user_frames()
    before = {key: x for key, x in _variables(frames).items() if _is_live(x)}
    identities = {key: _data_in(x, id) for key, x in before.items()}
    start = len(record.values)
    yield turn
    if record.open_loops[-1] is not loop or loop.sizes.elements == 0:
        return
    after, middle = _variables(frames), len(record.values)
    changed = [key for key, x in identities.items() if _data_in(after.get(key), id) != x]
    if reused := [key for key in changed if _narrows(before[key], after.get(key))]:
        # As in `for a, b in pipeline(a[tile], b[tile])`. A second run would find the views gone.
        carried = [key for key in changed if key not in reused]
        differs = bool(carried)
    else:
        data, first = {key: _data_in(x) for key, x in after.items()}, loop.body[:]
        loop.body.clear()
        yield turn
        second, loop.body[:] = loop.body[:], first
        again = _variables(frames)
        carried = [key for key, x in data.items() if _data_in(again.get(key)) != x]
        shifted = _spelled(
            second, lambda n: n if n < start else n - middle + start if n >= middle else -1
        )
        differs = bool(carried) or shifted != _spelled(first, lambda n: n)
    if differs and record.carried is None:
        names = ", ".join(dict.fromkeys(name for _, name in carried or changed))
        record.carried = Mistake(
            loop.line,
            f"{names or 'something'} is changed by one turn of this loop for the next, but every "
            "turn runs the same code: use a new name for a value that belongs to one turn, and "
            "carry one through a pipeline with `+=` or `[...] =` on a lang.Accumulator",
        )

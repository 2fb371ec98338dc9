"""From a failing trial to the simplest one that fails in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from tilewright.fuzz.trial import Stored, Trial

# Without these a trial would run somewhere else, or be another kind of call.
_KEPT = ("target", "interpreted", "operation")


def shrink(trial: Trial, first_failing: Callable[[Sequence[Trial]], Trial | None]) -> Trial:
    """`first_failing` runs trials, in order or side by side, until one has the fault."""
    refuted: set[Trial] = set()
    start = 0
    while True:
        options = [x for x in dict.fromkeys(_simpler_trials(trial)) if x.is_valid and x != trial]
        # Going on from the last success spares the early fields a try after each one.
        options = [x for x in options[start:] + options[:start] if x not in refuted]
        if (found := first_failing(options)) is None:
            return trial
        position = options.index(found)
        refuted.update(options[:position])
        trial, start = found, (start + position) % len(options)


def _simpler_trials(trial: Trial) -> Iterator[Trial]:
    # The types can change only together.
    for type_ in ("float32", "bfloat16")[: 1 + (trial.a.type != "float32")]:
        a, b, out = (
            replace(x, type=type_, scale="", zero_point="", group_size=0, packed_axis=0)
            for x in (trial.a, trial.b, trial.out)
        )
        yield replace(trial, a=a, b=b, out=out)
    yield from _simpler(trial, None)


def _simpler(value: Any, default: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for i, part in enumerate(value):
            yield value[:i] + value[i + 1 :]
            yield from ((*value[:i], x, *value[i + 1 :]) for x in _simpler(part, None))
    elif is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            if field.name not in _KEPT and (field.name, type(value)) != ("type", Stored):
                for simpler in _simpler(getattr(value, field.name), field.default):
                    yield replace(value, **{field.name: simpler})
    elif value != default:
        yield default
        if type(value) is int:
            halved = value // 2
            nearer = (halved - halved % 8, halved, value - 8, value - 1)
            yield from (x for x in nearer if x > default)

"""What became of one task, in a form that crosses processes and goes into JSON."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from tilewright.bench.contract import Verdict
from tilewright.errors import ArgumentError, ArgumentTypeError, TargetUnavailable

# "refused" is the input's fault; "wrong" and "failed" (a crash or a hang) are ours.
Status = Literal["ok", "wrong", "failed", "refused"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    message: str | None = None
    schedule: str | None = None
    relative_error: float | None = None
    first_call_seconds: float | None = None  # mostly compiling
    seconds: float | None = None

    @classmethod
    def from_verdict(cls, verdict: Verdict, schedule: str, first_call_seconds: float) -> Self:
        error = verdict.error if math.isfinite(verdict.error) else None
        status: Status = "ok" if verdict.ok else "wrong"
        return cls(status, verdict.violation, schedule, error, first_call_seconds)

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        if isinstance(error, ArgumentError | ArgumentTypeError | TargetUnavailable):
            return cls("refused", str(error))
        if isinstance(error, MemoryError):
            return cls("refused", f"not enough memory: {error}")
        return cls("failed", f"{type(error).__name__}: {error}")

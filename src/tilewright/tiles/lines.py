"""The line of a user's source that a statement came from, for error messages."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType

from tilewright.errors import ArgumentError, ArgumentTypeError, KernelError
from tilewright.plan.request import Refused


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("tilewright.")


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    @staticmethod
    def calling() -> Line:
        frame = sys._getframe(1)
        while frame.f_back and is_ours(frame):
            frame = frame.f_back
        return Line(frame.f_code.co_filename, frame.f_lineno)

    def blamed(self, cause: object) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}: {cause}" + (f"\n    {source}" if source else "")

    @contextmanager
    def to_blame(self) -> Iterator[None]:
        try:
            yield
        except Mistake:
            raise
        except (KernelError, ArgumentError, ArgumentTypeError) as error:
            raise Mistake(self, error) from None


def blaming(line: Line | None) -> AbstractContextManager[None]:
    """The library's own statements have no line, and their errors pass unchanged."""
    return line.to_blame() if line else nullcontext()


class Mistake(Refused):
    """An error at a line of a kernel. It is a refusal too, since another tiling may avoid it."""

    def __init__(self, line: Line, cause: object) -> None:
        super().__init__("kernel", line.blamed(cause))

    def __str__(self) -> str:
        return self.need

"""How commands speak. Results are plain lines on stdout; progress and complaints go to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilewright.bench.outcome import Outcome

WRONG_RESULT = 1
BAD_INPUT = 2
_JSON_VERSION = 1  # a new key needs no new version


def printable(text: str) -> str:
    """Text from a user or an exception, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def complain(message: str) -> None:
    print(f"tilewright: {one_line(message)}", file=sys.stderr)


def print_json(command: str, document: dict[str, Any]) -> None:
    header = {"format": f"tilewright-{command}", "version": _JSON_VERSION}
    print(json.dumps(header | document, indent=2, allow_nan=False))


def exit_status(outcomes: Iterable[Outcome], has_refusals: bool = False) -> int:
    statuses = {outcome.status for outcome in outcomes}
    if statuses & {"wrong", "failed"}:
        return WRONG_RESULT
    return BAD_INPUT if has_refusals or "refused" in statuses else 0


def number(value: float | None, spec: str, scale: float = 1.0) -> str:
    return "-" if value is None else format(value * scale, spec)


def remark(outcome: Outcome) -> str:
    """The schedule that ran and, if anything went wrong, what."""
    trouble = "" if outcome.status == "ok" else f"{outcome.status.upper()}: {outcome.message}"
    return f"{outcome.schedule or ''} {trouble}"


class Table:
    """Prints each row as it comes, so that an interrupted run still shows what it measured."""

    def __init__(self, columns: Sequence[tuple[str, str]]) -> None:
        """Each column is a title and a format, such as `>8`."""
        self._formats = [spec for _, spec in columns]
        self.add(*(title for title, _ in columns))

    def add(self, *cells: str) -> None:
        padded = (format(one_line(c), spec) for c, spec in zip(cells, self._formats, strict=True))
        print("  ".join(padded).rstrip(), flush=True)


def left_aligned(title: str, cells: Iterable[str]) -> tuple[str, str]:
    """A column that is wide enough for all of `cells`."""
    return title, f"<{max(len(one_line(cell)) for cell in (title, *cells))}"


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields the function that counts one step. Draws only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    progress = Progress(
        TextColumn(label),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # rows go above the bar, unless they go to a pipe
        refresh_per_second=1,  # drawing takes time from what is being timed
    )
    with progress:
        bar = progress.add_task(label, total=total)
        yield lambda: progress.advance(bar)

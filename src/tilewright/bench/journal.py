"""A record of finished tasks, so that an interrupted batch can go on where it stopped.

The file is JSON lines: a header with the format's version, then one line for each outcome.
"""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilewright.bench.outcome import Outcome
from tilewright.errors import ArgumentError
from tilewright.problems.batch import read_text

_FORMAT = "tilewright-journal"
_VERSION = 1


class Journal:
    def __init__(self, path: Path, target: str, kind: type[Outcome] = Outcome) -> None:
        """Open the journal at `path`, or start one. Any other file there is left as it is."""
        self._path, self._target = path, target
        self._outcomes: dict[str, Outcome] = {}
        text = read_text(path) if path.exists() else ""
        if not text:
            self._append(json.dumps({"format": _FORMAT, "version": _VERSION}))
            return
        header, *lines = text.split("\n")
        self._check_header(_parse(header))
        for record in map(_parse, lines):
            # A line that an interruption cut short is dropped, and its task runs again.
            with contextlib.suppress(KeyError, TypeError, ValueError):
                self._outcomes[_key(record["target"], record["task"])] = kind(**record["outcome"])
        if not text.endswith("\n"):
            self._append("")

    def passed(self, task: Any, *, timed: bool) -> Outcome | None:
        """The task's earlier outcome, if it need not run again. Failures always do."""
        outcome = self._outcomes.get(_key(self._target, asdict(task)))
        if outcome is None or outcome.status != "ok" or (timed and outcome.seconds is None):
            return None
        return outcome

    def record(self, task: Any, outcome: Outcome) -> None:
        record = {"target": self._target, "task": asdict(task), "outcome": asdict(outcome)}
        self._append(json.dumps(record))

    def _check_header(self, header: dict[str, Any]) -> None:
        if header.get("format") != _FORMAT:
            raise ArgumentError(f"{self._path} is not a journal; give --resume a new file's name")
        if header.get("version") != _VERSION:
            raise ArgumentError(
                f"{self._path} is a version {header.get('version')} journal, "
                f"and this tilewright reads version {_VERSION}"
            )

    def _append(self, line: str) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
        except OSError as error:
            raise ArgumentError(f"cannot write {self._path}: {error.strerror}") from None


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _key(target: str, task: dict[str, Any]) -> str:
    """A field that is empty counts as absent, as it is in journals from before it existed."""
    return json.dumps([target, _without_empty(dict(task))], sort_keys=True)


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_empty(x) if isinstance(x, dict) else x for k, x in fields.items() if x}

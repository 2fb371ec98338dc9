"""The tuning file: for each kind of machine and problem, the schedules that were found fastest."""

from __future__ import annotations

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from tilewright.errors import ArgumentError
from tilewright.runtime import disk
from tilewright.runtime.machines import Machine
from tilewright.runtime.problem_names import name_of
from tilewright.runtime.recipes import Recipe

FORMAT, VERSION = "tilewright-tuning", 2

# Version 1 had other words in its labels, for the same configurations.
_VERSION_1_WORDS = {
    " teams of ": " warpgroups of ",
    " by teams ": " by warpgroups ",
    ", turned": ", transposed",
}

_Records: TypeAlias = dict[tuple[str, str], dict[str, Any]]


@dataclass(frozen=True)
class Tuning:
    """What a search found.

    Attributes:
        machine: The kind of machine for which this holds.
        problem: The operation, its arrays and its options.
        schedules: The label of the winning candidate for each of the problem's contractions.
        microseconds: The winner's time.
        untuned_microseconds: The time of the cost model's choice.
        candidates: How many were checked and timed.
    """

    machine: str
    problem: str
    schedules: tuple[str, ...]
    microseconds: float
    untuned_microseconds: float
    candidates: int


def path() -> Path:
    return disk.folder() / "tuning.json"


def labels_for(recipe: Recipe, machine: Machine) -> tuple[str, ...]:
    """Empty if the problem has not been tuned. A file that cannot be used costs one warning."""
    if not machine.follows_tuning or recipe.sizes:
        return ()
    try:
        status = path().stat()
    except OSError:
        return ()
    records = _usable_records(path(), status.st_ino, status.st_mtime_ns, status.st_size)
    record = records.get((machine.kind, name_of(recipe))) if records else None
    return tuple(map(_respaced, record["schedules"])) if record else ()


@lru_cache(maxsize=1)
def _usable_records(file: Path, *edition: int) -> _Records:
    try:
        return read(file)
    except ArgumentError as error:
        warnings.warn(f"tilewright is running untuned: {error}", RuntimeWarning, stacklevel=2)
        return {}


def read(file: Path) -> _Records:
    """The entries by machine and problem, as of this version; none if there is no such file."""
    try:
        document = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ArgumentError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{file} is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ArgumentError(f'{file} is not a tuning file: it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) not in (1, VERSION):
        raise ArgumentError(
            f"{file} has version {version!r}, "
            f"and this tilewright reads only the numbers 1 and {VERSION} there"
        )
    entries = document.get("entries")
    if not isinstance(entries, list):
        raise ArgumentError(f'{file}: "entries" must be a list')
    for number, entry in enumerate(entries, 1):
        if not _is_entry(entry):
            raise ArgumentError(
                f'{file}: entry {number} needs the strings "machine" and "problem", '
                'and a list of strings, "schedules"'
            )
    if version == 1:
        entries = [x | {"schedules": list(map(_migrated, x["schedules"]))} for x in entries]
    return {(_respaced(entry["machine"]), _respaced(entry["problem"])): entry for entry in entries}


def _migrated(label: str) -> str:
    label = _respaced(label)
    for old, new in _VERSION_1_WORDS.items():
        label = label.replace(old, new)
    return label


def _respaced(text: str) -> str:
    """Pasting through a browser or a chat changes spaces."""
    return " ".join(text.split())


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("schedules"), list):
        return False
    texts = (entry.get("machine"), entry.get("problem"), *entry["schedules"])
    return all(isinstance(text, str) for text in texts)


def store(*tunings: Tuning) -> None:
    """Adds to the file, or starts one. A file that cannot be read is left as it is."""
    file = path()
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with _exclusively(file.with_suffix(".lock")):
            records = read(file) | {(t.machine, t.problem): asdict(t) for t in tunings}
            entries = [records[key] for key in sorted(records)]
            document = {"format": FORMAT, "version": VERSION, "entries": entries}
            disk.replace_file(file, json.dumps(document, indent=2).encode() + b"\n")
    except OSError as error:
        raise ArgumentError(f"cannot write {file}: {error.strerror}") from None
    _usable_records.cache_clear()


@contextlib.contextmanager
def _exclusively(lock: Path) -> Iterator[None]:
    """So that processes which tune at once keep each other's entries."""
    with lock.open("a") as file:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield

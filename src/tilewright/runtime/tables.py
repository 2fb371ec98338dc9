"""The bounded tables that make a repeated call cheap, and the counts of their use."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeVar

from tilewright.build_lock import BUILD_LOCK

Entry = TypeVar("Entry")


@dataclass(slots=True)
class Counts:
    compiled: int = 0
    loaded: int = 0
    hits: int = 0


COUNTS = Counts()


def remember(table: dict[Hashable, Entry], key: Hashable, entry: Entry, limit: int) -> Entry:
    """Drops the oldest entry and not the least used, so that a lookup has nothing to record."""
    with BUILD_LOCK:
        if len(table) >= limit:
            del table[next(iter(table))]
        table[key] = entry
    return entry

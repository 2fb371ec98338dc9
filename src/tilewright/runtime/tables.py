"""The bounded tables that make a repeated call cheap, and the counts of their use."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeVar

Entry = TypeVar("Entry")

# Held while a table changes and while any IR is made: the interning of nodes is not thread-safe.
BUILD_LOCK = threading.RLock()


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

"""A target's cost constants: what turns the work of a candidate into an estimated time.

A cost model declares the constants that it needs as a named tuple of floats, and a target's data
file has a section of that name:

    class HaloCosts(NamedTuple):            "HaloCosts": {"check_clocks": 0.01}
        check_clocks: float

The model then reads `caps.costs[HaloCosts].check_clocks`. `scripts/fit_costs.py` writes the files.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

VERSION = 1

_Section = TypeVar("_Section")


class Costs:
    """From a data file, which is read when first needed, or from its contents."""

    def __init__(self, source: Path | Mapping[str, Any]) -> None:
        self.source = source
        self._typed: dict[type, Any] = {}

    @cached_property
    def document(self) -> Mapping[str, Any]:
        """Its `origin` says where the `sections` of constants were measured."""
        source = self.source
        document: Mapping[str, Any] = (
            json.loads(source.read_bytes()) if isinstance(source, Path) else source
        )
        if document.get("version") != VERSION:
            raise ValueError(f"cost data must have version {VERSION}: {source}")
        return document

    def __getitem__(self, kind: type[_Section]) -> _Section:
        if kind not in self._typed:
            self._typed[kind] = kind(**self.document["sections"][kind.__name__])
        section: _Section = self._typed[kind]
        return section

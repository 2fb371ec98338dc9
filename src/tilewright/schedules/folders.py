"""Finding the kernels that a target can run. Each is a folder under `gpu`, `cpu` or `generic`.

A folder takes part if its `candidates.py` has `candidates(assembly, step, to_beat)`, for a
contraction, or likewise `attention_candidates`, `grouped_candidates`, `chained_candidates` or
`tallied_candidates`. Those with a higher `SEARCH_ORDER` are asked later, so that a slow search can
give up on what cannot win.
`narrow_candidates` are given a contraction's `NarrowWeights` in place of `to_beat`.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from tilewright.schedules.assembly import Assembly, Candidate

Search = Callable[[Assembly, Any, Any], Iterable[Candidate]]


@cache
def searches(stages_in_cache: bool, name: str = "candidates") -> list[Search]:
    families = ("cpu" if stages_in_cache else "gpu", "generic")
    packages = [importlib.import_module(f"{__package__}.{family}") for family in families]
    modules = [
        importlib.import_module(f"{package.__name__}.{folder.name}.candidates")
        for package in packages
        for folder in pkgutil.iter_modules(package.__path__)
    ]
    modules.sort(key=lambda module: getattr(module, "SEARCH_ORDER", 0))
    return [getattr(module, name) for module in modules if hasattr(module, name)]

"""A product with two results."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright.problems.operations import Problem


def with_twin(*arguments: Any) -> Problem:
    """The last two are the function that makes a problem of the others, and its output's `Twin`."""
    *own, make, twin = arguments
    problem: Problem = make(*own)
    return replace(problem, twin=twin)

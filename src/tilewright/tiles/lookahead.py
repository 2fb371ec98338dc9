"""Fetching into the last cache what a later kernel will read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.ir import arith, values
from tilewright.ir.expr import variable
from tilewright.ir.stmt import PrefetchRun
from tilewright.ir.types import F32, INDEX, Space, pointer_type

if TYPE_CHECKING:  # a plan whose kernels are cached does not load the compiler
    from tilewright.builder.kernel import Builder

AHEAD = variable("ahead_ptr", pointer_type(Space.GLOBAL), multiple=PrefetchRun.GRAIN_BYTES)
AHEAD_BYTES = variable("ahead_bytes", F32)  # from there, at most 2**30

_LINE_BYTES, _MOST_SHARE_BYTES = 128, 2**18  # so that a few groups do not take long over it


def fetch_ahead(k: Builder) -> None:
    """The first groups share it. A kernel cannot end until that has arrived, so it comes first."""
    groups = values.minimum(k.groups, k.caps.rates.processors)
    with k.when(arith.equal(k.consumer, 0) & (k.group < groups)):
        total = values.minimum(values.maximum(values.cast(AHEAD_BYTES, INDEX), 0), 2**30)
        lines = k.let("lines", total // _LINE_BYTES // groups)
        share = values.minimum(lines * _LINE_BYTES, _MOST_SHARE_BYTES)
        with k.when(lines > 0):
            k.emit(PrefetchRun(AHEAD, k.group * share, share))

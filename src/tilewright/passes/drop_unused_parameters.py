"""Drops the parameters that neither the body nor a tensor map uses.

The host has every size of the program, so those that only it needs are not passed.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.kernel import Kernel
from tilewright.passes.analysis import mentioned_in


def drop_unused_parameters(kernel: Kernel) -> Kernel:
    used = mentioned_in(kernel.body)
    for surface in kernel.tensor_maps:
        used.update(*(x.free for x in (surface.pointer, *surface.sizes, *surface.strides_bytes)))
    return replace(
        kernel,
        parameters=tuple(p for p in kernel.parameters if p in used),
        derived=tuple(d for d in kernel.derived if d.var in used),
    )

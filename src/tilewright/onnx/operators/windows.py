"""The attributes that convolutions and pools share, as the graph's slides and sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.api.limits import check_shape
from tilewright.graph.nodes import Node
from tilewright.ir import arith
from tilewright.ir.expr import MAX_SIZE, Index
from tilewright.onnx.rules import Call, require
from tilewright.problems.geometry import Slide

AUTO_PADS = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


class Axis(NamedTuple):
    """How a window moves along one spatial axis."""

    size: Index
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def slide(self) -> Slide:
        return Slide(self.stride, self.dilation, self.before)

    def padded_by(self, total: int, auto_pad: str) -> Axis:
        """Split between the two ends. `SAME_UPPER` has the odd one at the far end."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


def axes_of(
    x: Node,
    taps: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
) -> list[Axis]:
    rank = x.rank - 2
    require(1 <= rank <= 3, f"its input must have 3 to 5 axes, not {x.rank}")
    steps, pads = (taps, strides or [1] * rank, dilations or [1] * rank), pads or [0] * (2 * rank)
    are_whole = all(len(each) == rank for each in steps) and len(pads) == 2 * rank
    require(are_whole, f"its window must have {rank} spatial axes")
    require(all(0 < n <= MAX_SIZE for each in steps for n in each), "its window is out of range")
    require(all(0 <= n <= MAX_SIZE for n in pads), f"its pads are {[*pads]}")
    return [*map(Axis, x.shape[2:], *steps, pads, pads[rank:])]


def sliding(
    call: Call, x: Node, axes: Sequence[Axis], auto_pad: str, rounds_up: bool = False
) -> tuple[list[Axis], list[Index]]:
    """The axes with their padding settled, and the number of windows along each."""
    settled, counts = [], []
    for axis in axes:
        if auto_pad.startswith("SAME"):
            last = call.sizes.pinned((axis.size - 1) % axis.stride)
            axis = axis.padded_by(max(axis.reach - 1 - last, 0), auto_pad)
        room = axis.size + axis.before + axis.after - axis.reach
        count = room // axis.stride + 1
        if rounds_up and auto_pad == "NOTSET":  # but no window starts in the far padding
            count = arith.ceil_div(room, axis.stride) + 1
            count -= call.sizes.holds((count - 1) * axis.stride >= axis.size + axis.before)
        require(call.sizes.value(count) > 0, f"its window is larger than {call.described(x)}")
        settled.append(axis)
        counts.append(call.sizes.extent(count))
    work = (*map(call.sizes.value, counts), *(axis.taps for axis in axes))
    check_shape("the set of its windows", work)
    return settled, counts

"""How loops index a tensor, apart from where that tensor is stored.

One access serves an array and everything that broadcasts against it. The access of a
convolution's result gives the view of the result, of a residual, and of the bias, which keeps
only the channel loops.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.ir.rewrite import substitute
from tilewright.problems.dimensions import anonymous
from tilewright.problems.stored import Stored, distance
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

GROUP = "g"


@dataclass(frozen=True)
class Access:
    """`axes` names the tensor's axes, and `moves` gives them as expressions of `loops`.

    An axis that is not in `moves` follows the loop of its own name, or stays at 0 if there is
    none. The `grouped` axis holds the loop `g` outside its own.
    """

    role: str
    axes: tuple[str, ...]
    loops: Tile
    moves: Mapping[str, Index] = field(default_factory=dict)
    grouped: str | None = None

    @staticmethod
    def elementwise(role: str, tensor: Stored) -> Access:
        """A loop for each axis, in the order of the tensor's memory."""
        names = anonymous(tensor.rank)
        loops = Tile((names[axis], tensor.shape[axis]) for axis in tensor.memory_order)
        return Access(role, names, loops or Tile(a=1))

    def view(self, tensor: Stored) -> View:
        whole, moves = self._identity(self.role, tensor, self.axes)
        return whole.compose(self.loops, **moves)

    def broadcast_view(self, tensor: Stored) -> View:
        """A view over only the loops along which the tensor changes."""
        tensor = tensor.with_rank(len(self.axes))
        kept = [i for i, axis in enumerate(tensor.axes) if axis.varies]
        names = tuple(self.axes[i] for i in kept)
        whole, moves = self._identity(tensor.name, tensor.arranged(kept), names)
        positions = [arith.as_index(moves.get(dim, index_of(dim))) for dim in whole.sizes]
        used = (
            dim
            for dim, size in self.loops.items()
            if size != 1 and any(index_of(dim) in position.free for position in positions)
        )
        loops = self.loops.only(used)
        still = {index_of(dim): 0 for dim in self.loops.without(loops)}
        return whole.compose(loops, **{dim: substitute(x, still) for dim, x in moves.items()})

    def _identity(
        self, name: str, tensor: Stored, names: tuple[str, ...]
    ) -> tuple[View, Mapping[str, Index]]:
        """The tensor over its own named axes, and the moves that lead to it from the loops."""
        groups, moves = self.loops[GROUP], dict(self.moves)
        shape: dict[str, Index] = {}
        blocks: list[Block] = []
        for dim, axis in zip(names, tensor.axes, strict=True):
            own = [Block(dim, size, stride) for size, stride in axis.blocks]
            size = axis.size
            if dim == self.grouped and len(own) == 1:
                size, shape[GROUP] = self.loops[dim], groups
                inner = Block(dim, size, own[0].stride)
                own = [Block(GROUP, groups, inner.span), inner]
            elif dim == self.grouped and groups != 1:  # groups may cut through a layout's blocks
                moves[dim] = index_of(GROUP) * self.loops[dim] + index_of(dim)
            shape[dim] = size
            blocks += own if len(axis.blocks) == 1 else own[::-1]
        layout = Layout(tensor.type, _innermost_first(blocks))
        return View.of(str(name), tensor.pointer, layout, Tile(shape)), moves


def _innermost_first(blocks: list[Block]) -> tuple[Block, ...]:
    """From blocks in logical order. A dimension that never moves the address goes outside."""
    moving = {block.dim for block in blocks if block.size != 1 and block.stride != 0}
    outermost_first = sorted(blocks, key=lambda b: (b.dim in moving, -distance(b.known_stride)))
    return tuple(reversed(outermost_first))


def whole_view(tensor: Stored, *dims: str) -> View:
    """With a dimension of that name for each axis."""
    return Access(tensor.name, dims, Tile(zip(dims, tensor.shape, strict=True))).view(tensor)

"""The matrix products of a tile program: each one's m, n and k, and what it reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.errors import KernelError
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr
from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import contiguous_dim
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.lines import blaming


@dataclass(frozen=True, eq=False)
class Product:
    """`roles` gives the dimension for each of m, n and k, and `operands` are by side, m or n.

    `sources` are the views that they are or are computed from. `loops` are those around it.
    """

    multiply: ir.Multiply
    start: ir.Start
    roles: dict[str, str]
    operands: dict[str, ir.Operand]
    sources: dict[View, str]
    loops: tuple[ir.Loop, ...]
    is_chained: bool  # an operand is computed from more than loads

    @property
    def type(self) -> Type:
        operand = self.operands["m"]
        assert not isinstance(operand, ir.Staged)
        return operand.type

    @property
    def computed(self) -> list[str]:
        """The sides whose operands are computed."""
        return [side for side, x in self.operands.items() if isinstance(x, Expr)]


def _multiplies(
    block: ir.Block, *loops: ir.Loop
) -> Iterator[tuple[ir.Multiply, tuple[ir.Loop, ...]]]:
    for x in block:
        if isinstance(x, ir.Loop):
            yield from _multiplies(x.body, *loops, x)
        elif isinstance(x, ir.Multiply):
            yield x, loops


class _Finding:
    def __init__(
        self, program: ir.TileProgram, pins: Mapping[str, int], caps: Capabilities
    ) -> None:
        self._pins, self._caps, self._dimensions = pins, caps, Dimensions(program)
        self._loads = {x.value: x.source for x in ir.find(program.body, ir.Load)}
        self._starts = {x.value: x for x in ir.find(program.body, ir.Start)}
        self._all = ir.find(program.body, ir.Multiply)

    def _views(self, operand: ir.Operand) -> list[View]:
        values = self._dimensions.values_in(operand) if isinstance(operand, Expr) else []
        return [x for x in (operand, *map(self._loads.get, values)) if isinstance(x, View)]

    def _is_chained(self, x: ir.Multiply) -> bool:
        return any(v not in self._loads for t in x.terms for v in self._dimensions.values_in(t))

    def _own_dims(self, x: ir.Multiply) -> frozenset[str]:
        """Those of the accumulator that only one operand has."""
        a, b = self._dimensions.of(x.a), self._dimensions.of(x.b)
        return (a ^ b).intersection(self._starts[x.written[0]].dims)

    def _chosen(self, dims: frozenset[str], views: list[View], what: str) -> str:
        """The others are stepped through one at a time."""
        if not dims:
            raise KernelError(f"a multiply needs {what}")
        sizes, contiguous = self._dimensions.sizes, set(map(contiguous_dim, views))
        return max(
            (dim for dim in reversed(list(sizes)) if dim in dims),
            key=lambda d: (self._pins.get(d, 1) > 1, d in contiguous, typical(sizes[d])),
        )

    def product(self, x: ir.Multiply, loops: tuple[ir.Loop, ...]) -> Product:
        start, own = self._starts[x.written[0]], self._own_dims(x)
        (a, b), (in_a, in_b) = map(self._dimensions.of, (x.a, x.b)), map(self._views, (x.a, x.b))
        need = (
            "a dimension of the accumulator that {} has and {} lacks; for a vector, use lang.reduce"
        )
        m = self._chosen(own & a, in_a, need.format("a", "b"))
        n = self._chosen(own & b, in_b, need.format("b", "a"))
        summed = (a & b).difference(start.dims)
        k = self._chosen(summed, in_a + in_b, "a dimension of a pipeline in both operands")
        if any(map(self._is_chained, self._all)):
            # The dimension that a chain's products share is their rows, so it stays in its lanes.
            shared = frozenset.intersection(*map(self._own_dims, self._all))
            swaps = n in shared and m not in shared
        else:
            # Operands that go straight to registers are read as vectors along n.
            along_a, along_b = ({*map(contiguous_dim, views)} for views in (in_a, in_b))
            swaps = not self._caps.async_copy_bytes and m in along_a and n not in along_b
        roles = dict(zip("mnk", (n, m, k) if swaps else (m, n, k), strict=True))
        operands = dict(zip("nm" if swaps else "mn", (x.a, x.b), strict=True))
        return self._with_sources(x, start, roles, operands, loops)

    def like(self, other: Product, x: ir.Multiply, loops: tuple[ir.Loop, ...]) -> Product:
        """With the rows and columns of another product, if it has them."""
        own = self.product(x, loops)
        if (own.roles["n"], own.roles["m"]) != (other.roles["m"], other.roles["n"]):
            return own
        roles = own.roles | {side: other.roles[side] for side in "mn"}
        operands = {"m": own.operands["n"], "n": own.operands["m"]}
        return self._with_sources(x, own.start, roles, operands, loops)

    def _with_sources(
        self,
        x: ir.Multiply,
        start: ir.Start,
        roles: dict[str, str],
        operands: dict[str, ir.Operand],
        loops: tuple[ir.Loop, ...],
    ) -> Product:
        sources = {
            view: side
            for side, operand in operands.items()
            for view in self._views(operand)
            if roles[side] in view.sizes and roles["k"] in view.sizes
        }
        return Product(x, start, roles, operands, sources, loops, self._is_chained(x))


def find_products(
    program: ir.TileProgram, pins: Mapping[str, int], caps: Capabilities
) -> list[Product]:
    finding, found = _Finding(program, pins, caps), list[Product]()
    for x, loops in _multiplies(program.body):
        with blaming(x.line):
            found.append(finding.like(found[0], x, loops) if found else finding.product(x, loops))
    return found

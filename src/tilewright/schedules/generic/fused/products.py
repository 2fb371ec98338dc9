"""The matrix products of a tile program: each one's m, n and k, and what it reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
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

_TRIES = 4096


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

    def _ranked(self, dims: frozenset[str], views: list[View], what: str) -> list[str]:
        """Best first. Those that are not chosen are stepped through one at a time."""
        if not dims:
            raise KernelError(f"a multiply needs {what}")
        sizes, contiguous = self._dimensions.sizes, set(map(contiguous_dim, views))
        pins = self._pins
        return sorted(
            (dim for dim in reversed(list(sizes)) if dim in dims),
            key=lambda d: (pins.get(d, 1) > 1, d not in pins, d in contiguous, typical(sizes[d])),
            reverse=True,
        )

    def _options(self, x: ir.Multiply) -> Iterator[tuple[str, ...]]:
        """A dimension of `a`, one of `b` and one to sum over."""
        start, own = self._starts[x.written[0]], self._own_dims(x)
        (a, b), (in_a, in_b) = map(self._dimensions.of, (x.a, x.b)), map(self._views, (x.a, x.b))
        need = (
            "a dimension of the accumulator that {} has and {} lacks; for a vector, use lang.reduce"
        )
        summed = (a & b).difference(start.dims)
        with blaming(x.line):
            return itertools.product(
                self._ranked(own & a, in_a, need.format("a", "b")),
                self._ranked(own & b, in_b, need.format("b", "a")),
                self._ranked(summed, in_a + in_b, "a dimension of a pipeline in both operands"),
            )

    def _clash(self, choice: Sequence[tuple[str, ...]]) -> tuple[ir.Multiply, str] | None:
        """A multiply with a dimension that it takes one at a time, and another in tiles."""
        tiled = {dim for dims in choice for dim in dims}
        for x, own in zip(self._all, choice, strict=True):
            dims = map(self._dimensions.of, (x.a, x.b, x.written[0]))
            if extra := sorted(tiled.intersection(itertools.chain(*dims)).difference(own)):
                return x, extra[0]
        return None

    def tiled_dims(self) -> Sequence[tuple[str, ...]]:
        """Three for each multiply: the best on which they all agree."""
        first_clash = None
        for choice in itertools.islice(itertools.product(*map(self._options, self._all)), _TRIES):
            if (clash := self._clash(choice)) is None:
                return choice
            first_clash = first_clash or clash
        assert first_clash
        x, dim = first_clash
        with blaming(x.line):
            raise KernelError(
                f"this multiply takes {dim} one at a time, but another takes a tile of it: "
                "give each a loop over tiles of its own"
            )

    def product(
        self,
        x: ir.Multiply,
        loops: tuple[ir.Loop, ...],
        dims: tuple[str, ...],
        earlier: Sequence[Product],
    ) -> Product:
        """It has the rows and columns of an earlier product, if it has those dimensions."""
        (m, n, k), in_a, in_b = dims, self._views(x.a), self._views(x.b)
        if alike := [other for other in earlier if {m, n} == {*map(other.roles.get, "mn")}]:
            swaps = alike[0].roles["m"] == n
        elif any(map(self._is_chained, self._all)):
            # The dimension that a chain's products share is their rows, so it stays in its lanes.
            shared = frozenset.intersection(*map(self._own_dims, self._all))
            swaps = n in shared and m not in shared
        else:
            # Operands that go straight to registers are read as vectors along n.
            along_a, along_b = ({*map(contiguous_dim, views)} for views in (in_a, in_b))
            swaps = not self._caps.async_copy_bytes and m in along_a and n not in along_b
        roles = dict(zip("mnk", (n, m, k) if swaps else (m, n, k), strict=True))
        operands = dict(zip("nm" if swaps else "mn", (x.a, x.b), strict=True))
        sources = {
            view: side
            for side, operand in operands.items()
            for view in self._views(operand)
            if roles[side] in view.sizes and roles["k"] in view.sizes
        }
        start = self._starts[x.written[0]]
        return Product(x, start, roles, operands, sources, loops, self._is_chained(x))


def find_products(
    program: ir.TileProgram, pins: Mapping[str, int], caps: Capabilities
) -> list[Product]:
    finding, found = _Finding(program, pins, caps), list[Product]()
    for (x, loops), dims in zip(_multiplies(program.body), finding.tiled_dims(), strict=True):
        found.append(finding.product(x, loops, dims, found))
    return found

"""What every operation comes down to: contractions, reductions, maps and small graphs of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from tilewright.ir.estimate import instructions_in, typical
from tilewright.ir.expr import Expr, Var
from tilewright.ir.kernel import Kernel, Workspace
from tilewright.ir.rounding import FLOAT32_BLOCK
from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.rows import Bundle, Rows
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.combine import Combine

if TYPE_CHECKING:  # a call whose kernel is cached does not load the compiler
    from tilewright.problems.factors import Factor
    from tilewright.problems.scores import Scores
    from tilewright.problems.stored import Stored
    from tilewright.tiles.ir import TileProgram
    from tilewright.tiles.tallies import Tally
    from tilewright.tiles.twins import Twin

# Builds the IR of one element from its inputs'. The schedule converts it to the result's type.
Elementwise: TypeAlias = Callable[..., Expr]


def unchanged(value: Expr) -> Expr:
    return value


@dataclass(frozen=True)
class Terms:
    """The sum over `k` of `a * b`, which has no term at all where `b` is masked."""

    k: Tile
    a: View
    b: View

    def mapped(self, change: Callable[[View], View]) -> Terms:
        return Terms(self.k, change(self.a), change(self.b))

    @staticmethod
    def of(problem: Contraction) -> Terms:
        """Under names that no schedule will fuse."""
        names = {dim: f"true_{dim}" for dim in problem.k}
        terms = Tile((names[dim], size) for dim, size in problem.k.items())
        return Terms(terms, problem.a.rename(names), problem.b.rename(names))

    def come_and_go_with(self, dim: str) -> bool:
        both = {index_of(dim), index_of(f"true_{dim}")}
        return any(both & mask.value.free for mask in self.b.indexing.masks)

    def has_term(self, point: Coord) -> Expr:
        """At a point of the contraction's own dimensions."""
        renamed = point | {f"true_{dim}": x for dim, x in point.items()}
        return self.b.test(renamed, self.b.indexing.masks_over_dims)


@dataclass(frozen=True)
class Prologue:
    """An operand as `function(*inputs)`. Its padding is zero whatever the function makes of
    zeros. If it `is_in_kind`, the first input has the operand's type and sizes, and the others are
    small."""

    inputs: tuple[View, ...]
    function: Elementwise
    is_in_kind: bool = False

    @cached_property
    def instructions(self) -> int:
        """For one element, loads included."""
        return int(instructions_in(self.function, (x.type for x in self.inputs))) + len(self.inputs)


@dataclass(frozen=True)
class Contraction:
    """`c = epilogue(sum over k of a * b, *operands)`.

    The four tiles name disjoint dimensions, outermost first, none of them empty. `a` has no
    dimension of `n`, and `b` none of `m`. A view may lack any dimension along which it is
    constant, except that `a` and `b` have all of `k`, and `c` all of the others. A masked element
    of `c` is not stored. `a` and `b` are converted to `product_type` as they are loaded; the sum
    has `sum_type`, and operands reach the epilogue in their own types. To keep the result's
    bound on error, no running sum may take more than `block_terms` terms.

    A schedule may pad the sum with terms whose `b` is zero. Those turn an infinity in `a` into a
    NaN, so it must then give the `true_terms`, from which such a sum is taken again.

    Where `a` or `b` is a workspace that an earlier map fills, its `prologues` entry says with what.
    A kernel that applies that itself makes the map unnecessary. So does one that unpacks the
    `narrow` matrix which `b` stands for, if it is a matmul's.
    """

    batch: Tile
    m: Tile
    n: Tile
    k: Tile
    a: View
    b: View
    c: View
    product_type: Type
    sum_type: Type
    operands: tuple[View, ...] = ()
    epilogue: Elementwise = unchanged
    block_terms: int = FLOAT32_BLOCK
    reduced_precision: bool = False  # float32 may be multiplied as TF32
    is_literal: bool = False  # these very products must be summed, as in a user's kernel
    true_terms: Terms | None = None
    whole: Whole | None = None
    prologues: tuple[Prologue | None, Prologue | None] = (None, None)
    narrow: Factor | None = None
    largest_b: int | None = None  # the most that signed bytes are known to be, in magnitude

    @property
    def computed(self) -> list[View]:
        """The operands that have a prologue."""
        return [view for view, x in zip((self.a, self.b), self.prologues, strict=True) if x]


@dataclass(frozen=True)
class Whole:
    """All the phases of a strided transposed convolution, as one contraction.

    Phases with fewer taps are padded with zeros. A schedule may run it in place of the first
    phases' step, the `later` ones, and the step that `fills` the outputs that no tap reaches.
    """

    contraction: Contraction
    later: tuple[Contraction, ...]
    fills: bool


@dataclass(frozen=True)
class Reduction:
    """`output = epilogue(combine over k of source, *operands)`, combined in `sum_type`."""

    sizes: Tile
    k: Tile
    source: View
    output: View
    combine: Combine
    sum_type: Type
    operands: tuple[View, ...] = ()
    epilogue: Elementwise = unchanged
    block_terms: int = FLOAT32_BLOCK  # as a contraction's


@dataclass(frozen=True)
class Map:
    """`output = function(*inputs)` at each point of `sizes`; inputs come in their own types.

    Where the output's layout is blocked, its padding is set to zero.
    """

    sizes: Tile
    inputs: tuple[View, ...]
    output: View
    function: Elementwise = unchanged


@dataclass(frozen=True, eq=False)
class Fused:
    """A small graph in one kernel: operands that are functions of loads, any number of products
    and reductions, and several results.

    It is a tile program that leaves its tiling open, and `program` writes it for some extents.
    Its writer may fix some extents (`pins`) and the number of `subgroups`, and may `check` each
    kernel against its `demands` for kinds of memory access.
    """

    program: Callable[[Tile], TileProgram]
    pins: Mapping[str, int] = field(default_factory=dict)
    subgroups: int | None = None
    demands: frozenset[str] = frozenset()
    check: Callable[[Kernel, Capabilities], None] = lambda *_: None

    @cached_property
    def draft(self) -> TileProgram:
        """With tiles of one element, to be analysed."""
        return self.program(Tile())


@dataclass(frozen=True)
class Attention:
    """`output = epilogue(softmax(scores) @ v, *operands)`. `lse` has the logarithm of each
    softmax's sum."""

    scores: Scores
    v: Stored
    output: Stored
    lse: Stored | None
    operands: tuple[Stored, ...]
    epilogue: Elementwise
    reduced_precision: bool

    @property
    def tensors(self) -> tuple[Stored, ...]:
        results = filter(None, (self.lse, self.output))
        return *self.scores.tensors, self.v, *self.operands, *results

    @property
    def flops(self) -> int:
        return 2 * self.scores.count * typical(self.scores.q.shape[-1] + self.v.shape[-1])


@dataclass(frozen=True)
class ScoreGradient:
    """The scores' gradient, summed to a `target` that broadcasts against them. It is first
    multiplied by the value at the position `slope` of the score function's formula."""

    target: Stored
    slope: int | None


@dataclass(frozen=True)
class AttentionBackward:
    """The gradients of an `Attention` that gave `result` and `lse`, from the result's `grad`."""

    scores: Scores
    v: Stored
    grad: Stored
    result: Stored
    lse: Stored
    grad_q: Stored
    grad_k: Stored
    grad_v: Stored
    sums: tuple[ScoreGradient, ...]
    reduced_precision: bool

    @property
    def tensors(self) -> tuple[Stored, ...]:
        given = *self.scores.tensors, self.v, self.grad, self.result, self.lse
        return *given, *(x.target for x in self.sums), self.grad_k, self.grad_v, self.grad_q

    @property
    def flops(self) -> int:
        """Of five products, which is the fewest that need no scores in memory."""
        return 2 * self.scores.count * typical(3 * self.scores.q.shape[-1] + 2 * self.v.shape[-1])


@dataclass(frozen=True)
class Grouped:
    """The rows of `a` from `ends[g - 1]` to `ends[g]` times `b[g]`. Later rows sum to zero."""

    a: Stored
    b: Stored
    ends: Stored
    output: Stored
    operands: tuple[Stored, ...]
    epilogue: Elementwise
    block_terms: int
    reduced_precision: bool

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return self.a, self.b, self.ends, *self.operands, self.output

    @property
    def flops(self) -> int:
        return 2 * typical(self.a.shape[0] * self.b.shape[1] * self.b.shape[2])


class Link(Enum):
    """What one product's result is to the next."""

    FACTOR = auto()  # the `a` of a matmul
    IMAGE = auto()  # that of a depthwise convolution, after a pointwise one
    OPERAND = auto()  # of the epilogue of a product of the same shape


@dataclass(frozen=True)
class Chained:
    """Two products. The second reads the first's result, which is a workspace unless it is kept.

    The first matmul of two may have a `side` matmul, whose result is an operand of its epilogue.
    """

    first: Contraction
    second: Contraction
    link: Link
    keeps_hidden: bool = False
    side: Contraction | None = None

    @property
    def parts(self) -> tuple[Step, Step]:
        return Chained(
            self.side, self.first, Link.OPERAND
        ) if self.side else self.first, self.second


@dataclass(frozen=True)
class Tallied:
    """A product, and a `second` step that sums its result in chunks. One kernel can do both: the
    `extended` product has operands for all that the `tally` reads and writes."""

    first: Contraction
    second: Rows
    extended: Contraction
    tally: Tally

    @property
    def parts(self) -> tuple[Step, Step]:
        return self.first, self.second


# These have candidates.
Pair: TypeAlias = Chained | Tallied
Searched: TypeAlias = Contraction | Fused | Attention | AttentionBackward | Grouped | Pair
Step: TypeAlias = Searched | Reduction | Map | Rows | Bundle


@dataclass(frozen=True)
class Problem:
    """Steps that run in order. Their views point into `arrays` and `workspaces`."""

    steps: tuple[Step, ...]
    arrays: tuple[Var, ...]
    scalars: tuple[Var, ...] = ()
    sizes: tuple[Var, ...] = ()
    workspaces: tuple[Workspace, ...] = ()
    twin: Twin | None = None

"""The matrix product in a loop over tiles: its m, n and k, and what it reads."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from tilewright.builder import long_sums
from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.rounding import block_terms
from tilewright.ir.types import F32, F64, S32, S64, Kind, Type
from tilewright.lang.record import (
    Factor,
    Load,
    Loop,
    Mistake,
    Multiply,
    Read,
    Start,
    Store,
    Term,
    Update,
    Window,
)
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.copy import contiguous_dim


@dataclass(frozen=True)
class Product:
    """`roles` gives the user's dimension for each of m, n and k. `factors` has each multiply's
    operands by side, m or n, and `fed` the windows that the pipeline fetches ahead."""

    loop: Loop
    roles: dict[str, str]
    type: Type
    factors: dict[Multiply, dict[str, Factor]]
    fed: dict[Window, str]
    stored: frozenset[Type]  # the types of the launch's results

    @property
    def sum_type(self) -> Type:
        return F64 if self.type is F64 else F32 if self.type.kind is Kind.FLOAT else S32

    @cached_property
    def accumulators(self) -> Counter[int]:
        """With how many multiplies add to each."""
        return Counter(multiply.accumulator for multiply in self.factors)

    @property
    def _largest_term(self) -> int:
        """0 for floats, which do not wrap."""
        return max(map(abs, self.type.limits)) ** 2 if self.type.is_integer else 0

    def _terms(self, accumulator: int) -> int:
        return arith.as_index(self.loop.sizes.elements).high * self.accumulators[accumulator]

    def largest_sum(self, accumulator: int) -> int:
        return self._largest_term * self._terms(accumulator)

    @property
    def block_terms(self) -> int:
        """How many terms may be added in a row."""
        if self.type.is_integer:
            return S32.limits[1] // self._largest_term
        is_coarse = self.type.bits == 8
        return min(block_terms(self.sum_type, x, is_coarse) for x in self.stored)

    def extra_sums(self, instruction: MultiplyInstruction) -> int:
        """How many more tiles of sums the totals of long sums are worth in registers."""
        block = long_sums.block_terms_of(instruction, self.block_terms)
        long = sum(self._terms(n) > block for n in self.accumulators)
        return long * (2 if self.type.is_integer else 1)

    @property
    def computed(self) -> list[str]:
        """The side of each operand that has to be written to staging memory first."""
        return [s for each in self.factors.values() for s, x in each.items() if isinstance(x, Term)]

    def reads_in_place(self, window: Window) -> bool:
        return any(window in each.values() for each in self.factors.values())


def _dims(factor: Factor) -> frozenset[str]:
    return factor.dims if isinstance(factor, Term) else frozenset(factor.sizes)


def _windows(factor: Factor, launch: Loop) -> list[Window]:
    if isinstance(factor, Window):
        return [factor]
    return [load.window for load in launch.all(Load) if load.number in factor.inputs]


def _chosen(candidates: list[str], loop: Loop, contiguous: set[str | None], what: str) -> str:
    """The others are stepped through one at a time."""
    if not candidates:
        raise KernelError(f"a multiply needs {what}")
    return max(
        reversed(candidates),
        key=lambda d: (loop.pins.get(d, 1) > 1, d in contiguous, typical(loop.sizes[d])),
    )


def _product_type(multiply: Multiply, real: Type) -> Type:
    types = [x.array.type for x in (multiply.a, multiply.b) if isinstance(x, Window)]
    if len(set(types)) > 1:
        raise KernelError(
            f"cannot multiply {types[0].numpy_name} by {types[1].numpy_name}: "
            "load one of them, and it is rounded to the other's type"
        )
    if types and types[0].kind is not Kind.FLOAT and (len(types) == 1 or types[0].bits > 8):
        raise KernelError(
            f"cannot multiply {types[0].numpy_name} here: integers must be two views of 8 bits"
        )
    return types[0] if types else real


def _roles(multiply: Multiply, launch: Loop, loop: Loop, caps: Capabilities) -> dict[str, str]:
    a, b = _dims(multiply.a), _dims(multiply.b)
    along_a, along_b = (
        {contiguous_dim(window.view) for window in _windows(factor, launch)}
        for factor in (multiply.a, multiply.b)
    )
    own = "a dimension of the tile that {} has and {} lacks; for a vector, use lang.reduce"
    m = _chosen([d for d in launch.sizes if d in a - b], launch, along_a, own.format("a", "b"))
    n = _chosen([d for d in launch.sizes if d in b - a], launch, along_b, own.format("b", "a"))
    shared = [d for d in loop.sizes if d in a & b]
    k = _chosen(shared, loop, along_a | along_b, "a dimension of the pipeline in both operands")
    # Operands that go straight to registers are read as vectors along n.
    if not caps.async_copy_bytes and m in along_a and n not in along_b:
        m, n = n, m
    return {"m": m, "n": n, "k": k}


def find_product(launch: Loop, caps: Capabilities, real: Type) -> Product | None:
    loops = [loop for loop in launch.all(Loop) if loop.all(Multiply)]
    if not loops:
        return None
    if len(loops) > 1:
        raise Mistake(loops[1].line, "only one pipeline in a loop over tiles can multiply")
    loop, multiplies = loops[0], launch.all(Multiply)
    with multiplies[0].line.to_blame():
        roles, type_ = _roles(multiplies[0], launch, loop, caps), _product_type(multiplies[0], real)
    stored = frozenset(store.window.array.type for store in launch.all(Store))
    product = Product(loop, roles, type_, {}, {}, stored)
    for multiply in multiplies:
        with multiply.line.to_blame():
            _add(product, multiply, launch, real)
    sums = product.accumulators
    for start in launch.all(Start):
        allowed = (None, product.sum_type, S64 if type_.is_integer else None)
        if start.number in sums and start.type not in allowed:
            raise Mistake(
                start.line, f"the sums of this multiply are {product.sum_type.numpy_name}"
            )
    for statement in loop.body:
        touched = statement.accumulator if isinstance(statement, Read | Update) else None
        if touched in sums or (isinstance(statement, Start) and statement.number in sums):
            cause = "the sums of a multiply can be used only before and after its pipeline"
            raise Mistake(statement.line, cause)
    return product


def _add(product: Product, multiply: Multiply, launch: Loop, real: Type) -> None:
    roles, operands = product.roles, (multiply.a, multiply.b)
    sides = {
        side: x
        for side, other in ("mn", "nm")
        for x in operands
        if _dims(x) >= {roles[side], roles["k"]} and roles[other] not in _dims(x)
    }
    if len(sides) != 2 or _product_type(multiply, real) is not product.type:
        raise KernelError("the multiplies of one pipeline must have the same dimensions and type")
    product.factors[multiply] = sides
    for side, factor in sides.items():
        for window in _windows(factor, launch):
            if roles[side] in window.sizes and roles["k"] in window.sizes:
                product.fed[window] = side

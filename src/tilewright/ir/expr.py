"""Expression nodes.

Nodes are interned, so equal expressions are the same object and `==` is an identity test (a
constant also equals its Python number). Build them with Python's operators or the functions of
`arith` and `values`, which check types and simplify; calling a class directly does neither.

Index expressions are kept as polynomials over atoms, and carry their bounds and a number known
to divide them: `(4*i + j) // 4` with `0 <= j < 4` is built as `i`.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, fields
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

from tilewright.errors import KernelError
from tilewright.ir.types import BOOL, INDEX, Kind, Space, Type, pointer_type

UNBOUNDED = 2**63 - 1
MAX_SIZE = 2**31 - 1

Index: TypeAlias = "int | Expr"
Operand: TypeAlias = "int | float | Expr"


class Op(Enum):
    """The operator of a `Binary` node.

    Integer `DIV` and `MOD` round down. Float `MIN` and `MAX` return NaN if either side is.
    """

    ADD = "+"
    SUB = "-"
    MUL = "*"
    DIV = "/"
    MOD = "%"
    QUOTIENT = "quotient"  # of signed integers, towards zero; the divisor is not 0 or -1
    FMOD = "fmod"  # of floats: the exact remainder, with the left side's sign
    POW = "pow"  # of floats, with C's special cases
    MIN = "min"
    MAX = "max"
    AND = "&"
    OR = "|"
    XOR = "^"
    SHL = "<<"
    SHR = ">>"  # arithmetic for signed types
    LT = "<"
    LE = "<="
    EQ = "=="
    NE = "!="
    WITHIN = "within"  # 0 <= left < right
    DIV_MAGIC = "div_magic"  # left divided by the size whose `magic.encode` is right

    __hash__ = object.__hash__  # an `Enum`'s own is slow, and this is in the key of most nodes


class Function(Enum):
    NOT = "not"
    NEG = "neg"
    ABS = "abs"
    ROUND = "round"  # to nearest, ties to even
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    SIN = "sin"
    TANH = "tanh"
    ERF = "erf"
    # Estimates in float32: within 2 ulp, with zero in place of any denormal.
    EXP2 = "exp2"
    RECIPROCAL = "reciprocal"
    # The nearest TF32 number, as an operand of a multiply, which ignores a float32's 13 low bits.
    TF32 = "tf32"
    ANY = "any"  # whether a condition holds in some lane; the same in them all


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE, Op.WITHIN})


@dataclass(frozen=True, eq=False)
class Buffer:
    """Mutable storage: `count` register slots, or `count` elements of staging memory.

    A slot holds one value of `type`, per lane if the type has lanes. For an index, `low`, `high`
    and `multiple` hold for every value that is ever read.
    """

    name: str
    type: Type
    count: int
    space: Space = Space.REGISTER
    alignment: int = 1
    low: int = -UNBOUNDED
    high: int = UNBOUNDED
    multiple: int = 1

    @property
    def bytes(self) -> int:
        return -(-self.count * self.type.lanes * self.type.bits // 8)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(Slot(self, i) for i in range(self.count))


_NODES: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *given: Any) -> Any:
        # repr keeps 0.0 and -0.0 apart, and makes NaN equal itself.
        key = (cls, repr(given[0]), given[1]) if cls is Const else (cls, *given)
        node = _NODES.get(key)
        if node is None:
            node = _NODES[key] = super().__call__(*given)
        return node


class Expr(metaclass=_Interned):
    """An immutable value with no side effects: the base class of all expression nodes.

    An index lies from `low` to `high`. `multiple` divides it, or a pointer's address; it is 0 for
    the constant zero, which everything divides. `free` has the variables and buffers that it reads.
    """

    type: Type
    low: int
    high: int
    multiple: int
    free: frozenset[Var | Buffer]
    operands: tuple[Expr, ...]
    order: tuple[str, int]  # a sort key that is the same in every process

    def _describe(
        self,
        type_: Type,
        operands: tuple[Expr, ...],
        salt: object,
        bounds: tuple[int, int, int] = (-UNBOUNDED, UNBOUNDED, 1),
        leaf: Var | Buffer | None = None,
    ) -> None:
        low, high, multiple = bounds
        if multiple > 1:
            low, high = -(-low // multiple) * multiple, high // multiple * multiple
        free: frozenset[Var | Buffer] = frozenset(() if leaf is None else (leaf,))
        name, digests = "~" if leaf is None else leaf.name, [zlib.crc32(str(salt).encode())]
        for operand in operands:
            if not operand.free <= free:
                free = free | operand.free if free else operand.free
            own, digest = operand.order
            name = min(name, own)
            digests.append(digest)
        self.__dict__.update(
            type=type_,
            low=low,
            high=high,
            multiple=multiple,
            free=free,
            operands=operands,
            order=(name, hash((*digests,))),
        )

    if TYPE_CHECKING:  # a constant equals its number, so comparing with one is not a mistake

        def __eq__(self, other: object) -> bool: ...
        def __hash__(self) -> int: ...

        # Defined in `operators`, above the algebra that they call.
        def __add__(self, other: Operand) -> Expr: ...
        def __radd__(self, other: Operand) -> Expr: ...
        def __sub__(self, other: Operand) -> Expr: ...
        def __rsub__(self, other: Operand) -> Expr: ...
        def __mul__(self, other: Operand) -> Expr: ...
        def __rmul__(self, other: Operand) -> Expr: ...
        def __truediv__(self, other: Operand) -> Expr: ...
        def __rtruediv__(self, other: Operand) -> Expr: ...
        def __floordiv__(self, other: Index) -> Expr: ...
        def __rfloordiv__(self, other: Index) -> Expr: ...
        def __mod__(self, other: Index) -> Expr: ...
        def __rmod__(self, other: Index) -> Expr: ...
        def __neg__(self) -> Expr: ...
        def __invert__(self) -> Expr: ...
        def __and__(self, other: Operand) -> Expr: ...
        def __or__(self, other: Operand) -> Expr: ...
        def __xor__(self, other: Operand) -> Expr: ...
        def __lt__(self, other: Operand) -> Expr: ...
        def __le__(self, other: Operand) -> Expr: ...
        def __gt__(self, other: Operand) -> Expr: ...
        def __ge__(self, other: Operand) -> Expr: ...

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the constructor, so that another process interns it too."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        raise KernelError(f"the truth of {self} is known only when the kernel runs")

    def __int__(self) -> int:
        raise KernelError(f"{self} must be a constant here")


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    """A uniform constant."""

    value: int | float
    type: Type

    def __post_init__(self) -> None:
        if self.type.is_integer:
            value = int(self.value)
            self._describe(self.type, (), value, (value, value, abs(value)))
        else:
            self._describe(self.type, (), self.value)

    def __eq__(self, other: object) -> bool:
        return self is other if isinstance(other, Expr) else self.value == other

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr):
    """An immutable named value. Make one with `variable` or `size_symbol`."""

    name: str
    type: Type
    bounds: tuple[int, int, int]
    example: int | None  # a value of a size, for cost models

    def __post_init__(self) -> None:
        self._describe(self.type, (), self.name, self.bounds, self)


@dataclass(frozen=True, eq=False, repr=False)
class Slot(Expr):
    """What a register holds at the moment of the statement that reads it."""

    buffer: Buffer
    position: int

    def __post_init__(self) -> None:
        b = self.buffer
        self._describe(b.type, (), (b.name, self.position), (b.low, b.high, b.multiple), b)


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Expr):
    """An index: atoms times their coefficients, plus a constant."""

    terms: tuple[tuple[Expr, int], ...]
    constant: int

    def __post_init__(self) -> None:
        low = high = multiple = self.constant
        type_ = INDEX
        for atom, factor in self.terms:
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
            multiple = math.gcd(multiple, factor * atom.multiple)
            type_ = atom.type if atom.type.lanes > type_.lanes else type_
        atoms, factors = zip(*self.terms, strict=True)
        if min(factors) < 0 and any(isinstance(atom, Product) for atom in atoms):
            low = max(low, self._least_from_lows())
        self._describe(type_, atoms, (factors, self.constant), (low, high, multiple))

    def _least_from_lows(self) -> int:
        """A bound from writing each factor as its low plus a rest, so that `(h - 2) * (w - 2)` is
        known to be positive after it has been multiplied out."""
        weights: dict[tuple[Expr, ...], int] = {(): self.constant}
        for atom, factor in self.terms:
            parts: list[tuple[tuple[Expr, ...], int]] = [((), factor)]
            for x in atom.factors if isinstance(atom, Product) else (atom,):
                shifted = [(rests, weight * x.low) for rests, weight in parts if x.low]
                parts = shifted + [((*rests, x), weight) for rests, weight in parts]
            for rests, weight in parts:
                weights[rests] = weights.get(rests, 0) + weight
        return weights.pop(()) + sum(
            min(0, weight) * math.prod(x.high - x.low for x in rests)
            for rests, weight in weights.items()
        )


@dataclass(frozen=True, eq=False, repr=False)
class Product(Expr):
    """An index: two or more atoms multiplied."""

    factors: tuple[Expr, ...]

    def __post_init__(self) -> None:
        low = high = multiple = 1
        for factor in self.factors:
            corners = [a * b for a in (low, high) for b in (factor.low, factor.high)]
            low, high, multiple = min(corners), max(corners), multiple * factor.multiple
        self._describe(_widest(INDEX, self.factors), self.factors, "*", (low, high, multiple))


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Expr):
    """`left op right`, with both sides of one scalar type.

    A uniform side stands for the same value in every lane.
    """

    op: Op
    left: Expr
    right: Expr

    def __post_init__(self) -> None:
        sides = (self.left, self.right)
        result = _widest(BOOL if self.op in COMPARISONS else self.left.type, sides)
        if result.kind is Kind.INDEX:
            self._describe(result, sides, self.op.value, _index_bounds(self.op, *sides))
        else:
            self._describe(result, sides, self.op.value)


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Expr):
    function: Function
    operand: Expr

    def __post_init__(self) -> None:
        type_ = self.operand.type.scalar if self.function is Function.ANY else self.operand.type
        self._describe(type_, (self.operand,), self.function.value)


@dataclass(frozen=True, eq=False, repr=False)
class Fma(Expr):
    """`left * right + addend`, rounded once."""

    left: Expr
    right: Expr
    addend: Expr

    def __post_init__(self) -> None:
        operands = (self.left, self.right, self.addend)
        self._describe(_widest(self.addend.type, operands), operands, "fma")


@dataclass(frozen=True, eq=False, repr=False)
class Select(Expr):
    condition: Expr
    if_true: Expr
    if_false: Expr

    def __post_init__(self) -> None:
        a, b = self.if_true, self.if_false
        operands = (self.condition, a, b)
        bounds = (min(a.low, b.low), max(a.high, b.high), math.gcd(a.multiple, b.multiple))
        self._describe(_widest(a.type, operands), operands, "select", bounds)


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Expr):
    """Conversion by value. Narrowing rounds to nearest even; integers and 8-bit floats saturate,
    and NaN becomes the integer 0. A pointer converts to its address as an index, and back."""

    operand: Expr
    target: Type

    def __post_init__(self) -> None:
        source = self.operand.type
        bounds = (-UNBOUNDED, UNBOUNDED, 1)
        if source.kind is Kind.POINTER:
            high = UNBOUNDED if source.space is Space.GLOBAL else 2**24
            bounds = (0, high, self.operand.multiple)
        elif source.kind is Kind.BOOL:
            bounds = (0, 1, 1)
        elif self.target.kind is Kind.POINTER:
            bounds = (0, UNBOUNDED, self.operand.multiple)
        elif source.is_integer:
            bounds = (*source.limits, 1)
        self._describe(self.target.with_lanes(source.lanes), (self.operand,), self.target, bounds)


@dataclass(frozen=True, eq=False, repr=False)
class Bitcast(Expr):
    """The same bits as another type of the same width."""

    operand: Expr
    target: Type

    def __post_init__(self) -> None:
        result = self.target.with_lanes(self.operand.type.lanes)
        self._describe(result, (self.operand,), ("bits", self.target))


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Expr):
    """A uniform value in every lane."""

    operand: Expr
    lanes: int

    def __post_init__(self) -> None:
        x = self.operand
        self._describe(x.type.with_lanes(self.lanes), (x,), self.lanes, (x.low, x.high, x.multiple))


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Expr):
    """Each lane takes `operand` from the lane that its `source` names."""

    operand: Expr
    source: Expr

    def __post_init__(self) -> None:
        x = self.operand
        self._describe(x.type, (x, self.source), "shuffle", (x.low, x.high, x.multiple))


@dataclass(frozen=True, eq=False, repr=False)
class Address(Expr):
    """A pointer to the start of a staging buffer."""

    buffer: Buffer

    def __post_init__(self) -> None:
        b = self.buffer
        self._describe(pointer_type(b.space), (), b.name, (0, UNBOUNDED, b.alignment), b)


@dataclass(frozen=True, eq=False, repr=False)
class Zeros(Expr):
    """A global pointer to `size_bytes` read-only zeros."""

    size_bytes: int

    def __post_init__(self) -> None:
        self._describe(pointer_type(Space.GLOBAL), (), self.size_bytes, (0, UNBOUNDED, 64))


@dataclass(frozen=True, eq=False, repr=False)
class Advance(Expr):
    """A pointer moved by a number of bytes. It may leave its array; only an access may not."""

    pointer: Expr
    offset_bytes: Expr

    def __post_init__(self) -> None:
        operands = (self.pointer, self.offset_bytes)
        alignment = math.gcd(self.pointer.multiple, self.offset_bytes.multiple)
        result = _widest(self.pointer.type, operands)
        self._describe(result, operands, "advance", (0, UNBOUNDED, alignment))


@dataclass(frozen=True, eq=False, repr=False)
class LoadedIndex(Expr):
    """The integer of type `element` at `offset_bytes` from a global pointer, as an index.

    It is as pure as any other node, so it may be shared, hoisted, or evaluated under a failed mask.
    Its maker therefore keeps the address inside the array, which the kernel must not write.
    `tensor.loaded.index_in` makes one from a view.
    """

    pointer: Expr
    offset_bytes: Expr
    element: Type

    def __post_init__(self) -> None:
        operands, bounds = (self.pointer, self.offset_bytes), (*self.element.limits, 1)
        self._describe(_widest(INDEX, operands), operands, ("load", self.element), bounds)


def _widest(scalar: Type, operands: tuple[Expr, ...]) -> Type:
    return scalar.with_lanes(max([operand.type.lanes for operand in operands]))


def _index_bounds(op: Op, a: Expr, b: Expr) -> tuple[int, int, int]:
    """Divisors are positive, and `XOR` has no negative operand."""
    common = math.gcd(a.multiple, b.multiple)
    if op is Op.DIV:
        corners = [x // y for x in (a.low, a.high) for y in (b.low, b.high)]
        exact = b.low == b.high and a.multiple % b.low == 0
        return min(corners), max(corners), a.multiple // b.low if exact else 1
    if op is Op.MOD:
        return 0, min(a.high, b.high - 1) if a.low >= 0 else b.high - 1, common
    if op is Op.MIN:
        return min(a.low, b.low), min(a.high, b.high), common
    if op is Op.MAX:
        return max(a.low, b.low), max(a.high, b.high), common
    if op is Op.XOR:
        return 0, 2 ** max(a.high, b.high).bit_length() - 1, common & -common
    return 0, a.high, 1


def variable(
    name: str, type_: Type = INDEX, low: int = -UNBOUNDED, high: int = UNBOUNDED, multiple: int = 1
) -> Var:
    """For a pointer, `multiple` is the alignment of its address in bytes."""
    return Var(name, type_, (low, high, multiple), None)


def size_symbol(name: str, low: int = 1) -> Var:
    """A size that is known only when the kernel is launched."""
    return variable(name, INDEX, low, MAX_SIZE)


TRUE = Const(True, BOOL)
FALSE = Const(False, BOOL)
ZERO = Const(0, INDEX)

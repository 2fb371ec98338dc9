"""The algebra of indices: every function here returns a simplified expression.

Most of the work is one rule. If `x = coarse + fine`, where `g` divides `coarse` and
`0 <= fine < g`, then `fine` cannot affect how `x` compares with a multiple of `g`, nor its
quotient by one. That is how `(8*i + j) // 56` with `j < 8` becomes `i // 7`, and how the planner
learns that eight neighbouring elements share one mask.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import TypeAlias

from tilewright.errors import KernelError
from tilewright.ir.expr import FALSE, TRUE, Binary, Const, Expr, Index, Op, Product, Sum
from tilewright.ir.types import INDEX, Kind

Terms: TypeAlias = dict[Expr, int]


@lru_cache(maxsize=1024)
def number(value: int) -> Const:
    return Const(value, INDEX)


def as_index(value: Index) -> Expr:
    if not isinstance(value, Expr):
        return number(int(value))
    if value.type.kind is not Kind.INDEX:
        raise KernelError(f"expected an index, but {value} is {value.type}")
    return value


def plain(value: Index) -> Index:
    """A Python integer if the value is constant."""
    return int(value) if isinstance(value, Const) else value


def terms_of(value: Index) -> tuple[Terms, int]:
    """The atoms of a polynomial with their coefficients, and its constant."""
    if isinstance(value, Sum):
        return dict(value.terms), value.constant
    if isinstance(value, Expr) and not isinstance(value, Const):
        return {as_index(value): 1}, 0
    return {}, int(value)


def from_terms(terms: Terms, constant: int = 0) -> Expr:
    kept = [term for term in terms.items() if term[1]]
    if not kept:
        return number(constant)
    if len(kept) == 1 and kept[0][1] == 1 and not constant:
        return kept[0][0]
    kept.sort(key=lambda term: (-abs(term[1]), term[0].order))
    return Sum(tuple(kept), constant)


def weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Expr:
    total: Terms = {}
    for part, weight in parts:
        if isinstance(part, Sum):
            constant += weight * part.constant
            for atom, factor in part.terms:
                total[atom] = total.get(atom, 0) + weight * factor
        elif isinstance(part, Expr) and not isinstance(part, Const):
            total[part] = total.get(as_index(part), 0) + weight
        else:
            constant += weight * int(part)
    return from_terms(total, constant)


@lru_cache(maxsize=4096, typed=True)
def add(a: Index, b: Index, weight: int = 1) -> Expr:
    """`a + weight * b`."""
    return weighted_sum([(a, 1), (b, weight)])


def factors_of(atom: Expr) -> tuple[Expr, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def monomial(factors: Iterable[Expr]) -> Expr:
    ordered = tuple(sorted(factors, key=lambda factor: factor.order))
    if len(ordered) > 1:
        return Product(ordered)
    return ordered[0] if ordered else Const(1, INDEX)


def multiply(a: Index, b: Index) -> Expr:
    (left, left_constant), (right, right_constant) = terms_of(a), terms_of(b)
    if not left or not right:
        return weighted_sum([(a, right_constant) if left else (b, left_constant)])
    parts: list[tuple[Index, int]] = [(x, c * right_constant) for x, c in left.items()]
    parts += [(y, d * left_constant) for y, d in right.items()]
    for x, c in left.items():
        parts += [(monomial(factors_of(x) + factors_of(y)), c * d) for y, d in right.items()]
    return weighted_sum(parts, left_constant * right_constant)


def cancel(atom: Expr, divisor: Expr) -> Expr | None:
    """One monomial over another, if every factor of the second is in the first."""
    left = list(factors_of(atom))
    for factor in factors_of(divisor):
        if factor not in left:
            return None
        left.remove(factor)
    return monomial(left)


def _split_fine(x: Expr, modulus: int) -> tuple[Expr, Expr, int] | None:
    """`coarse, fine, g` as in the module's rule, for the largest `g` that divides `modulus`."""
    terms, constant = terms_of(x)
    ordered = sorted(terms.items(), key=lambda term: abs(term[1]) * term[0].multiple)
    low = high = constant
    best = None
    for count, (atom, factor) in enumerate(ordered):
        grain = math.gcd(modulus, *(c * a.multiple for a, c in ordered[count:]))
        if grain > 1 and low // grain == high // grain:
            best = count, grain, low // grain * grain
        low += factor * (atom.low if factor > 0 else atom.high)
        high += factor * (atom.high if factor > 0 else atom.low)
    if best is None:
        return None
    count, grain, whole = best
    coarse = from_terms(dict(ordered[count:]), whole)
    return coarse, from_terms(dict(ordered[:count]), constant - whole), grain


def _common_factor(x: Expr, other: int = 0) -> tuple[Expr, int]:
    """`x` over the greatest divisor of its coefficients and `other`, and that divisor."""
    terms, constant = terms_of(x)
    common = math.gcd(other, constant, *terms.values()) or 1
    return from_terms({a: c // common for a, c in terms.items()}, constant // common), common


def _split_multiples(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`whole, rest` with `x = whole * divisor + rest`, found term by term."""
    terms, constant = terms_of(x)
    divisor_terms, divisor_constant = terms_of(divisor)
    if not divisor_terms:
        d = divisor_constant
        whole = from_terms({a: c // d for a, c in terms.items() if c % d == 0}, constant // d)
        return whole, from_terms({a: c for a, c in terms.items() if c % d}, constant % d)
    if x is divisor:
        return as_index(1), as_index(0)
    parts: list[tuple[Index, int]] = []
    if len(divisor_terms) == 1 and not divisor_constant:
        ((symbol, scale),) = divisor_terms.items()
        for atom, factor in list(terms.items()):
            if factor % scale == 0 and (cofactor := cancel(atom, symbol)) is not None:
                parts.append((cofactor, terms.pop(atom) // scale))
    return weighted_sum(parts), from_terms(terms, constant)


def _positive(divisor: Index) -> Expr:
    result = as_index(divisor)
    if result.low < 1:
        raise KernelError(f"the divisor {divisor} is not known to be positive")
    return result


@lru_cache(maxsize=1024, typed=True)
def divide(a: Index, b: Index) -> Expr:
    """The quotient, rounded down."""
    divisor = _positive(b)
    whole, x = _split_multiples(as_index(a), divisor)
    if not isinstance(divisor, Const):
        return whole if within(x, divisor) is TRUE else add(whole, Binary(Op.DIV, x, divisor))
    d = int(divisor)
    if whole.low + x.low // d < 0 <= as_index(a).low:  # its terms apart would lose that bound
        return Binary(Op.DIV, as_index(a), divisor)
    if x.low // d == x.high // d:
        return add(whole, x.low // d)
    if split := _split_fine(x, d):
        coarse, common = _common_factor(split[0], d)
        if coarse is not x:
            return add(whole, divide(coarse, d // common))
    if isinstance(x, Binary) and isinstance(x.right, Const):
        if x.op is Op.DIV:
            return add(whole, divide(x.left, int(x.right) * d))
        if x.op is Op.MOD and int(x.right) % d == 0:
            return add(whole, remainder(divide(x.left, d), int(x.right) // d))
    return add(whole, Binary(Op.DIV, x, divisor))


@lru_cache(maxsize=1024, typed=True)
def remainder(a: Index, b: Index) -> Expr:
    """What `divide` leaves: never negative."""
    divisor = _positive(b)
    _, x = _split_multiples(as_index(a), divisor)
    if not isinstance(divisor, Const):
        return x if x == 0 or within(x, divisor) is TRUE else Binary(Op.MOD, x, divisor)
    d = int(divisor)
    terms, constant = terms_of(x)
    x = from_terms({atom: c for atom, c in terms.items() if c * atom.multiple % d}, constant)
    if x.low // d == x.high // d:
        return add(x, x.low // d, -d)
    if split := _split_fine(x, d):
        coarse, common = _common_factor(split[0], d)
        if coarse is not x:
            return add(split[1], remainder(coarse, d // common), common)
    if isinstance(x, Binary) and x.op is Op.MOD and x.right.multiple % d == 0:
        return remainder(x.left, d)
    return Binary(Op.MOD, x, divisor)


def _sides(difference: Expr) -> tuple[Expr, Expr]:
    """Positive terms on the left; the rest, negated, on the right."""
    terms, constant = terms_of(difference)
    left = {a: c for a, c in terms.items() if c > 0}
    right = {a: -c for a, c in terms.items() if c < 0}
    if not left:
        return as_index(constant), from_terms(right)
    return from_terms(left), from_terms(right, -constant)


def less(a: Index, b: Index) -> Expr:
    difference = add(a, b, -1)
    if difference.high < 0 or difference.low >= 0:
        return TRUE if difference.high < 0 else FALSE
    if split := _split_fine(difference, 0):
        difference, _ = _common_factor(split[0])
    return Binary(Op.LT, *_sides(difference))


def equal(a: Index, b: Index) -> Expr:
    difference = add(a, b, -1)
    terms, constant = terms_of(difference)
    if not terms:
        return FALSE if constant else TRUE
    grain = math.gcd(*(factor * atom.multiple for atom, factor in terms.items()))
    if difference.low > 0 or difference.high < 0 or constant % grain:
        return FALSE
    if difference.low == difference.high:
        return TRUE
    difference, _ = _common_factor(difference)
    leading = next(iter(terms.values()))
    return Binary(Op.EQ, *_sides(difference if leading > 0 else multiply(difference, -1)))


def split_on(op: Op, condition: Expr) -> list[Expr]:
    """The operands of a chain of `AND`s or of `OR`s."""
    if isinstance(condition, Binary) and condition.op is op:
        return split_on(op, condition.left) + split_on(op, condition.right)
    return [condition]


def connect(op: Op, conditions: Iterable[Expr]) -> Expr:
    """The `AND` or `OR` of conditions, each once and in a fixed order."""
    neutral, absorbing = (TRUE, FALSE) if op is Op.AND else (FALSE, TRUE)
    parts = {part for condition in conditions for part in split_on(op, condition)} - {neutral}
    if absorbing in parts or not parts:
        return absorbing if parts else neutral
    # Uniform tests first, so that their conjunction stays scalar.
    ordered = sorted(parts, key=lambda part: (part.type.lanes, part.order))
    return reduce(lambda a, b: Binary(op, a, b), ordered)


@lru_cache(maxsize=1024, typed=True)
def within(value: Index, bound: Index) -> Expr:
    """`0 <= value < bound`, keeping only the comparisons that can fail."""
    x, limit = as_index(value), as_index(bound)
    above, below = less(-1, x), less(x, limit)
    if isinstance(above, Const) or isinstance(below, Const) or limit.low < 0:
        return connect(Op.AND, (above, below))
    if split := _split_fine(x, limit.multiple):
        x = split[0]
    return Binary(Op.WITHIN, x, limit)


def extreme(op: Op, a: Index, b: Index) -> Expr:
    """`MIN` or `MAX`."""
    x, y = sorted((as_index(a), as_index(b)), key=lambda side: side.order)
    difference = add(x, y, -1)
    if difference.high <= 0 or difference.low >= 0:
        return x if (difference.high <= 0) == (op is Op.MIN) else y
    return Binary(op, x, y)


def xor(a: Index, b: Index) -> Expr:
    x, y = sorted((as_index(a), as_index(b)), key=lambda side: side.order)
    if x.low < 0 or y.low < 0:
        raise KernelError(f"{x} ^ {y}: an operand may be negative")
    if isinstance(x, Const) and isinstance(y, Const):
        return as_index(int(x) ^ int(y))
    if any(p == 0 or q.high < (p.multiple & -p.multiple) for p, q in ((x, y), (y, x))):
        return add(x, y)
    return Binary(Op.XOR, x, y)


def ceil_div(a: Index, b: Index) -> Index:
    if isinstance(a, Expr) or isinstance(b, Expr):
        return plain(divide(add(add(a, b), -1), b))
    return (a + b - 1) // b


def product(values: Iterable[Index]) -> Index:
    result: Index = 1
    for value in values:
        if isinstance(result, Expr) or isinstance(value, Expr):
            result = multiply(result, value)
        else:
            result *= value
    return plain(result)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple

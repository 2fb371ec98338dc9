"""Facts about sizes, and the prover.

A fact is a boolean expression, such as `oc % 64 == 0` or `ic*iw < 101`. The prover is sound but
not complete: it tightens the bounds and divisors of the variables and products that facts speak
of, rebuilds the claim over those, and sees whether the simplifier makes it true.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from tilewright.ir import arith
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    Const,
    Expr,
    Index,
    Op,
    Product,
    Var,
    variable,
)
from tilewright.ir.rewrite import nodes_of, rewriter, substitute, substituter
from tilewright.ir.types import INDEX, Kind

Bounds = tuple[int, int, int]


def _reading(fact: Expr) -> tuple[Expr, Bounds] | None:
    """The index that a fact speaks of, and the low, high and multiple that it gives it."""
    match fact:
        case Binary(Op.EQ, Binary(Op.MOD, x, divisor), Const(0)):
            terms, constant = arith.terms_of(x)
            factor = 1
            if len(terms) == 1 and not constant:  # if 8 divides `3*width`, it divides `width`
                ((x, factor),) = terms.items()
            return x, (x.low, x.high, divisor.multiple // math.gcd(factor, divisor.multiple))
        case Binary(Op.EQ, x, Const(value)):
            return x, (int(value), int(value), abs(int(value)) or 1)
        case Binary(Op.LT, x, Const(value)):
            return x, (x.low, int(value) - 1, 1)
        case Binary(Op.LT, Const(value), x):
            return x, (int(value) + 1, x.high, 1)
        case Binary(Op.WITHIN, x, Const(value)):
            return x, (0, int(value) - 1, 1)
    return None


class Requirements:
    """An immutable set of facts, kept sorted."""

    def __init__(self, facts: Iterable[Expr] = ()) -> None:
        parts = {part for fact in facts for part in arith.split_on(Op.AND, fact)} - {TRUE}
        self.facts = tuple(sorted(parts, key=lambda fact: fact.order))

    def __iter__(self) -> Iterator[Expr]:
        return iter(self.facts)

    def __len__(self) -> int:
        return len(self.facts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Requirements) and self.facts == other.facts

    def __hash__(self) -> int:
        return hash(self.facts)

    def __or__(self, other: Requirements) -> Requirements:
        return Requirements(self.facts + other.facts)

    def __repr__(self) -> str:
        return "; ".join(map(str, self.facts))

    @cached_property
    def _tightened(self) -> dict[Expr, Var]:
        """A stand-in with tighter bounds for each variable and product that the facts bound."""
        known: dict[Expr, Bounds] = {}

        def tighten(x: Expr, low: int, high: int, multiple: int) -> None:
            old = known.get(x, (x.low, x.high, x.multiple))
            known[x] = max(old[0], low), min(old[1], high), math.lcm(old[2], multiple)

        for x, bounds in filter(None, map(_reading, self.facts)):
            if x.type.kind is not Kind.INDEX:
                continue
            tighten(x, *bounds)
            if isinstance(x, Product) and all(factor.low >= 1 for factor in x.factors):
                for factor in x.factors:
                    tighten(factor, factor.low, bounds[1] // (x.low // factor.low), 1)
        return {
            x: variable(f"{x}'", INDEX.with_lanes(x.type.lanes), *bounds)
            for x, bounds in known.items()
        }

    def _over_variables(self, value: Expr) -> Expr:
        # Facts that contradict each other leave a stand-in no value, so nothing is built on it.
        usable = {x: v for x, v in self._tightened.items() if v.low <= v.high}
        return substitute(value, {x: v for x, v in usable.items() if isinstance(x, Var)})

    def _over_products(self, value: Expr) -> Expr:
        def replace(node: Expr) -> Expr:
            for known, stand_in in self._tightened.items():
                if isinstance(known, Var) or node.type.kind is not Kind.INDEX:
                    continue
                rest = arith.cancel(node, known)
                if rest is not None and stand_in.low <= stand_in.high:
                    return rest * stand_in
            return node

        return self._over_variables(rewriter(replace)(value))

    def simplify(self, value: Expr) -> Expr:
        """An expression that equals `value` wherever the facts hold."""
        if not self.facts:
            return value
        back: dict[Expr, Index] = {
            v: v.low if v.low == v.high else x for x, v in self._tightened.items()
        }
        # A divisor is put back as it was: a simpler one may be positive only given the facts.
        for node in nodes_of([value]):
            divides = isinstance(node, Binary) and node.op in (Op.DIV, Op.MOD)
            if divides and node.type.kind is Kind.INDEX and node.operands[1].operands:
                tightened = self._over_variables(node.operands[1])
                back |= {tightened: node.operands[1]} if tightened.operands else {}
        return substituter(back)(self._over_variables(value))

    def multiple(self, value: Index) -> int:
        """A number that divides the value."""
        x = value if isinstance(value, Expr) else arith.as_index(value)
        if not self.facts:
            return x.multiple
        return math.lcm(self._over_variables(x).multiple, self._over_products(x).multiple)

    def proves(self, claim: Expr) -> bool:
        if claim is TRUE or not self.facts:
            return claim is TRUE
        return all(self._proves_one(part) for part in arith.split_on(Op.AND, claim))

    def _proves_one(self, claim: Expr) -> bool:
        if claim in self.facts or TRUE in (self.simplify(claim), self._over_products(claim)):
            return True
        options = arith.split_on(Op.OR, claim)
        if len(options) > 1 and any(self.proves(option) for option in options):
            return True
        for fact in self.facts:
            cases = arith.split_on(Op.OR, fact)
            others = [other for other in self.facts if other is not fact]
            if len(cases) > 1 and all(Requirements([*others, c]).proves(claim) for c in cases):
                return True
        return False

    def implies(self, other: Requirements) -> bool:
        return all(self.proves(fact) for fact in other)

    @property
    def contradictory(self) -> bool:
        """True only if no sizes can meet the facts."""
        if any(v.low > v.high for v in self._tightened.values()):
            return True
        return any(self.simplify(fact) is FALSE for fact in self.facts)

    def reduced(self) -> Requirements:
        """The same facts without those that the others imply."""
        kept = list(self.facts)
        for fact in self.facts:
            others = [other for other in kept if other is not fact]
            if Requirements(others).proves(fact):
                kept = others
        return Requirements(kept)

    def specialised(self, sizes: Mapping[Var, int]) -> Requirements:
        return Requirements(map(substituter(sizes), self.facts))

    def first_failure(self, sizes: Mapping[Var, int]) -> Expr | None:
        """A fact that does not hold for these sizes."""
        bound = substituter(sizes)
        return next((fact for fact in self.facts if bound(fact) is not TRUE), None)


class Prover:
    """Answers one plan's questions, and records the facts that the answers rest on.

    A claim about `assumable` sizes alone that cannot be proved becomes a requirement, unless it
    contradicts what is known. A failed plan drops its prover and so leaves nothing behind.
    """

    def __init__(self, known: Requirements, assumable: frozenset[Var] = frozenset()) -> None:
        self.known = known
        self._assumable = assumable
        self._relied_on: list[Expr] = []

    @property
    def relied_on(self) -> Requirements:
        return Requirements(self._relied_on).reduced()

    def fork(self, may_assume: bool = True) -> Prover:
        """A copy for one attempt, to be kept only if that succeeds."""
        other = Prover(self.known, self._assumable if may_assume else frozenset())
        other._relied_on = list(self._relied_on)
        return other

    def rely_on(self, value: Expr) -> None:
        """Records every known fact about the sizes in the value."""
        self._relied_on += [fact for fact in self.known if not fact.free.isdisjoint(value.free)]

    def simplify(self, value: Expr) -> Expr:
        result = self.known.simplify(value)
        if result is not value:
            self.rely_on(value)
        return result

    def proves(self, claim: Expr) -> bool:
        proved = self.known.proves(claim)
        if proved:
            self.rely_on(claim)
        return proved

    def requires(self, claim: Expr) -> bool:
        """Proves the claim, or assumes it if that is allowed."""
        if self.proves(claim):
            return True
        if not claim.free or not claim.free <= self._assumable:
            return False
        extended = self.known | Requirements([claim])
        if extended.contradictory:
            return False
        self.known = extended
        self._relied_on.append(claim)
        return True

    def requires_multiple(self, value: Index, divisor: int) -> bool:
        """That `divisor` divides the value, term by term, so that only sizes are constrained."""
        terms, constant = arith.terms_of(value)
        for atom, factor in terms.items():
            factors = arith.factors_of(atom)
            sizes = [x for x in factors if x.free <= self._assumable]
            others = math.prod(x.multiple for x in factors if x not in sizes)
            proved = self.proves(arith.equal(factor * atom % divisor, 0))
            assumed = arith.equal(factor * others * arith.monomial(sizes) % divisor, 0)
            if not proved and not self.requires(assumed):
                return False
        return constant % divisor == 0

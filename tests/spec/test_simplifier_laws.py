"""The simplifier and the prover against brute force, on seeded random expressions.

Each expression is built twice: as IR, and as a NumPy array of its value at every point.
"""

import operator
from random import Random

import numpy as np
import pytest

from tilewright.ir import arith, operators, values
from tilewright.ir import expr as e
from tilewright.ir.expr import TRUE, Op, variable
from tilewright.ir.requirements import Prover, Requirements
from tilewright.ir.rewrite import nodes_of, split_linear, substitute

INDICES = (
    variable("a", low=-5, high=6),
    variable("j", low=0, high=3),
    variable("k", low=-8, high=16, multiple=4),
    variable("n", low=1, high=6),
    variable("m", low=2, high=6, multiple=2),
)
SIZES = tuple(variable(name, low=1, high=24) for name in "pqr")
CONSTANTS = (1, 2, 2, 3, 4, 4, 6, 8, 12, 16)
MEANINGS = {
    Op.DIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.XOR: operator.xor,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.WITHIN: lambda x, bound: (x >= 0) & (x < bound),
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
}


class Points:
    """Every combination of some variables' values, and random expressions of them."""

    def __init__(self, variables, seed):
        ranges = [np.arange(v.low, v.high + 1, v.multiple) for v in variables]
        self.grids = dict(zip(variables, np.meshgrid(*ranges, sparse=True), strict=True))
        self.shape = np.broadcast_shapes(*(grid.shape for grid in self.grids.values()))
        self.random = Random(seed)

    def evaluate(self, node):
        parts = [self.evaluate(operand) for operand in node.operands]
        match node:
            case e.Const(value):
                return np.array(value)
            case e.Sum(terms, constant):
                return sum((x * c for x, (_, c) in zip(parts, terms, strict=True)), constant)
            case e.Product():
                return np.prod(np.broadcast_arrays(*parts), axis=0)
            case e.Binary(op):
                return MEANINGS[op](*parts)
            case e.Unary():
                return ~parts[0]
            case e.Select():
                return np.where(*parts)
        return self.grids[node]

    def constant(self, signed=False):
        value = self.random.choice(CONSTANTS) * (self.random.choice((1, 1, 0, -1)) if signed else 1)
        return arith.as_index(value), np.array(value)

    def variable(self):
        return self.random.choice(list(self.grids.items()))

    @staticmethod
    def combine(op, left, right):
        return values.binary(op, left[0], right[0]), MEANINGS[op](left[1], right[1])

    def at_least(self, low, depth):
        x = self.index(depth)
        return x if x[0].low >= low else self.combine(Op.ADD, x, (low - x[0].low,) * 2)

    def index(self, depth):
        if depth == 0:
            return self.variable() if self.random.random() < 0.8 else self.constant(signed=True)
        left, kind = self.index(depth - 1), self.random.randrange(10)
        if kind < 3:
            scaled = self.combine(Op.MUL, left, self.constant(signed=True))
            return self.combine(Op.ADD, scaled, self.index(self.random.randrange(depth)))
        if kind < 7:
            divisor = self.constant() if kind < 6 else self.at_least(1, self.random.randrange(2))
            return self.combine(self.random.choice((Op.DIV, Op.MOD)), left, divisor)
        if kind == 7:
            return self.combine(Op.XOR, self.at_least(0, depth - 1), self.at_least(0, 1))
        right = self.index(self.random.randrange(depth))
        if self.random.random() < 0.2:
            test = self.condition(depth - 1)
            return values.select(test[0], left[0], right[0]), np.where(test[1], left[1], right[1])
        return self.combine(self.random.choice((Op.MUL, Op.SUB, Op.MIN, Op.MAX)), left, right)

    def condition(self, depth):
        kind = self.random.randrange(8)
        if kind == 0:
            sides = self.condition(depth), self.condition(0)
            return self.combine(self.random.choice((Op.AND, Op.OR)), *sides)
        if kind == 1:
            node, truth = self.condition(depth)
            return ~node, ~truth
        op = self.random.choice((Op.LT, Op.LE, Op.EQ, Op.NE, Op.WITHIN, Op.WITHIN))
        right = self.constant(signed=True) if kind < 5 else self.index(min(depth, 1))
        return self.combine(op, self.index(depth), right)

    def fact(self):
        """Mostly of the forms that the planner uses, but not only."""
        kind, x = self.random.randrange(8), self.variable()
        if kind == 0:
            return self.combine(Op.OR, self.fact(), self.fact())
        if kind == 1:
            return self.condition(self.random.randrange(3))
        if self.random.random() < 0.4:
            x = self.combine(Op.MUL, x, self.random.choice((self.variable, self.constant))())
        if kind < 5:
            divisor = self.constant() if kind < 4 else self.variable()
            return self.combine(Op.EQ, self.combine(Op.MOD, x, divisor), (0, 0))
        sides = self.random.sample([x, self.constant()], 2)
        return self.combine(Op.EQ if kind == 5 else Op.LE, *sides)


SEEDS = pytest.mark.parametrize("seed", range(4))


@SEEDS
def test_an_index_keeps_its_value_and_every_part_its_bounds_and_multiple(seed):
    points = Points(INDICES, seed)
    for _ in range(300):
        node, expected = points.index(points.random.randint(1, 4))
        assert (points.evaluate(node) == expected).all(), node
        for part in nodes_of([node]):
            if part.type.is_integer:
                value = points.evaluate(part)
                assert part.low <= value.min() <= value.max() <= part.high, part
                assert not (value % part.multiple if part.multiple else value).any(), part


@SEEDS
def test_a_condition_keeps_its_truth(seed):
    points = Points(INDICES, seed)
    for _ in range(300):
        node, expected = points.condition(points.random.randint(1, 3))
        assert (points.evaluate(node) == expected).all(), node


def test_the_algebra_does_not_depend_on_the_operators_above_it(monkeypatch):
    points = Points(INDICES, seed=100)
    pairs = [(points.index(2)[0], points.index(2)[0]) for _ in range(100)]
    for name in operators._OPERATORS:
        monkeypatch.delattr(e.Expr, name)
    for a, b in pairs:
        for op in MEANINGS.keys() - {Op.AND, Op.OR, Op.XOR}:
            right = values.maximum(b, 3) if op in (Op.DIV, Op.MOD) else b
            expected = MEANINGS[op](points.evaluate(a), points.evaluate(right))
            assert (points.evaluate(values.binary(op, a, right)) == expected).all()


@SEEDS
def test_substituting_every_variable_folds_to_the_value(seed):
    points = Points(INDICES, seed)
    for _ in range(100):
        node, expected = points.random.choice((points.index, points.condition))(3)
        at = tuple(map(points.random.randrange, points.shape))
        point = {v: int(np.broadcast_to(g, points.shape)[at]) for v, g in points.grids.items()}
        assert substitute(node, point) == np.broadcast_to(expected, points.shape)[at].item(), node


@SEEDS
def test_a_linear_split_adds_up(seed):
    points = Points(INDICES, seed)
    for _ in range(100):
        (node, _), (var, _) = points.index(2), points.variable()
        if linear := split_linear(node, var):
            step, rest = linear
            assert var not in arith.as_index(step).free | rest.free
            assert step * var + rest is node


@SEEDS
def test_the_prover_is_sound(seed):
    points, proofs = Points(SIZES, seed), 0
    for _ in range(100):
        facts, truths = zip(
            *(points.fact() for _ in range(points.random.randint(1, 3))), strict=True
        )
        holds = np.all([np.broadcast_to(truth, points.shape) for truth in truths], axis=0)
        known = Requirements(facts)
        assert not (known.contradictory and holds.any()), known
        assert (_truth(points, known.reduced()) == holds).all(), known
        for _ in range(5):
            claim, truth = points.fact()
            prover = Prover(known)
            if prover.proves(claim):
                proofs += claim is not TRUE
                assert (truth | ~holds).all(), (known, claim)
                assert (truth | ~_truth(points, prover.relied_on)).all() or not holds.any(), (
                    known,
                    claim,
                )
            node, value = points.index(2)
            if holds.any():
                assert ((points.evaluate(known.simplify(node)) == value) | ~holds).all(), (
                    known,
                    node,
                )
                multiple = known.multiple(node)
                assert (((value % multiple if multiple else value) == 0) | ~holds).all(), (
                    known,
                    node,
                )
    assert proofs > 10


@SEEDS
def test_what_a_prover_assumes_and_relies_on_is_enough(seed):
    points, granted = Points(SIZES, seed), 0
    for _ in range(150):
        known = Requirements([points.fact()[0]])
        (node, value), divisor = points.index(2), points.random.choice(CONSTANTS)
        if known.contradictory:
            continue
        prover = Prover(known, frozenset(SIZES[:2]))
        simpler = prover.simplify(node)
        assert ((points.evaluate(simpler) == value) | ~_truth(points, prover.relied_on)).all(), node
        if prover.requires_multiple(node, divisor):
            granted += 1
            assert ((value % divisor == 0) | ~_truth(points, prover.relied_on)).all(), (known, node)
    assert granted > 20


def _truth(points, requirements):
    return np.broadcast_to(points.evaluate(values.all_of(requirements)), points.shape)

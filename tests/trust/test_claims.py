"""What the simplifier and the prover claim while real kernels are planned, checked by z3.

The variables have their real ranges here, which are too large for brute force.
"""

import inspect
import math
import operator
from random import Random

import pytest

from tests.trust.planning import planned
from tilewright.fuzz.drawing import draw_trial
from tilewright.ir import arith, values
from tilewright.ir import expr as e
from tilewright.ir.expr import Op
from tilewright.ir.requirements import Requirements
from tilewright.ir.types import Kind

z3 = pytest.importorskip("z3")

# With a positive divisor, z3 rounds down as the IR does.
MEANINGS = {
    Op.DIV: operator.truediv,
    Op.MOD: operator.mod,
    Op.MIN: lambda a, b: z3.If(a < b, a, b),
    Op.MAX: lambda a, b: z3.If(a < b, b, a),
    Op.LT: operator.lt,
    Op.EQ: operator.eq,
    Op.WITHIN: lambda x, bound: z3.And(x >= 0, x < bound),
    Op.AND: z3.And,
    Op.OR: z3.Or,
}
RULES = {"divide": Op.DIV, "remainder": Op.MOD, "less": Op.LT, "equal": Op.EQ, "within": Op.WITHIN}
EFFORT = 200_000  # z3's own count of steps, which unlike a time is the same on every machine


def in_bounds(node, value):
    is_multiple = value % node.multiple == 0 if node.multiple else value == 0
    return z3.And(node.low <= value, value <= node.high, is_multiple)


class Translation:
    """A node that z3 has no meaning for is a variable, known only by its bounds."""

    def __init__(self):
        self.solver, self._known = z3.Solver(), {}
        self.solver.set("rlimit", EFFORT)

    def __call__(self, node):
        node = node if isinstance(node, e.Expr) else arith.as_index(node)
        key = node, node.type.kind
        if key not in self._known:
            self._known[key] = self._translated(node)
        return self._known[key]

    def _translated(self, node):
        is_index = node.type.kind is Kind.INDEX
        match node:
            case e.Const(value):
                return z3.IntVal(value) if is_index else z3.BoolVal(value)
            case e.Sum(terms, constant):
                return sum((self(x) * factor for x, factor in terms), constant)
            case e.Product(factors):
                return math.prod(map(self, factors))
            case e.Binary(op, a, b) if op in MEANINGS and a.type.kind in (Kind.INDEX, Kind.BOOL):
                return MEANINGS[op](self(a), self(b))
            case e.Unary(e.Function.NOT, operand):
                return z3.Not(self(operand))
            case e.Select(condition, a, b):
                return z3.If(self(condition), self(a), self(b))
        if not is_index:
            return z3.FreshBool()
        self.solver.add(in_bounds(node, unknown := z3.FreshInt()))
        return unknown


def verdict(kind, given, result):
    """`unsat` proves the claim, and `sat` refutes it."""
    of = Translation()
    if kind in RULES:
        claim = of(result) == MEANINGS[RULES[kind]](*map(of, given))
        if result.type.kind is Kind.INDEX:
            claim = z3.And(claim, in_bounds(result, of(result)))
    else:
        facts, value = given
        of.solver.add(*map(of, facts))
        if kind == "multiple":
            claim = of(value) % result == 0 if result else of(value) == 0
        else:
            claim = of(value) if kind == "proves" else of(value) == of(result)
    return of.solver.check(z3.Not(claim))


@pytest.fixture
def claims(monkeypatch):
    made = {}

    def spy(owner, name):
        function = inspect.unwrap(getattr(owner, name))

        def noting(*given):
            result = function(*given)
            has_variables = any(x.free for x in given if isinstance(x, e.Expr))
            if has_variables and result is not False and result is not given[-1]:
                made[name, given] = result
            return result

        monkeypatch.setattr(owner, name, noting)

    values._index_binary.cache_clear()
    for name in RULES:
        spy(arith, name)
    for name in ("proves", "simplify", "multiple"):
        spy(Requirements, name)
    return made


def general_trials(target):
    trials = (draw_trial(target, seed) for seed in range(10_000))
    return (trial for trial in trials if trial.growth and trial.operation != "matmul")


@pytest.mark.parametrize(
    ("trials", "sample"), [(1, 25), pytest.param(12, 2500, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("target", ["cuda-sm90", "cpu-avx2", "xe-pvc"])
def test_no_claim_can_be_refuted(claims, target, trials, sample):
    for _, trial in zip(range(trials), general_trials(target), strict=False):
        planned(trial)
    chosen = []
    for kind in (*RULES, "proves", "simplify", "multiple"):
        own = [key for key in claims if key[0] == kind]
        chosen += Random(0).sample(own, min(sample, len(own)))
    verdicts = {key: verdict(*key, claims[key]) for key in chosen}
    assert not [(key, claims[key]) for key, found in verdicts.items() if found == z3.sat]
    proved = sum(found == z3.unsat for found in verdicts.values())
    print(f"{proved} of {len(verdicts)} claims proved, of {len(claims)} made")
    assert proved > 0.8 * len(verdicts) > 40


def test_a_false_claim_is_refuted():
    i, n = e.variable("i", low=-8, high=2**40), e.size_symbol("n")
    assert verdict("divide", (2 * i + 1, 2), i) == z3.unsat
    assert verdict("divide", (2 * i + 2, 2), i) == z3.sat
    assert verdict("less", (i, 2**40), e.TRUE) == z3.sat
    assert verdict("proves", (Requirements([n < 9]), n < 8), True) == z3.sat

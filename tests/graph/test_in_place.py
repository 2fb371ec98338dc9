"""Which results are stored over temporaries. The fuzzer judges the values against float64."""

import re
from types import SimpleNamespace

import pytest

from tilewright.fuzz.graphs.running import _Run
from tilewright.fuzz.graphs.trial import GraphTrial
from tilewright.graph.in_place import taken_places
from tilewright.graph.nodes import Input, Matmul, in_order
from tilewright.graph.ops import maps, norms, reductions, views
from tilewright.graph.partition import pairs
from tilewright.ir import values
from tilewright.ir.expr import Var
from tilewright.ir.types import BF16, F32, INDEX
from tilewright.schedules.generic.fused.candidates import fused_candidates
from tilewright.schedules.gpu.chained import candidates

SIDE = 21


def product(x, columns=SIDE):
    weights = Input((x.shape[1], columns), x.type, ())
    return Matmul((x.shape[0], columns), x.type, (x, weights), False)


def plus(a, b):
    return maps.mapped(lambda a, b: values.maximum(a + b, 0), a, b, type=a.type)


def residual(y, other):
    return [plus(product(other), y)]


def normalised(y, _):
    return [norms.layer_norm(y, [1], None, None, 0.01).result]


# Each has a product's result and an input. The number is how many temporaries take another's place.
CASES = {
    "residual": (residual, 1),
    "norm": (normalised, 1),
    "softmax": (lambda y, _: [reductions.softmax(y, 1)], 1),
    "map of a neighbour": (lambda y, _: [plus(y, views.roll(y, [0, 1]))], 0),
    "residual that is read later": (lambda y, x: [*residual(y, x), y], 0),
    "residual that is a factor too": (lambda y, _: residual(y, y), 0),
    "transposed residual": (lambda y, x: residual(views.permute(y, (1, 0)), x), 0),
    "map of a transpose": (lambda y, _: [plus(y, views.permute(y, (1, 0)))], 0),
    "map of one row": (lambda y, _: [plus(y, views.narrow(y, 0, 0, 1))], 0),
    "map of one column": (lambda y, _: [plus(y, views.narrow(y, 1, 0, 1))], 0),
}


def taken_in(monkeypatch, target, make, x):
    """Further products read what is made, so that it is a temporary."""
    taken, (rows, columns) = {}, x.shape
    results = [*map(product, make(product(x, columns), x))]
    inputs = [x for x in in_order(results, lambda _: False) if isinstance(x, Input)]
    drawn = SimpleNamespace(inputs=inputs, results=results, sizes=[rows] * isinstance(rows, Var))
    monkeypatch.setattr(
        "tilewright.runtime.plans.taken_places", lambda x: taken.update(taken_places(x)) or taken
    )
    assert _Run(GraphTrial.drawn(target, 0), drawn).violation() is None
    return len(taken)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_only_what_is_read_element_for_element_is_overwritten(monkeypatch, case, target):
    make, count = CASES[case]
    assert taken_in(monkeypatch, target, make, Input((SIDE, SIDE), F32, ())) == count


@pytest.mark.parametrize("target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("make", [residual, normalised])
def test_sizes_may_vary(monkeypatch, make, target):
    x = Input((Var("rows", INDEX, (1, 1024, 1), 7), SIDE), F32, ())
    assert taken_in(monkeypatch, target, make, x) == 1


@pytest.mark.parametrize("target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_chain_stores_its_hidden_result_over_the_residual(monkeypatch, target):
    """The tiling is the narrowest on offer, as tiles side by side would each read the residual."""

    def bottleneck(y, x):
        wide = plus(product(views.roll(product(y, 16), [1, 0]), 72), y)
        return [product(wide, 136), wide]

    def narrowest(*arguments):
        found = fused_candidates(*arguments)
        taken.append(min(found, key=lambda x: int(re.search(r" n(\d+) by", x.label)[1])))
        return taken[-1:]

    taken = []
    monkeypatch.setattr(pairs, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(candidates, "_SLOWDOWN", 0)
    monkeypatch.setattr(candidates, "fused_candidates", narrowest)
    x = Input((20_000 if target == "cuda" else 70, 72), BF16, ())
    assert taken_in(monkeypatch, target, bottleneck, x) == 1
    assert any(" n144 by" in x.label for x in taken)

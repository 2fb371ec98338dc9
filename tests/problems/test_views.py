"""The views of each operation, over far more geometries than could be compiled."""

import itertools

import numpy as np
import pytest

from tests.problems.evaluation import evaluate, stored
from tilewright.bench import reference
from tilewright.problems import convolution
from tilewright.problems.dimensions import size_of
from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry, PaddingMode, Slide
from tilewright.problems.matmul import matmul
from tilewright.problems.operations import Contraction, Map
from tilewright.problems.result import Result


def draw(*shape):
    return np.random.default_rng(shape).integers(1, 10, shape).astype(float)


def problem_of(operation, x, w, shape, *arguments, **finish):
    factors = Factor(stored("x", x.shape)), Factor(stored("w", w.shape))
    return operation(*factors, Result(stored("out", shape), **finish), *arguments)


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6])
def test_phases_write_each_output_once_with_its_own_taps(stride):
    for taps, dilation, before, size in itertools.product(
        (1, 2, 3, 4, 7), (1, 2, 3, 4), (-3, 0, 1, 5), (1, 11)
    ):
        x, w, shape = draw(1, 2, 4), draw(2, 1, taps), (1, 2, size)
        geometry = Geometry((Slide(stride, dilation, before),), groups=2)
        residual = (stored("skip", shape),)
        problem = problem_of(convolution.transposed, x, w, shape, geometry, operands=residual)
        sums, writes = evaluate(problem, shape, x=x, w=w)
        keywords = {"stride": stride, "dilation": dilation, "padding": before, "groups": 2}
        assert (sums == reference.conv_backward_data(x, w, shape, **keywords)).all(), keywords
        assert (writes == 1).all(), keywords


def test_gaps_in_two_dimensions_are_filled_once():
    x, w, shape = draw(2, 3, 3, 4), draw(3, 2, 2, 3), (2, 2, 9, 11)
    geometry = Geometry((Slide(3, 1, 1), Slide(2, 2, 0)))
    residual = (stored("skip", shape),)
    problem = problem_of(convolution.transposed, x, w, shape, geometry, operands=residual)
    sums, writes = evaluate(problem, shape, x=x, w=w)
    keywords = {"stride": (3, 2), "dilation": (1, 2), "padding": (1, 0)}
    assert (sums == reference.conv_backward_data(x, w, shape, **keywords)).all()
    assert (writes == 1).all()


def test_doubling_the_size_is_one_contraction_with_no_spare_position():
    geometry = Geometry((Slide(2, 1, 1),) * 2)
    x, w = draw(1, 8, 5, 5), draw(8, 4, 4, 4)
    (step,) = problem_of(convolution.transposed, x, w, (1, 4, 10, 10), geometry).steps
    assert dict(step.batch) == {"g": 1, "fh": 2, "fw": 2}
    assert dict(step.m) == {"mb": 1, "qh": 5, "qw": 5}
    assert dict(step.k) == {"th": 2, "tw": 2, "ic": 8}
    assert step.c.indexing.masks == ()


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [("zeros", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")],
)
def test_padding_modes_are_views(mode, numpy_mode):
    x, w = draw(2, 4, 5), draw(6, 2, 3)
    for before, after, stride in itertools.product(range(5), range(5), (1, 2)):
        padded = np.pad(x, [(0, 0), (0, 0), (before, after)], numpy_mode)
        want = reference.conv(padded, w, stride=stride, dilation=2, groups=2)
        geometry = Geometry((Slide(stride, 2, before, PaddingMode(mode)),), groups=2)
        problem = problem_of(convolution.forward, x, w, want.shape, geometry)
        assert (evaluate(problem, want.shape, x=x, w=w)[0] == want).all()


def test_the_weight_gradient_sums_over_positions():
    x, grad_y, shape = draw(2, 4, 7, 6), draw(2, 6, 4, 4), (6, 2, 3, 2)
    geometry = Geometry((Slide(2, 1, 1), Slide(1, 2, 0)), groups=2)
    problem = problem_of(convolution.weight_gradient, x, grad_y, shape, geometry)
    (step,) = problem.steps
    assert (list(step.m), list(step.n)) == (["kh", "kw", "ic"], ["oc"])
    assert list(step.k) == ["mb", "oh", "ow"]
    keywords = {"stride": (2, 1), "dilation": (1, 2), "padding": (1, 0), "groups": 2}
    want = reference.conv_backward_weights(grad_y, x, shape, **keywords)
    assert (evaluate(problem, shape, x=x, w=grad_y)[0] == want).all()


@pytest.mark.parametrize("operation", ["forward", "transposed"])
def test_sizes_may_be_symbols(operation):
    mb, iw, ow = map(size_of, ("mb", "iw", "ow"))
    x, w = Factor(stored("x", (mb, 3, iw))), Factor(stored("w", (3, 3, 3)))
    result, geometry = Result(stored("out", (mb, 3, ow))), Geometry((Slide(2, 1, 1),))
    problem = getattr(convolution, operation)(x, w, result, geometry)
    assert problem.sizes == (iw, mb, ow)
    compute = reference.conv if operation == "forward" else reference.conv_transpose
    for batch, width in ((1, 9), (3, 4)):
        x, w = draw(batch, 3, width), draw(3, 3, 3)
        want = compute(x, w, stride=2, padding=1)
        symbols = {mb: batch, iw: width, ow: want.shape[2]}
        assert (evaluate(problem, want.shape, symbols, x=x, w=w)[0] == want).all()


@pytest.mark.parametrize(
    ("a", "b", "batch", "m", "n"),
    [
        ((5, 2, 3), (3, 4), [], ["b", "m"], ["n"]),
        ((2, 3), (5, 3, 4), [], ["m"], ["b", "n"]),
        ((6, 5, 1, 2, 3), (6, 1, 7, 3, 4), ["b0"], ["b1", "m"], ["b2", "n"]),
        ((3,), (5, 3, 4), [], ["m"], ["b", "n"]),
        ((5, 2, 3), (3,), [], ["b", "m"], ["n"]),
        ((3,), (3,), [], ["m"], ["n"]),
    ],
)
def test_broadcast_batches_become_rows_or_columns(a, b, batch, m, n):
    a, b = draw(*a), draw(*b)
    want = a @ b
    problem = problem_of(matmul, a, b, want.shape)
    (step,) = problem.steps
    assert [dim for dim, size in step.batch.items() if size > 1] == batch
    assert (list(step.m), list(step.n)) == (m, n)
    assert (evaluate(problem, want.shape, x=a, w=b)[0] == want).all()


def test_an_operand_has_only_the_loops_that_it_varies_along():
    x, w, shape = draw(2, 4, 5, 5), draw(6, 2, 1, 1), (2, 6, 5, 5)
    finish = {"bias": stored("bias", (6, 1, 1)), "operands": (stored("rows", (2, 1, 5, 1)),)}
    geometry = Geometry((Slide(),) * 2, groups=2)
    (step,) = problem_of(convolution.forward, x, w, shape, geometry, **finish).steps
    assert [list(view.sizes) for view in step.operands] == [["g", "oc"], ["mb", "oh"]]


@pytest.mark.parametrize(
    ("a", "b", "steps"),
    [((2, 0), (0, 3), [Map]), ((0, 2), (2, 3), []), ((1, 1), (1, 1), [Contraction])],
)
def test_empty_loops_never_reach_a_schedule(a, b, steps):
    problem = problem_of(matmul, draw(*a), draw(*b), (a[0], b[1]))
    assert list(map(type, problem.steps)) == steps

"""The forms that the cost model would take only for larger problems, on the table of sm90."""

import numpy as np
import pytest

from tests.attention.support import BF16, Case, drawn
from tests.lang.support import steered
from tests.schedules.forcing import with_processors
from tilewright.schedules.generic.attention import scoring
from tilewright.targets.cuda.table import SM90
from tilewright.targets.interpreter.target import InterpreterTarget

CAUSAL = Case(330, 330, 40, (1,), 2, options={"causal": True})
SHARED_BIAS = Case(49, 49, 32, (8,), 2, options={"mask": drawn(2, 49, 49, dtype=BF16)})
WINDOWS = Case(49, 49, 32, (4, 2), 2, options={"mask": drawn(2, 2, 49, 49, dtype=BF16)})
LENGTHS = Case(130, 300, 72, heads=1, options={"key_lengths": np.array([0, 200])})


def taking(*words, processors=2):
    def shortlist(candidates):
        return [x for x in candidates if all(word in x.label for word in words)]

    return steered(InterpreterTarget(with_processors(SM90, processors)), shortlist)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (CAUSAL, ["m3"]),
        (CAUSAL, ["2 resident"]),
        (SHARED_BIAS, ["2 resident"]),
        (WINDOWS, ["2 resident"]),  # only two groups to a processor can each keep a bias
        (LENGTHS, ["m2"]),
        (LENGTHS, ["m3", "copied"]),
        (Case(330, 400, 32, (1,), 1, options={"window": (70, 20)}), ["i192 j64", "4 stages"]),
        (Case(130, 100, 320, (1,), 2), ["m2", "held"]),
        (Case(600, 40, 40, (1,), 2), ["i128 j48", "copied"]),  # each group keeps its keys
        (Case(1, 1030, 64, (1,), 4, 1), ["splits"]),
    ],
)
@pytest.mark.one_in(2)
def test_forward(case, words):
    case.check(BF16, taking(*words))


@pytest.mark.parametrize(
    "case", [Case(200, 200, 40, (1,), 3, options={"causal": True}), SHARED_BIAS]
)
def test_one_kernel_makes_the_gradients_of_keys_and_values(case):
    def shortlist(candidates):
        return sorted(candidates, key=lambda x: x.label.count(";"))[:1]

    case.check(BF16, steered(InterpreterTarget(with_processors(SM90, 2)), shortlist), backward=True)


def test_causal_tiles_in_sections_of_heads(monkeypatch):
    monkeypatch.setattr(scoring, "_SECTION_ROWS", 300)
    case = Case(150, 150, 16, (2,), 4, options={"causal": True})
    case.check(BF16, taking("i64", processors=5), backward=True)


def test_gradients_of_wide_heads_with_operands_held():
    Case(70, 150, 320, (1,), 1).check(BF16, taking("held"), backward=True)


@pytest.mark.parametrize(
    "case",
    [Case(530, 70, 16, (1,), 1, options={"causal": True}), Case(130, 40, 16, (1,), 4, 1)],
    ids=["queries", "shared heads"],
)
def test_gradients_of_few_keys_are_summed_in_parts(case):
    def shortlist(candidates):
        is_backward = ";" in candidates[0].label
        return [x for x in candidates if "splits" in x.label or not is_backward]

    case.check(BF16, steered(InterpreterTarget(SM90), shortlist), backward=True)

"""Attention and its gradients against float64, on every target that needs no GPU."""

import numpy as np
import pytest

from tests.attention.support import BF16, CASES, Case
from tests.lang.support import TARGETS


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(2)
def test_on_the_cpu(name):
    CASES[name].check(np.float32, backward=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(2)
def test_on_the_table_of_sm90(name):
    CASES[name].check(BF16, "interpreter")


@pytest.mark.parametrize(
    ("target", "dtype", "name"),
    [
        ("sm90", BF16, "grouped"),
        ("sm90", np.float16, "odd bias"),
        ("sm90", BF16, "cache"),
        ("sm80", np.float16, "odd bias"),
        ("xe", BF16, "grouped"),
        ("cpu", BF16, "odd sizes"),
        ("cpu", np.float16, "decoding"),
        ("cpu", np.float64, "alibi"),
    ],
)
@pytest.mark.one_in(2)
def test_gradients_on_other_targets_and_types(target, dtype, name):
    CASES[name].check(dtype, TARGETS[target], backward=True)


@pytest.mark.parametrize("size", [80, 104, 112, 168, 208, 240])
def test_a_head_that_ends_inside_a_swizzled_row(size):
    Case(heads=1, queries=70, keys=40, size=size).check(BF16, "interpreter")

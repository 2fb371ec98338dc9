"""Packing buffers by their lifetimes, and cutting a plan into legs."""

from itertools import combinations
from random import Random

import pytest

from tilewright.graph.legs import legs_of
from tilewright.graph.memory import Life, packed

MB = 2**20


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_live_together_do_not_overlap(seed):
    chance = Random(seed)
    lives = [Life(n, n + chance.randrange(9), chance.randrange(1, 99)) for n in range(60)]
    offsets, end = packed(lives)
    placed = sorted(zip(offsets, lives, strict=True))
    for (low, a), (high, b) in combinations(placed, 2):
        assert low + a.size_bytes <= high or a.last < b.first or b.last < a.first
    assert end == max(at + x.size_bytes for at, x in placed)
    live = (sum(x.size_bytes for x in lives if x.first <= n <= x.last) for n in range(60))
    assert end <= 1.5 * max(live)


def backward_pass(layers, size):
    saved = [Life(-1, n, 2 * size) for n in range(layers)]
    return [*saved, *(Life(n, layers, size) for n in range(layers))]


def test_legs_grow_as_saved_tensors_go():
    assert [len(leg) for leg in legs_of(backward_pass(40, 64 * MB), 40)] == [1, 2, 4, 8, 16, 9]


def test_a_small_plan_is_one_leg():
    assert legs_of(backward_pass(40, MB // 4), 40) == [range(40)]
    assert legs_of([], 0) == [range(0)]


def test_legs_are_few_where_each_would_gain():
    lives = [x for n in range(99) for x in (Life(-1, n, 64 * MB), Life(n, 99, 64 * MB))]
    legs = legs_of(lives, 99)
    assert 1 < len(legs) <= 8
    assert [step for leg in legs for step in leg] == [*range(99)]

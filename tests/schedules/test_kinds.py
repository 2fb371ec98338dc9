"""Every kind of choice that a machine offers for a few layers, against float64."""

import itertools
from dataclasses import replace
from random import Random

import pytest

from tests.schedules.cases import Tensor, dense_convolution, dense_matmul
from tests.schedules.forcing import (
    TABLES,
    RandomChoice,
    lowered,
    target_for,
    with_processors,
)
from tests.schedules.running import assert_right
from tilewright.ir.types import BF16, F32
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.select import contraction_candidates
from tilewright.targets.cpu.target import CpuTarget

KINDS = {
    "cpu": {"plain", "swapped", "splits", "packed", "transposed"},
    "sm90": {"plain", "swapped", "splits", "repack", "wgmma", "mma", "fma"},
    "sm80": {"plain", "swapped", "splits", "repack", "mma", "fma"},
    "pvc": {"plain", "swapped", "splits", "repack", "dpas", "fma"},
}


def layers(type_):
    """Small, and yet between them open to every kind of choice."""
    residual = Tensor("skip", type_, (24, 40))
    yield replace(dense_matmul(type_, 24, 40, 128), skip=residual)
    yield dense_matmul(F32, 9, 20, 24, b_order=(1, 0))
    yield dense_convolution(type_, 1, 16, 7, 16, order=())
    yield dense_convolution(type_, 1, 64, 8, 32)
    yield dense_convolution(type_, 2, 64, 16, 64)


@pytest.mark.parametrize("machine", KINDS)
def test_every_kind_on_offer_is_right(machine):
    """A new kind of choice is tested here as soon as its `kind` has a new word."""
    on_cpu, tested = machine == "cpu", set()
    whole = CpuTarget().capabilities if on_cpu else TABLES[machine]
    counts = (2, 64)  # several tiles for a group, and processors left idle without a split
    for case, count in itertools.product(layers(F32 if on_cpu else BF16), counts):
        table = with_processors(whole, count)
        offers = contraction_candidates(Assembly(table), case.problem.steps[0])
        for word in sorted({word for choice in offers for word in choice.kind}):
            if word not in tested:
                choice = RandomChoice(Random(word), word)
                assert_right(case, lowered(case, table, choice), target_for(machine, table))
                tested.update(choice.taken[0])
    assert {word.split()[0] for word in tested} >= KINDS[machine]

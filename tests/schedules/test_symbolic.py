"""One program for many sizes, with and without facts about them."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest

from tests.schedules.cases import (
    Tensor,
    convolution_case,
    dense_convolution,
    dense_matmul,
    matmul_case,
)
from tests.schedules.forcing import (
    TABLES,
    RandomChoice,
    cheapest_with,
    lowered,
    target_for,
    with_processors,
)
from tests.schedules.running import assert_right
from tilewright.bench import reference
from tilewright.errors import ExecutionError
from tilewright.ir.expr import Var, size_symbol
from tilewright.ir.requirements import Requirements
from tilewright.ir.types import BF16, F32, INDEX
from tilewright.ir.values import equal
from tilewright.targets.cpu.table import AVX2
from tilewright.targets.cpu.target import CpuTarget

SYMBOLS = rows, columns, terms, images = tuple(map(size_symbol, ("m", "n", "k", "mb")))
FACTS = Requirements([equal(columns % 16, 0), equal(terms % 16, 0), terms < 1025, columns < 1025])
ALIGNED = [(1, 16, 16, 1), (9, 48, 80, 2), (5, 32, 16, 3)]
RAGGED = [(1, 1, 1, 1), (9, 37, 21, 2), (4, 16, 32, 1)]
OPERATIONS = {
    "matmul": lambda type_: dense_matmul(type_, rows * images, columns, terms),
    "convolution": lambda type_: dense_convolution(type_, images, terms, rows, columns),
}


def build(machine, operation, known, keyword):
    table = with_processors(CpuTarget().capabilities if machine == "cpu" else TABLES[machine], 2)
    case = OPERATIONS[operation](F32 if machine == "cpu" else BF16)
    choice = RandomChoice(Random(0), keyword)
    program = lowered(case, table, choice, known)
    assert choice.took(keyword)

    def run(sizes):
        bound = dict(zip(SYMBOLS, sizes, strict=True))
        return assert_right(case, program, target_for(machine, table), sizes=bound)

    return program, run


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("machine", "keyword"),
    [("cpu", "plain"), ("cpu", "tiled"), ("cpu", "packed"), ("sm90", "mma"), ("sm90", "repack b")],
)
def test_without_facts_a_program_takes_any_sizes(machine, keyword, operation):
    program, run = build(machine, operation, None, keyword)
    assert not program.requirements
    for sizes in RAGGED:
        run(sizes)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("machine", "keyword"), [("cpu", "tiled"), ("sm90", "wgmma")])
def test_a_program_requires_the_facts_that_it_relied_on(machine, keyword, operation):
    program, run = build(machine, operation, FACTS, keyword)
    assert FACTS.implies(program.requirements)
    for sizes in ALIGNED:
        run(sizes)
    # Sizes that break the facts, but not the requirements, must work too.
    for sizes in RAGGED:
        if program.requirements.first_failure(dict(zip(SYMBOLS, sizes, strict=True))) is None:
            run(sizes)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_facts_earn_tma_copies_and_are_checked(operation):
    _, run = build("sm90", operation, FACTS, "wgmma")
    assert run(ALIGNED[1]).counts["TmaCopy"]
    with pytest.raises(ExecutionError, match="break the requirement"):
        run(RAGGED[1])


@pytest.mark.parametrize(("machine", "keyword"), [("sm90", "wgmma"), ("sm80", "mma")])
def test_a_split_sum_of_unknown_length_leaves_no_part_empty(machine, keyword):
    length, table = Var("length", INDEX, (1, 2**18, 1), 640), with_processors(TABLES[machine], 4)
    a, b = Tensor("a", BF16, (16, length), (1, 0)), Tensor("b", BF16, (length, 16))
    case = matmul_case(a, b, Tensor("c", BF16, (16, 16)))
    program = lowered(case, table, cheapest_with(keyword, "splits"))
    assert not program.requirements
    for size in (1, 65, 300):
        assert_right(case, program, target_for(machine, table), sizes={length: size})


def test_a_strided_data_gradient_takes_images_too_small_for_some_phases():
    size, last = Var("size", INDEX, (1, 64, 1), 9), (0, 2, 3, 1)
    grad_y = Tensor("y", F32, (1, 4, 1, (size + 1) // 2), last)
    w, grad_x = Tensor("w", F32, (4, 4, 3, 3)), Tensor("x", F32, (1, 4, 1, size), last)
    case = convolution_case("conv_backward_data", grad_y, w, grad_x, (2, 2), (1, 1), (1, 1))
    program = lowered(case, CpuTarget().capabilities)
    for n in (1, 2, 9):
        shape, window = (1, 4, 1, n), {"stride": 2, "padding": 1}
        meaning = partial(reference.conv_backward_data, x_shape=shape, **window)
        assert_right(replace(case, meaning=meaning), program, CpuTarget(), sizes={size: n})


@pytest.mark.parametrize("cache_kib", [512, 1024])
def test_a_sum_of_unknown_length_leaves_room_for_every_panels_sums(cache_kib):
    table = replace(AVX2, rates=replace(AVX2.rates, processors=2, far_cache_bytes=cache_kib << 10))
    case = OPERATIONS["matmul"](F32)
    # A quarter each for the sums and their carries, and the operands' blocks fit the cache.
    most_bytes = table.staging_bytes // 2 + table.rates.far_cache_bytes
    for seed in range(4):
        choice = RandomChoice(Random(seed), "packed")
        assert lowered(case, table, choice).kernels[-1].staging_bytes <= most_bytes
        assert choice.took("packed")

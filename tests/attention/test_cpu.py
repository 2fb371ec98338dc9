"""The CPU's own kernels: each instruction set, each form, and what depends on their blocks."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.attention.support import BF16, CASES, Case, drawn, error, wide
from tests.cpu.stand_ins import target_named
from tests.lang.support import steered
from tests.schedules.forcing import with_processors
from tilewright.targets.cpu.isa import INSTRUCTION_SETS
from tilewright.targets.interpreter.target import InterpreterTarget

RAGGED = Case(83, 300, 40, (1,), 2, 1, 24, {"causal": "end", "key_lengths": np.array([270])})
SMALL = Case(37, 45, 6, (1,), 1, value_size=20, options={"window": (9, 3)})


def taking(target, *words, without=()):
    def shortlist(candidates):
        return [x for x in candidates if {*words} <= {*x.kind} and {*without}.isdisjoint(x.kind)]

    return steered(target, shortlist)


@pytest.fixture
def many_threads():
    usual = tw.get_num_threads()
    tw.set_num_threads(4)
    yield
    tw.set_num_threads(usual)


@pytest.mark.parametrize(
    ("name", "dtype", "family"),
    [
        ("cpu-amx", BF16, "amx"),
        ("cpu-avx512-bf16", BF16, "dot"),
        ("cpu-avx2", BF16, "fma"),
        ("cpu-neon", np.float32, "fma"),
    ],
)
def test_each_kind_of_multiply(name, dtype, family):
    RAGGED.check(dtype, taking(target_named(name), family, without=["split"]), backward=True)


@pytest.mark.parametrize(("name", "dtype"), [("cpu-amx", BF16), ("cpu-avx2", np.float32)])
@pytest.mark.parametrize("words", [["strips"], ["decoding"]])
def test_no_staged_byte_is_read_before_it_is_written(name, dtype, words):
    target = InterpreterTarget(with_processors(INSTRUCTION_SETS[name].table, 1))
    case = SMALL if "strips" in words else replace(SMALL, queries=3)
    case.check(dtype, taking(target, *words), backward="strips" in words)


@pytest.mark.parametrize("keys", [150, 49])
def test_a_bias_of_bfloat16(keys):
    Case(70, keys, 8, (1,), options={"mask": drawn(2, 70, keys, dtype=BF16)}).check(BF16)


@pytest.mark.usefixtures("many_threads")
def test_few_heads_are_split_among_threads():
    case = Case(300, 280, 16, (1,), 1, options={"causal": True})
    case.check(target=taking(target_named("cpu"), "strips", "split"), backward=True)


@pytest.mark.parametrize("name", ["window", "lengths", "bias of keys", "relative", "odd sizes"])
def test_decoding_takes_every_option(name):
    replace(CASES[name], queries=3).check(target=taking(target_named("cpu"), "decoding"))


def test_decoding_with_as_many_queries_as_registers_can_hold():
    Case(1, 65, 20, (1,), 7, 1).check(target=taking(target_named("cpu-avx2"), "decoding"))


@pytest.mark.parametrize(("form", "queries"), [("decoding", 2), ("strips", 70)])
def test_blocks_that_a_boolean_mask_hides_are_skipped(form, queries):
    mask = np.ones((queries, 700), bool)
    mask[:, 100:600], mask[1] = False, False
    case = Case(queries, 700, 16, (1,), 1, options={"mask": mask})
    q, k, v, _ = case.arrays(np.float32)
    target = taking(target_named("cpu"), form)
    case.check(target=target)
    clean = tw.attention(q, k, v, mask=mask, target=target)
    v[..., 350, :] = np.nan  # which a weight of zero would not cancel
    np.testing.assert_array_equal(tw.attention(q, k, v, mask=mask, target=target), clean)


@pytest.mark.parametrize("form", ["decoding", "strips"])
def test_both_forms_keep_the_contract_over_many_keys(form):
    q, k = np.zeros((1, 2, 8), np.float32), np.zeros((1, 2**18 + 5, 8), np.float32)
    target = taking(target_named("cpu"), form, without=["split"])
    np.testing.assert_allclose(tw.attention(q, k, k + 0.1, target=target), 0.1, rtol=5e-6)


def test_gradients_that_sum_many_equal_terms_keep_the_contract():
    queries = 2**17 + 3
    q, k = np.zeros((1, queries, 4), np.float32), drawn(1, 3, 4)
    target = taking(target_named("cpu"), "strips", without=["split"])
    result, lse = tw.attention(q, k, k, return_lse=True, target=target)
    grad_v = tw.attention_backward(q + 0.1, q, k, k, result, lse, target=target)[2]
    np.testing.assert_allclose(grad_v, 0.1 * queries / 3, rtol=5e-6)


def test_the_gradient_of_a_bias_that_many_sequences_share():
    options = {"mask": drawn(2, 21, 19), "causal": True}
    Case(21, 19, 4, (150,), 2, 1, options=options, wrt=("mask",)).check(backward=True)


def test_one_kernel_makes_the_gradients_for_any_lengths():
    counts = []
    for batch, queries, keys in [(2, 20, 20), (3, 30, 30), (2, 41, 41), (3, 9, 300), (2, 333, 13)]:
        case = Case(queries, keys, 10, (batch,), 4, 2, options={"causal": "end"})
        case.check(BF16, backward=True)
        counts.append(tw.cache_info().compiled + tw.cache_info().loaded)
    assert counts[2] == counts[-1]


def test_a_nan_in_one_query_reaches_only_its_row():
    q, k, v, _ = CASES["plain"].arrays(BF16)
    clean = tw.attention(q, k, v)
    q[0, 1, 17, 3] = np.nan
    result = tw.attention(q, k, v)
    assert np.isnan(result[0, 1, 17].astype(np.float32)).all()
    result[0, 1, 17] = clean[0, 1, 17]
    assert error(result, wide(clean)) == 0

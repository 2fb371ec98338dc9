"""Spec items A1 and A2: facts about sizes, and what they prove."""

import pytest

from tilewright.errors import KernelError
from tilewright.ir.expr import size_symbol
from tilewright.ir.parser import parse_requirements
from tilewright.ir.requirements import Prover, Requirements

SIZES = {name: size_symbol(name) for name in ("g", "ic", "iw", "oc", "ow")}
g, ic, iw, oc, ow = SIZES.values()


def facts(text):
    return parse_requirements(text, SIZES)


@pytest.mark.parametrize(
    "text",
    [
        "ic*iw == 12",
        "ic >= 16; ic*iw <= 100",
        "(oc*ow) % 16 == 0",
        "oc % g == 0",
        "ic == 1 or g == 1",
        "(ic == 1 or g == 1) and oc > 2",
        "",
    ],
)
def test_a1_facts_are_printed_and_parsed(text):
    assert facts(str(facts(text))) == facts(text)


@pytest.mark.parametrize("text", ["oc %", "depth == 1", "oc ** 2 == 4", "oc + 1"])
def test_a1_what_is_no_fact_is_refused(text):
    with pytest.raises(KernelError):
        facts(text)


def test_a1_merging_ignores_order_and_repeats():
    a, b = facts("oc % 8 == 0; ic >= 2"), facts("ic >= 2; g == 1")
    assert a | b == b | a == facts("g == 1; ic >= 2; oc % 8 == 0")


def test_a1_specialising_uses_known_values():
    known = facts("oc % g == 0; ic == 1 or g == 4; ic*g <= 100")
    assert known.specialised({g: 4}) == facts("oc % 4 == 0; ic <= 25")


def test_a1_reducing_drops_what_is_implied():
    known = facts("oc % 16 == 0; oc % 64 == 0; oc >= 3; ic <= 9")
    assert known.reduced() == facts("oc % 64 == 0; ic <= 9")
    assert known.reduced().implies(known)
    assert not facts("oc % 16 == 0").implies(known)


def test_a1_checking_a_problem_names_the_fact_that_fails():
    known = facts("oc % 64 == 0; ic*iw <= 100")
    assert known.first_failure({oc: 128, ic: 10, iw: 10}) is None
    assert str(known.first_failure({oc: 96, ic: 10, iw: 10})) == "oc % 64 == 0"


@pytest.mark.parametrize(
    ("known", "claim"),
    [
        ("oc % 64 == 0", "oc % 16 == 0; (oc*ow) % 16 == 0; oc >= 64"),
        ("ic % 4 == 0; iw % 2 == 0", "(ic*iw) % 8 == 0"),
        ("ic*iw <= 100", "ic <= 100"),
        ("(ic*iw) % 8 == 0", "(ic*iw*oc) % 4 == 0"),
        ("(3*iw) % 8 == 0", "iw % 8 == 0"),
        ("(3*ic*iw) % 8 == 0", "(ic*iw) % 8 == 0; (3*ic*iw) % 4 == 0"),
        ("ic == 4 or ic == 8", "ic % 4 == 0"),
        ("g == 1", "ic == 1 or g == 1; oc % g == 0"),
    ],
)
def test_a2_proofs(known, claim):
    assert facts(known).implies(facts(claim))


@pytest.mark.parametrize(
    ("known", "claim"),
    [
        ("oc % 16 == 0", "oc % 64 == 0"),
        ("(ic*iw) % 8 == 0", "ic % 2 == 0"),
        ("(6*iw) % 8 == 0", "iw % 8 == 0"),
        ("(3*iw + 1) % 8 == 0", "iw % 2 == 0"),
        ("ic*iw <= 100", "ic <= 99"),
        ("ic*iw >= 100", "ic >= 2"),
        ("ic == 1 or g == 1", "g == 1"),
    ],
)
def test_a2_what_does_not_follow_is_not_proved(known, claim):
    assert not facts(known).implies(facts(claim))


def test_a2_constants_cancel():
    assert facts("(2*ic) % 16 == 0") == facts("ic % 8 == 0")


@pytest.mark.parametrize(
    ("known", "claim"),
    [
        ("oc <= 10", "oc % 16 == 0"),
        ("oc == 24", "oc % 16 == 0"),
        ("oc == 24", "oc == 25"),
        ("oc % 16 == 0", "oc*ow <= 8"),
        ("oc*ow <= 8", "oc % 16 == 0"),
    ],
)
def test_a2_quirk_a_fact_that_contradicts_the_known_ones_is_not_assumed(known, claim):
    (fact,), sizes = facts(claim), frozenset(SIZES.values())
    assert Prover(Requirements(), sizes).requires(fact)
    prover = Prover(facts(known), sizes)
    assert not prover.requires(fact)
    assert prover.known == facts(known)


def test_a2_a_divisor_stays_positive_when_facts_simplify_its_expression():
    tiles = (oc + 63) // 64
    value = (iw % tiles * 16 + oc) % 16 + iw // tiles
    assert facts("oc % 16 == 0").simplify(value) is iw // tiles

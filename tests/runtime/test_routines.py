"""Terms as native code evaluates them, against Python's integers."""

import itertools

import pytest

from tilewright.targets import host_program
from tilewright.targets.cpu.executing import Routines
from tilewright.targets.routines import Assembler

NUMBERS = (-9, -4, -1, 0, 1, 2, 3, 4, 7, 641, 4096, 2**31 - 1)
BINARY = ("+", "*", "/", "%", "min", "max", "&", "|", "^", "<", "==", "within")
TERMS = [
    *([name, "a", "b"] for name in BINARY),
    ["+", 0, "a", ["*", 2, "b", "b"], "a"],
    ["not", "a"],
    ["select", "a", "b", 5],
    ["magic", "b"],
    ["div_magic", ["max", "a", 0], ["magic", "b"]],
]


def evaluator(term):
    code = Assembler(2)
    word = code.term(term, dict(zip("ab", code.sizes, strict=True)))
    routines = Routines(code, [code.take()])
    frame = routines.take_frame()

    def evaluate(a, b):
        routines.fill(frame, 0, routines.addresses[0], 0, a, b)
        assert routines.execute(frame) == 0
        return frame[word]

    return evaluate


def with_numbers(term, numbers):
    if isinstance(term, list):
        return [term[0], *(with_numbers(operand, numbers) for operand in term[1:])]
    return numbers.get(term, term)


def test_every_operator_is_tried():
    assert {term[0] for term in TERMS} == set(host_program._OPERATORS)


@pytest.mark.parametrize("term", TERMS, ids=str)
def test_a_term_has_its_value_whether_computed_or_folded(term):
    evaluate = evaluator(term)
    for a, b in itertools.product(NUMBERS, repeat=2):
        numbers, got = {"a": a, "b": b}, evaluate(a, b)
        assert got == evaluator(with_numbers(term, numbers))(0, 0)
        has_none = b <= 0 if "magic" in term[0] else b == 0 and term[0] in "/%"
        assert has_none or got == host_program.evaluate(term, numbers)


def test_large_values_neither_wrap_nor_trap():
    assert evaluator(["*", "a", "b"])(2**32, 2**32) == 2**63 - 1
    assert evaluator(["+", "a", "b"])(2**62, 2**62) == 2**63 - 1
    assert evaluator(["%", "a", "b"])(-(2**63), -1) == 0

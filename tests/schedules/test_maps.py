"""Element-wise steps whose inputs lie otherwise than their result."""

import itertools
from dataclasses import replace

import pytest

from tests.schedules.cases import Tensor, convolution_case, reorder_case
from tests.schedules.forcing import TABLES, lowered
from tests.schedules.running import assert_right
from tilewright.ir.types import BF16, F32
from tilewright.targets.interpreter.target import InterpreterTarget

SM80 = TABLES["sm80"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_transposing_copy(order):
    case = reorder_case(Tensor("x", F32, (17, 3, 35), order), Tensor("y", BF16, (17, 3, 35)))
    assert_right(case, lowered(case, SM80), InterpreterTarget(SM80))


def test_a_bias_is_broadcast_into_the_gaps_of_a_transposed_convolution():
    """It is contiguous along the result's rows, as the source of a transposing copy is."""
    x, w = Tensor("x", F32, (1, 2, 10)), Tensor("w", F32, (2, 24, 1))
    case = convolution_case("conv_transpose", x, w, Tensor("y", F32, (1, 24, 19)), [2], [0], [1])
    case = replace(case, bias=Tensor("bias", F32, (24, 1)))
    assert_right(case, lowered(case, SM80), InterpreterTarget(SM80))

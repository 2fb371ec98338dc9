"""Reductions with too few results to give each lane its own."""

import pytest

from tests.schedules.cases import Tensor, reduce_case
from tests.schedules.forcing import TABLES, lowered, with_processors
from tests.schedules.running import assert_right
from tilewright.ir.types import BF16, F32
from tilewright.targets.interpreter.target import InterpreterTarget


@pytest.mark.parametrize("processors", [2, 108])
@pytest.mark.parametrize("terms", [9, 27, 70, 300])
@pytest.mark.parametrize("kept", [(), (3,), (19,), (5, 6)], ids=str)
def test_lanes_share_the_sums(kept, terms, processors):
    table = with_processors(TABLES["sm80"], processors)
    x, y = Tensor("x", BF16, (terms, *kept)), Tensor("y", F32, kept, gap=3)
    case = reduce_case(x, y, (0,), "min")
    assert_right(case, lowered(case, table), InterpreterTarget(table))

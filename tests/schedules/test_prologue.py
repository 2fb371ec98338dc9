"""Quantised operands that the product's own kernel turns into floats."""

import numpy as np
import pytest

import tilewright as tw
from tests.lang.support import BF16, aligned, assert_close, normal, steered, wide
from tests.schedules.forcing import TABLES, cheapest_with, target_for


@pytest.mark.parametrize("machine", ["cpu", "sm90", "sm80", "pvc"])
@pytest.mark.parametrize(("sizes", "dtype"), [((8, 64, 40), BF16), ((3, 21, 7), np.float32)])
def test_a_zero_point_adds_nothing_past_the_end_of_the_sum(sizes, dtype, machine):
    m, k, n = sizes
    x, values = normal(m, k, dtype=dtype), aligned(normal(k, n) * 9, np.int8)
    scale, zero = aligned(2.0 ** -(np.arange(k) % 3))[:, None], np.full((k, 1), 3, np.int8)
    target = steered(target_for(machine, TABLES.get(machine)), cheapest_with("prologue"))
    got = tw.matmul(x, tw.Quantized(values, scale, zero), target=target)
    assert_close(got, wide(x)[0] @ ((wide(values)[0] - 3) * scale), 5e-3 if dtype is BF16 else 1e-5)

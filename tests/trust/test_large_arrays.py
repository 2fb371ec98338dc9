"""Calls on arrays past 2^31 and 2^32 elements, with every result checked. They need 9 GB."""

import pytest

from tests.api.support import every_device

large_arrays = pytest.importorskip("scripts.large_arrays", reason="needs PyTorch")
every_problem = pytest.mark.parametrize("name", large_arrays.PROBLEMS)


@pytest.mark.slow
@every_device
@every_problem
@pytest.mark.parametrize("power", [31, 32])
def test_every_result_is_right(name, power, device):
    call, is_right = large_arrays.prepared(large_arrays.PROBLEMS[name], 2**power, device)
    assert is_right(call())


@pytest.mark.parametrize("name", ["one signal", "reduce"])
def test_one_wrong_result_is_seen(name):
    call, is_right = large_arrays.prepared(large_arrays.PROBLEMS[name], 2**10, "cpu")
    result = call()
    assert is_right(result)
    result[..., -1] += 1
    assert not is_right(result)

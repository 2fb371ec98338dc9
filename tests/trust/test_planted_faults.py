"""The faults of `scripts/plant_faults.py` still fit the source, and the tests catch them."""

import pytest

from scripts.plant_faults import FAULTS, catcher, planted

each_fault = pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)


@each_fault
def test_it_has_one_place_and_leaves_valid_python(fault):
    assert compile(planted(fault), fault.file, "exec")


@pytest.mark.slow
@each_fault
def test_it_is_caught(fault):
    assert catcher(fault)

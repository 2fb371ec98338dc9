"""All of the language, on the CPU and on the interpreter with each GPU's table."""

import pytest

from tests.lang.kernels import CASES
from tests.lang.support import TARGETS, assert_close


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_a_kernel_is_right(make, target):
    kernel, arguments, wanted = make()
    kernel(*arguments, target=target)
    for position, want in wanted.items():
        assert_close(arguments[position], want)

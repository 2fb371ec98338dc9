"""When staging buffers share memory."""

import pytest

from tests.passes.kernels import GROUP, PLAIN, SOURCE, counter, kernel_of, loop, register, store
from tilewright.errors import KernelError
from tilewright.ir.expr import ZERO, Address, Buffer
from tilewright.ir.stmt import Alloc, Barrier, CopyAsync, If, InitMbarrier, Queue, Wait
from tilewright.ir.types import F32, Space
from tilewright.passes.assign_staging import assign_staging

FIRST = Buffer("first", F32, 100, Space.STAGING, 128)
SECOND = Buffer("second", F32, 50, Space.STAGING, 128)
USE_FIRST, USE_SECOND = (store(register("x"), 0, pointer=Address(b)) for b in (FIRST, SECOND))
COPY = CopyAsync(Address(FIRST), SOURCE, ZERO, 16)
ALL = Barrier(ZERO, 4)

CASES = {
    "barrier": (4, (USE_FIRST, ALL, USE_SECOND), 0),
    "no barrier": (4, (USE_FIRST, USE_SECOND), 512),
    "partial barrier": (4, (USE_FIRST, Barrier(ZERO, 2), USE_SECOND), 512),
    "barrier in a branch": (4, (USE_FIRST, If(GROUP < 1, (ALL,)), USE_SECOND), 512),
    "barrier in a loop": (4, (loop(counter("i", 2), USE_FIRST, ALL, USE_SECOND),), 512),
    "used again": (4, (USE_FIRST, ALL, USE_SECOND, ALL, USE_FIRST), 512),
    "copy in flight": (4, (COPY, ALL, USE_SECOND), 512),
    "copy landed": (4, (COPY, Wait(Queue.COPY, 0), ALL, USE_SECOND), 0),
    "mbarrier": (4, (InitMbarrier(Address(FIRST), 1), ALL, USE_SECOND), 512),
    "lone subgroup": (1, (USE_FIRST, USE_SECOND), 0),
    "lone subgroup that copies": (1, (COPY, USE_SECOND), 512),
}


@pytest.mark.parametrize(("subgroups", "body", "offset"), CASES.values(), ids=CASES)
def test_buffers_share_only_when_separated(subgroups, body, offset):
    kernel = kernel_of(Alloc(FIRST), Alloc(SECOND), *body, subgroups=subgroups)
    assert assign_staging(kernel, PLAIN).staging_offsets == {FIRST: 0, SECOND: offset}


def test_too_much_staging_is_refused_with_the_sizes():
    kernel = kernel_of(Alloc(Buffer("panel", F32, 10**7, Space.STAGING)))
    sizes = rf"40000000 bytes .*panel 40000000.* has {PLAIN.staging_bytes}"
    with pytest.raises(KernelError, match=sizes):
        assign_staging(kernel, PLAIN)

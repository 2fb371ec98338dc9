"""A model of two graphs, the second of which has a size that the first computes."""

import subprocess

import numpy as np
import pytest

from tests.export.models import BAD_INDEX, BAD_POINTER, BAD_SIZE, OK, TOO_SMALL, Built, aligned
from tests.export.programs import HOPPER, needed
from tilewright.export import models
from tilewright.export.graphs import Axis, Graph, Reading, Sizing
from tilewright.graph.nodes import Input
from tilewright.graph.ops import lookups, maps, reductions, views
from tilewright.graph.ops.sizes import size_variable
from tilewright.ir.types import F32, S32
from tilewright.runtime.arrays import HOST
from tilewright.runtime.graph_runners import Given, Wanted

TABLE = aligned(np.linspace(1, 2, 9, dtype=np.float32).tobytes()).view(np.float32)


def export(path, target):
    """`TABLE[ids] + arange(ids.sum())[:, None]`, which was traced with a `mode` of 0.5."""
    length, count = size_variable("length", 3), size_variable("count", 6)
    ids = Given(Input((length,), S32, ()), (1,), name="ids")
    mode = Given(Input((2,), F32, ()), (1,), name="mode")
    table = Given(Input((9,), F32, ()), (1,), is_frozen=True)
    found = views.gather(table.node, (length,), [ids.node])
    first = Graph(
        [ids, table],
        [Wanted(found, (1,)), Wanted(reductions.reduce(ids.node, [0]), (1,))],
        Sizing({"length": Axis(3)}, {length: "length"}),
        [0, TABLE.ctypes.data],
        HOST,
        None,
        check=lookups.none_of(lookups.outside(table.node, [ids.node], False)),
        readings=[Reading(mode.node, 1, 0.5)],
        stored=[row := Input((length,), F32, ()), total := Input((1,), S32, ())],
    )
    steps = views.along(maps.cast(maps.counting(count), F32), 0, 2)
    second = Graph(
        [Given(row, (1,))],
        [Wanted(maps.mapped(lambda a, b: a + b, steps, row), (length, 1), "sums")],
        Sizing({"length": Axis(3), "count": Axis(6)}, {length: "length", count: "count"}),
        [0],
        HOST,
        None,
        readings=[Reading(total, 0, "count")],
    )
    return models.export([mode, ids], [first, second], path, "two graphs", target)


def test_a_size_from_data_takes_a_capacity_and_is_returned(tmp_path):
    export(tmp_path / "net", "cpu")
    built, size = Built(tmp_path / "net"), np.zeros(1, np.int64)

    def call(ids, capacity, mode=0.5, found=size):
        arrays = (aligned(x.tobytes()) for x in (np.float32([0, mode]), np.int32(ids)))
        status, (sums,) = built(*arrays, sizes=(len(ids), capacity), found=[found])
        return status, sums.view(np.float32)

    for ids, capacity in (([1, 2, 3], 6), ([8, 0, 4, 4, 7], 100)):
        status, sums = call(ids, capacity)
        want = (TABLE[ids] + np.arange(sum(ids), dtype=np.float32)[:, None]).ravel()
        assert (status, size[0], len(sums)) == (OK, sum(ids), capacity * len(ids))
        np.testing.assert_array_equal(sums[: want.size], want)
        assert np.isnan(sums[want.size :]).all()
    status, sums = call([5, 5], 9)
    assert (status, size[0]) == (TOO_SMALL, 10)
    assert np.isnan(sums).all()
    assert call([9, 1], 20)[0] == BAD_INDEX
    assert call([1, 1], 4, found=None)[0] == BAD_POINTER
    assert [call([0, 0], 4)[0], call([1, 1], 4, 0.25)[0], call([1, 1], 2000)[0]] == [BAD_SIZE] * 3


@pytest.mark.slow
def test_it_builds_for_cuda(tmp_path):
    export(tmp_path / "net", "cuda-sm90")
    call = "tw_net(0, 0, 0, 3, 6, &count, 0, 0, 0)"
    (tmp_path / "main.c").write_text(
        f'#include "net.h"\nint64_t count;\nint main() {{ return {call}; }}'
    )
    subprocess.run([needed("nvcc"), *HOPPER, "main.c", "net.cu"], cwd=tmp_path, check=True)
    assert subprocess.run("./a.out", cwd=tmp_path, check=False).returncode == BAD_POINTER

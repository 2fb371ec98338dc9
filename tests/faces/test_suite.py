"""Suites, and what is worked out from them: floors, peers' calls and means."""

import csv
import json

import pytest

from tilewright.bench.calls import Expectation, call_for
from tilewright.bench.comparison import Comparison, summarise
from tilewright.bench.devices import Host
from tilewright.bench.outcome import Outcome
from tilewright.bench.peers import peers_for
from tilewright.bench.roofline import H100
from tilewright.bench.runner import attempt
from tilewright.bench.suite import load_suite
from tilewright.errors import ArgumentError
from tilewright.problems.tasks import Options, Task

CONV = {"op": "conv", "x": [1, 4, 9], "w": [6, 4, 3]}


@pytest.fixture
def load(tmp_path):
    def load_records(*records):
        (tmp_path / "suite").write_text("\n\n".join(map(json.dumps, records)))
        return load_suite(str(tmp_path / "suite"))

    return load_records


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_the_built_in_suites_are_whole(name):
    entries = load_suite(name)
    assert len({entry.case.name for entry in entries}) == 46
    assert sum(entry.family == "dense" for entry in entries) == 10


def test_the_h100s_floors_are_the_published_ones(shared):
    with (shared / "notes/h100-peers.csv").open() as file:
        published = {row["name"]: float(row["floor"]) for row in csv.DictReader(file)}
    for entry in load_suite("gpu"):
        size_bytes = call_for(Task(entry.case, types="bf16")).size_bytes
        floor_us = H100.floor_seconds(entry.case.flops, size_bytes) * 1e6
        assert floor_us == pytest.approx(published[entry.case.name], abs=0.06), entry.case.name


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ([1], "one JSON object a line"),
        (CONV | {"op": "pool"}, '"op" must be one of'),
        (CONV | {"strides": 2}, "unknown key 'strides'"),
        (CONV | {"x": [1, 4, "9"]}, '"x" must hold whole numbers'),
        (CONV | {"stride": [1, 1]}, "each of 1 spatial axes"),
        (CONV | {"stride": 0}, "from 1 up"),
        (CONV | {"groups": 2}, "does not fit"),
        (CONV | {"dilation": 5}, "no output is left"),
        (CONV | {"name": 5}, "must be strings"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line(load, record, reason):
    with pytest.raises(ArgumentError, match=f"suite:3: .*{reason}"):
        load(CONV, record)


@pytest.mark.parametrize("direction", ["fwd", "bwd_d", "bwd_w"])
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "record",
    [
        CONV | {"stride": 2, "padding": 1},
        {"op": "conv", "x": [2, 4, 9, 8], "w": [6, 2, 3, 2], "dilation": [2, 1], "groups": 2},
        {"op": "conv", "x": [1, 3, 4, 5, 6], "w": [4, 3, 3, 1, 1], "padding": [1, 0, 0]},
        {"op": "conv_transpose", "x": [2, 4, 5], "w": [4, 3, 4], "stride": 2, "padding": 1},
        {"op": "conv_transpose", "x": [2, 4, 5, 3], "w": [4, 3, 2, 2], "stride": 2, "groups": 2},
        {"op": "matmul", "x": [5, 7], "w": [7, 9]},
        {"op": "matmul", "x": [3, 5, 7], "w": [3, 7, 9]},
    ],
)
def test_the_cpu_peer_computes_the_same_problem(load, record, layout, direction):
    (entry,), peers = load(record), peers_for(Host())
    task = Task(entry.case, "fwd" if record["op"] == "matmul" else direction, layout=layout)
    if peers.name(task) is None:
        pytest.skip("no peer for this operation is installed")
    call = call_for(task)
    arrays = Host().random_inputs(call)
    result = peers.comparable(task, peers.contender(task, *arrays)())
    assert Expectation(call, arrays).judge(result).ok


@pytest.mark.parametrize(
    ("descriptor", "direction", "prepacked"),
    [
        ("ic3oc4ih5kh2", "bwd_w", False),
        ("ic1oc4ih5kh2", "fwd", False),
        ("ic1oc4ih5kh2", "fwd", True),
        ("ic3oc1ih5kh2", "bwd_d", False),
        ("ic3oc4ih2kh2", "bwd_d", False),
    ],
)
def test_our_result_is_channels_last_like_the_peers(descriptor, direction, prepacked):
    (task,) = Options().updated("dir", direction).tasks(descriptor)
    call = call_for(task)
    arrays = Host().random_inputs(call)
    first = attempt(call, arrays, Expectation(call, arrays), "cpu", Host(), prepacked=prepacked)
    assert first.outcome.status == "ok"
    assert first.result.strides[1] == first.result.itemsize
    assert first.contender() is not first.result


def test_layouts_hold_the_same_values_at_other_strides():
    first, last = (
        Host().random_inputs(call_for(task))
        for task in Options(layouts=("first", "last")).tasks("mb2ic3oc4ih5iw6kh1kw2")
    )
    assert [array.strides for array in first] == [(360, 120, 24, 4), (24, 8, 8, 4)]
    assert [array.strides for array in last] == [(360, 4, 72, 12), (24, 4, 24, 12)]
    assert all((a == b).all() for a, b in zip(first, last, strict=True))


def test_best_layout_gives_each_side_its_better_one_and_gaps_are_counted(load):
    (entry,) = load(CONV)

    def comparison(first, last, peer_first, peer_last):
        ours = {"first": Outcome("ok", seconds=first), "last": Outcome("ok", seconds=last)}
        return Comparison(entry, 1.0, "peer", ours, {"first": peer_first, "last": peer_last})

    means = summarise([comparison(2, 4, 32, 8), comparison(None, 2, 5, 2)], ["first", "last"])
    assert [(mean.layout, mean.compared, mean.speedup) for mean in means] == [
        ("first", 1, pytest.approx(16)),
        ("last", 2, pytest.approx(2**0.5)),
        ("best", 2, pytest.approx(2)),
    ]
    assert means[-1].share_of_roofline == pytest.approx(0.5)


def test_no_share_of_the_roofline_is_claimed_where_it_is_no_bound():
    entry = load_suite("cpu")[0]

    def timed(schedule, seconds, **others):
        ours = {"last": Outcome("ok", schedule=schedule, seconds=seconds)}
        return Comparison(entry, 1.0, "peer", ours, {"last": 8.0}, **others)

    comparisons = [timed("tiled/fma", 4.0), timed("winograd", 2.0), timed("sliding", 0.9)]
    comparisons.append(timed("staged/dot", 2.0, has_roofline=False))
    assert [c.share_of_roofline("best") for c in comparisons] == [0.25, None, None, None]
    (mean,) = summarise(comparisons, ["last"])
    assert (mean.timed, mean.compared, mean.share_of_roofline) == (4, 4, pytest.approx(0.25))

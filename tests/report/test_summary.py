"""What a plan opens with."""

import re

import pytest

import tilewright as tw
from tests.runtime.tuned_calls import array, product

SM90_FLOPS, SM90_BYTES = 132 * 1.7e9 * 4096, 1.7e9 * 1750


def opening(plan):
    return dict(line.split(": ", 1) for line in str(plan).splitlines()[:4])


def microseconds(text):
    number, unit = re.search(r"([0-9.]+) ([um])s", text).groups()
    return float(number) * (1000 if unit == "m" else 1)


def matrices(m, k, n):
    return array("bfloat16", m, k), array("bfloat16", k, n), array("bfloat16", m, n)


@pytest.mark.parametrize("in_lang", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n", "limit"),
    [(4096, 4096, 4096, "compute"), (16, 8192, 16384, "memory"), (64, 64, 64, "latency")],
)
def test_the_estimate_and_the_limit_follow_the_roofline(m, k, n, limit, in_lang):
    a, b, c = matrices(m, k, n)
    plan = tw.explain(*((product, a, b, c) if in_lang else (tw.matmul, a, b)), target="cuda-sm90")
    lines = opening(plan)
    assert list(lines) == ["main kernel", "estimated time", "occupancy", "limit"]
    assert lines["main kernel"] == plan.schedule
    assert lines["limit"].split()[0] == limit
    floor = 1e6 * max(2 * m * k * n / SM90_FLOPS, 2 * (m * k + k * n + m * n) / SM90_BYTES)
    assert 0.85 * floor < microseconds(lines["estimated time"]) < 2 * floor + 10


def test_occupancy_counts_the_processors_that_have_work():
    small, large = (
        opening(tw.explain(tw.matmul, *matrices(n, 64, n)[:2], target="cuda-sm90"))["occupancy"]
        for n in (16, 8192)
    )
    assert int(re.search(r"on (\d+) of 132", small)[1]) < 10
    assert "on 132 of 132" in large


def test_a_split_sum_is_named_by_its_product():
    lines = opening(tw.explain(tw.matmul, *matrices(128, 2**16, 128)[:2], target="cuda-sm90"))
    assert "mma" in lines["main kernel"]
    assert "with 1 other kernel" in lines["estimated time"]


def test_a_reduction_has_a_lower_bound():
    lines = opening(tw.explain(tw.reduce, array("float32", 4096, 4096), 0, target="cuda-sm90"))
    assert lines["estimated time"].startswith("at least")
    assert microseconds(lines["estimated time"]) == pytest.approx(2**26 / SM90_BYTES * 1e6, 0.05)
    assert lines["limit"].startswith("memory")


@pytest.mark.parametrize("target", ["cpu", "xe-pvc"])
def test_the_page_opens_as_the_text_does(target):
    plan = tw.explain(tw.matmul, *matrices(256, 256, 256)[:2], target=target)
    top = plan.html().partition("<nav>")[0]
    assert re.findall("<li>(.*?)</li>", top) == str(plan).splitlines()[:4]

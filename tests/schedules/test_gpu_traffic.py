"""How a GPU's lanes meet memory: what the cost model counts, and how wide the accesses are."""

import re

import pytest

import tilewright as tw
from tests.schedules.cases import Tensor
from tilewright.ir.types import BF16
from tilewright.runtime.arrays import Placeholder
from tilewright.schedules import select
from tilewright.schedules.analysis.footprint import Footprint, Reach
from tilewright.schedules.cost.group_shapes import FetchCosts, fetch_clocks
from tilewright.schedules.rewrites.operand_forms import Fetch, Supply
from tilewright.targets.cuda.table import SM90
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View


@pytest.mark.parametrize(
    ("columns", "lanes", "width", "want"),
    [
        (64, [("column", 2, 32)], 2, Reach(addresses=32, sectors=4, lines=1, bank_passes=1)),
        (256, [("column", 8, 32)], 8, Reach(32, 16, 4, 4)),
        (64, [("row", 1, 32)], 2, Reach(32, 32, 32, 32)),
        (66, [("row", 1, 32)], 2, Reach(32, 32, 32, 1)),  # a word of padding skews the banks
        (64, [("column", 2, 8), ("elsewhere", 1, 4)], 2, Reach(8, 1, 1, 1)),
    ],
)
def test_what_one_load_meets(columns, lanes, width, want):
    sizes = Tile(row=32, column=columns)
    pointer = Tensor("x", BF16, (32, columns)).stored.pointer
    view = View.of("x", pointer, Layout.dense(BF16, sizes), sizes)
    assert Footprint(view).reach(lanes, width, line_bytes=128) == want


def test_the_phases_of_a_row_are_stored_together(monkeypatch):
    def four_positions(*arguments, offer=select.contraction_candidates):
        return [choice for choice in offer(*arguments) if "qw4 fh2 fw2" in choice.label]

    monkeypatch.setattr(select, "contraction_candidates", four_positions)
    grad_y, w = Placeholder((32, 48, 40, 40), "bfloat16"), Placeholder((48, 1, 3, 3), "bfloat16")
    geometry = {"stride": 2, "padding": 1, "groups": 48, "target": "cuda-sm90"}
    plan = tw.explain(tw.conv_backward_data, grad_y, w, (32, 48, 80, 80), **geometry)
    assert re.search(r"store .* qw4 .*fw2: .*\(16 bytes a lane\)", str(plan))


def test_the_gradient_of_many_short_filters_gets_no_lane_for_each_tap():
    grad_y, x = (Placeholder((4, 2048, n), "bfloat16") for n in (1027, 1024))
    geometry = {"padding": 3, "groups": 2048, "target": "cuda-sm90"}
    plan = tw.explain(tw.conv_backward_weights, grad_y, x, (2048, 1, 4), **geometry)
    assert plan.schedule == "sliding"


@pytest.mark.parametrize(
    ("alignment_bytes", "terms", "lines"),
    [(256, 64, 1), (192, 32, 1), (160, 32, 1.25), (320, 64, 1.5), (96, 64, 1.75)],
)
def test_a_gathered_row_costs_the_cache_lines_that_it_meets(alignment_bytes, terms, lines):
    def clocks(alignment):
        return fetch_clocks(SM90, Supply(Fetch.IM2COL, False, alignment), 4096, 64, terms, BF16)

    further = (lines - 1) * SM90.costs[FetchCosts].straddling
    assert clocks(alignment_bytes) == pytest.approx((1 + further) * clocks(128))


def test_a_long_sum_with_few_results_is_split():
    a, b = Placeholder((64, 2048), "bfloat16"), Placeholder((2048, 1024), "bfloat16")
    assert "workspace partial" in str(tw.explain(tw.matmul, a, b, target="cuda-sm90"))

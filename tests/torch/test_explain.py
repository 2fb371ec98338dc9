"""`tw.explain` of a whole model."""

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.torch.support import Block, assert_near, compiled, frozen, holding
from tilewright.errors import ArgumentError
from tilewright.torch import optimize


@torch.no_grad()
def test_each_kernel_has_a_time_and_a_reason(route, device):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32))
    model = model.to(device).eval()
    found = tw.explain(frozen(route, model), torch.randn(8, 32, device=device))
    assert [(x.layer, x.operations, x.reason) for x in found.kernels] == [
        ("0", "addmm, gelu", "it is an input of a later matmul"),
        ("2", "addmm", "its reader reduces it"),
        ("3", "layer_norm", "it is a result of the graph"),
    ]
    assert found.kernels[2].size_bytes == 4 * (2 * 8 * 32 + 2 * 32)
    assert found.seconds == sum(x.seconds for x in found.kernels)
    assert min(x.seconds for x in found.kernels) > 0
    assert str(found).count("\n") == 4


@torch.no_grad()
def test_what_the_call_updates_is_updated_once(device):
    def forward(self, cache, at, x):
        cache.index_add_(0, at, self.block(x))
        return cache.sum()

    ours, theirs = (holding(forward, block=Block()).to(device).train() for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    at, x = torch.tensor([2, 0], device=device), torch.randn(2, 8, 5, 5, device=device)
    caches = torch.ones(2, 3, 8, 5, 5, device=device).unbind()
    caches = [cache.clone() for cache in caches]
    tw.explain(compiled(ours), caches[0], at, x)
    theirs(caches[1], at, x)
    assert_near(
        [caches[0], *(b.float() for b in ours.buffers())], [caches[1], *theirs.buffers()], 1e-2
    )


@torch.no_grad()
def test_the_page_lists_what_is_left_and_keeps_text_as_text(fresh_dynamo):
    model = holding(lambda self, x: self.layer(x).sort()[0] * 2, layer=nn.Linear(8, 8))
    found = tw.explain(compiled(model, dynamic=True), torch.randn(5, 8))
    page = found.html("<script>alert(1)</script>")
    assert "<script" not in page
    assert (page.count('class="bar"'), page.count("<h2>Graph")) == (2, 2)
    assert found.left[0].startswith("sort")
    assert "<li>sort" in page


def test_a_call_that_runs_no_graph_is_refused():
    for model in (nn.Linear(4, 4), optimize(nn.Linear(4, 4))):
        with pytest.raises(ArgumentError, match="ran no graph"):
            tw.explain(model, torch.randn(2, 4))

"""Small launches of a GPU's graph, which read their weights before the last one has ended."""

import pytest
import torch
from torch import nn

from tests.torch.support import check_outputs, compiled, frozen, holding
from tilewright.graph.partition import neighbours
from tilewright.ir import stmt as s
from tilewright.ir.types import Space
from tilewright.ir.walk import blocks_of
from tilewright.passes import pipeline
from tilewright.runtime import stored_builds

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def read_early(kernel, block, has_waited=False):
    """The pointers that some path uses before it has waited. None may start the next launch."""
    maps, found = {x.name: x.pointer for x in kernel.tensor_maps}, set()
    for stmt in block:
        has_waited |= isinstance(stmt, s.AwaitLastLaunch)
        for inner in blocks_of(stmt):
            found |= read_early(kernel, inner, has_waited)
        if not has_waited:
            assert not isinstance(stmt, s.StartNextLaunch | s.CopyAsync)
            assert not isinstance(stmt, s.Send) or stmt.pointer.type.space is Space.STAGING
            if isinstance(stmt, s.TmaCopy):
                found |= {x.name for x in maps[stmt.map_name].free}
    return found


def test_only_what_no_launch_writes_is_read_early(gpu, monkeypatch):
    def forward(m, x):
        y = m.second(m.first(x).cos() + x)
        return m.third(y) + y, y @ y.T

    kernels, lower = [], pipeline.lower_program

    def noting(*arguments):
        kernels.extend((program := lower(*arguments)).kernels)
        return program

    monkeypatch.setattr(neighbours, "_CACHED_BYTES", 2**24)
    monkeypatch.setattr(pipeline, "lower_program", noting)
    monkeypatch.setattr(stored_builds, "load", lambda *_: None)
    layers = {name: nn.Linear(320, 320) for name in ("first", "second", "third")}
    model = holding(forward, **layers).to(gpu, torch.bfloat16)
    check_outputs(frozen(compiled, model), model, torch.randn(72, 320).to(gpu, torch.bfloat16))
    early = [read_early(x, x.body) for x in kernels if x.settled is not None]
    assert early == [set(), {"b_ptr"}, {"b_ptr"}]


@pytest.mark.gpu
@pytest.mark.parametrize("is_captured", [False, True])
def test_weights_that_were_just_written_are_the_ones_read(is_captured):
    """Each layer rolls its input, so every sum is exact."""
    size, layers = 1024, 6
    model = nn.Sequential(*(nn.Linear(size, size, bias=False) for _ in range(layers))).cuda().half()
    fast, shift = compiled(model), torch.eye(size, device="cuda").half()
    x = torch.randint(-4, 5, (48, size), device="cuda").half()

    @torch.no_grad()
    def step():
        shift.copy_(shift.roll(1, 0))
        for layer in reversed(model):
            layer.weight.copy_(shift)
        return fast(x)

    y = step()
    if is_captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = step()
    for turn in range(2, 40):
        if is_captured:
            graph.replay()
        else:
            y = step()
        assert y.equal(x.roll(layers * turn, 1))

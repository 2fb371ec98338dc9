"""A graph's kernels are compiled before its first call, partly by worker processes."""

import torch

import tilewright as tw
import tilewright.torch as twt
from tilewright.runtime import side_by_side
from tilewright.runtime.worker_pool import WorkerPool


def test_what_workers_compile_is_loaded_by_the_first_call(cache_folder, monkeypatch):
    class OnlyWorkers(WorkerPool):
        def __init__(self, function, tasks, processes, **options):
            super().__init__(function, tasks, 1, **options)

        def take(self):
            return iter(())

    monkeypatch.setattr(side_by_side, "WorkerPool", OnlyWorkers)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 11, 3), torch.nn.Conv2d(11, 13, 1)).eval()
    x, before = torch.randn(1, 3, 9, 23), tw.cache_info()
    with torch.no_grad():
        y = twt.optimize(model)(x)
        torch.testing.assert_close(y, model.double()(x.double()).float())
    assert tw.cache_info().compiled == before.compiled
    assert tw.cache_info().loaded >= before.loaded + 2

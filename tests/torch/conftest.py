import pytest

import tilewright as tw
from tests.schedules.forcing import with_processors
from tilewright.graph.partition import neighbours, pairs, windows
from tilewright.runtime import graph_runners
from tilewright.runtime.plans import Plan
from tilewright.schedules.gpu.chained import candidates
from tilewright.targets.cuda.table import SM90
from tilewright.targets.interpreter.target import InterpreterTarget

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """Beside other tests, threads that spin make many small calls very slow."""
    before = torch.get_num_threads(), tw.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before[0])
    tw.set_num_threads(before[1])


@pytest.fixture(autouse=True)
def _seeded_and_exact():
    torch.manual_seed(0)
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = before


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


@pytest.fixture(params=["optimize", "compile"])
def route(request, fresh_dynamo):
    """Each way into a whole model."""
    from tests.torch.support import compiled
    from tilewright.torch import optimize

    return optimize if request.param == "optimize" else compiled


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """A device whose graphs are cut as a GPU's, with every size counting as large."""
    from tilewright.torch.aten import entries

    monkeypatch.setattr(neighbours, "_CACHED_BYTES", 0)
    monkeypatch.setattr(pairs, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(windows, "_FEWEST_POSITIONS", {True: 1, False: 1})
    monkeypatch.setattr(candidates, "_SLOWDOWN", 0)
    monkeypatch.setattr("tilewright.runtime.plans.compile_side_by_side", lambda *_: None)
    monkeypatch.setattr(entries, "failed", lambda _, reason: pytest.fail(reason))
    if request.param == "cpu":
        cut = graph_runners.cut
        monkeypatch.setattr(graph_runners, "cut", lambda given, asked, _: cut(given, asked, True))
        small = InterpreterTarget(with_processors(SM90, 1))  # so that its rings go round
        monkeypatch.setattr(graph_runners, "Plan", lambda *args: Plan(*args[:3], small))
    return request.param


@pytest.fixture
def launches(monkeypatch):
    """Those of every graph that is compiled."""
    seen, compile_launches = [], graph_runners.compile_launches

    def noting(own, *rest):
        seen.extend(own)
        compile_launches(own, *rest)

    monkeypatch.setattr(graph_runners, "compile_launches", noting)
    return seen


@pytest.fixture(scope="session")
def op_db():
    """PyTorch's descriptions of its operators, with their samples."""
    pytest.importorskip("expecttest")
    with pytest.MonkeyPatch.context() as patch:  # or no later test could set a backend's flags
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db

    return op_db

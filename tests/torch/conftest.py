import warnings

import pytest

import tilewright as tw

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


@pytest.fixture
def no_compiler(monkeypatch, fresh_dynamo):
    """As on a machine where Inductor cannot build anything, which is also much quicker."""
    monkeypatch.setattr("tilewright.torch.backend._inductor_works", lambda device_type: False)
    warnings.filterwarnings("ignore", "Inductor needs")


@pytest.fixture(params=["optimize", "compile"])
def route(request, no_compiler):
    """Each way into a whole model, with no Inductor."""
    from tests.torch.support import compiled
    from tilewright.torch import optimize

    return optimize if request.param == "optimize" else compiled


@pytest.fixture
def launches(monkeypatch):
    """Those of every graph that is compiled."""
    from tilewright.torch.aten import compiled

    seen, compile_launches = [], compiled.compile_launches

    def noting(own, *rest):
        seen.extend(own)
        compile_launches(own, *rest)

    monkeypatch.setattr(compiled, "compile_launches", noting)
    return seen

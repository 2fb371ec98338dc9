"""The device on which a test's arrays are made."""

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    jax = pytest.importorskip("jax")
    with jax.default_device(found := jax.local_devices(backend=request.param)[0]):
        yield found

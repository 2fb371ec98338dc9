"""Arrays of each library go in, and the same kind comes out."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import CALLS, draw, every_device, laid_out, to_numpy, to_torch
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.runtime.frameworks import dlpack

A, B = draw((5, 19)), draw((19, 21))
PRODUCT = reference.matmul(A, B)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def modules_after(code):
    script = f"import sys; import tilewright as tw; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_loads_nothing():
    assert not {"numpy", "tilewright.ir", "tilewright.api"} & modules_after("pass")


def test_a_numpy_call_loads_no_other_framework():
    loaded = modules_after("import numpy; tw.reorder(numpy.ones(3), 'a')")
    assert "llvmlite" in loaded
    assert not {"torch", "jax", "cupy", "cuda.bindings", "typer"} & loaded


def test_misaligned_swapped_and_read_only_numpy_arrays():
    misaligned = np.ndarray(A.shape, A.dtype, bytes(1) + A.tobytes(), offset=1)
    assert not misaligned.flags.aligned
    assert not misaligned.flags.writeable
    for _ in range(2):
        assert_close(tw.matmul(misaligned, B.astype(">f4")), PRODUCT)
    with pytest.raises(tw.ArgumentError, match="out must be aligned"):
        tw.matmul(A, B, out=np.zeros(PRODUCT.shape, ">f4"))


@every_device
def test_torch(torch, device):
    call = CALLS["conv"]
    x, w = call.draw("bfloat16")
    tensors = [to_torch(laid_out(x, "channels_last"), device), to_torch(w, device)]
    got = call.run(tensors, out_dtype=torch.float32)
    assert (got.dtype, got.device.type) == (torch.float32, device)
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert_close(to_numpy(got), call.expect([x, w]))


def test_torch_gradients_are_refused_only_while_enabled(torch):
    a, b = to_torch(A), torch.nn.Parameter(to_torch(B))
    with torch.no_grad():
        assert_close(tw.matmul(a, b).numpy(), PRODUCT)
    with pytest.raises(TypeError, match=r"b requires a gradient.*tilewright\.torch"):
        tw.matmul(a, b)


def test_autograd_notices_a_write_to_out(torch):
    out, gain = torch.zeros(PRODUCT.shape), torch.ones((), requires_grad=True)
    loss = (out * gain).sum()
    tw.matmul(to_torch(A), to_torch(B), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazily_negated_tensor(torch):
    negated = torch.complex(to_torch(A), to_torch(A)).conj().imag
    assert negated.is_neg()
    assert_close(tw.matmul(negated, to_torch(B)).numpy(), -PRODUCT)


def test_tensors_without_plain_memory_are_refused(torch):
    with pytest.raises(tw.ArgumentError, match="b is on the device meta"):
        tw.matmul(to_torch(A), to_torch(B).to("meta"))
    with pytest.raises(tw.ArgumentTypeError, match="a is a sparse"):
        tw.matmul(to_torch(A).to_sparse(), to_torch(B))
    with pytest.raises(tw.ArgumentTypeError, match="a is a traced"):
        torch.vmap(lambda row: tw.matmul(row, to_torch(B)))(to_torch(A))


@pytest.mark.gpu
def test_devices_must_agree(torch):
    with pytest.raises(tw.ArgumentError, match="a is on cuda:0, but b is on cpu"):
        tw.matmul(to_torch(A, "cuda"), to_torch(B))
    with pytest.raises(tw.ArgumentError, match="target 'cpu' needs cpu arrays"):
        tw.matmul(to_torch(A, "cuda"), to_torch(B, "cuda"), target="cpu")


@pytest.mark.gpu
def test_a_layer_first_called_in_a_graph_works_outside_it_too(torch):
    b = draw((19, 21), "int8")
    a, layer = to_torch(A, "cuda"), tw.Matmul(tw.Quantized(to_torch(b, "cuda"), 0.5, 3))
    want, graph = reference.matmul(A, b - 3.0) / 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer(a)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_close(to_numpy(layer(a)), want)
    a *= 2
    graph.replay()
    assert_close(to_numpy(captured), 2 * want)


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    call = CALLS["conv"]
    x, w = call.draw()
    channels_last = cupy.moveaxis(cupy.asarray(np.moveaxis(x, 1, -1).copy()), -1, 1)
    with cupy.cuda.Stream():
        got = call.run([channels_last, cupy.asarray(w)])
        assert got.strides[1] == got.itemsize
        assert_close(got.get(), call.expect([x, w]))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_jax(backend, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    place = jax.devices(backend)[0]
    a, b = jax.device_put((A, B), place)
    for got in (tw.matmul(a, b), tw.matmul(a, b), tw.Matmul(b)(a)):
        assert isinstance(got, jax.Array)
        assert got.devices() == {place}
        assert_close(np.asarray(got), PRODUCT)
    assert tw.matmul(a, b, out_dtype=jax.numpy.bfloat16).dtype == jax.numpy.bfloat16
    assert (np.asarray(tw.reorder(a, "ba").buffer) == A.T.ravel()).all()
    with pytest.raises(tw.ArgumentTypeError, match="a is a JAX tracer"):
        jax.jit(tw.matmul)(a, b)
    with pytest.raises(tw.ArgumentTypeError, match="out cannot be a JAX array"):
        tw.matmul(a, b, out=jax.numpy.zeros(PRODUCT.shape, device=place))


class Exported:
    """An array of a library that tilewright has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)


class WithNamespace(Exported):
    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        return WithNamespace(array)


def test_dlpack():
    assert_close(tw.matmul(Exported(A), Exported(B)), PRODUCT)
    assert_close(tw.matmul(WithNamespace(A), B).array, PRODUCT)
    out = Exported(np.zeros(PRODUCT.shape, np.float32))
    assert tw.matmul(A, B, out=out) is out
    assert_close(out.array, PRODUCT)


@pytest.mark.gpu
def test_dlpack_on_a_gpu(torch):
    a, b, out = (torch.tensor(x, device="cuda") for x in (A, B, np.zeros(PRODUCT.shape, "f4")))
    tw.matmul(Exported(a), Exported(b), out=Exported(out))
    assert_close(out.cpu().numpy(), PRODUCT)


def test_dlpack_with_a_type_that_numpy_lacks(torch):
    x = laid_out(draw((3, 5), "bfloat16"), "transposed")
    assert (tw.reorder(Exported(to_torch(x)), "ab") == x).all()


class OverTorch(WithNamespace):
    def from_dlpack(self, array):
        import torch

        return OverTorch(torch.from_dlpack(array))


class OverOldTorch(OverTorch):
    """Asks for a capsule from before DLPack 1.0."""

    def from_dlpack(self, array):
        return super().from_dlpack(array.__dlpack__())


@every_device
@pytest.mark.parametrize("library", [OverTorch, OverOldTorch])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_dlpack_hands_back_a_type_that_numpy_lacks(torch, device, library, dtype):
    x = laid_out(draw((2, 3, 4, 5), dtype), "channels_last")
    w = to_torch(np.eye(3).reshape(3, 3, 1, 1).astype(x.dtype), device)
    got = tw.conv(library(to_torch(x, device)), w, out_dtype=dtype).array
    assert (got.dtype, got.stride(1)) == (getattr(torch, dtype), 1)
    assert (got.float().cpu().numpy() == x.astype(np.float32)).all()


@pytest.mark.parametrize(
    ("dtype", "result", "library"),
    [
        ("bfloat16", "float16", "cupy"),
        ("float8_e5m2", "float16", "torch"),
        ("float32", "float8_e4m3fn", "torch"),
    ],
)
def test_a_gpus_dlpack_arrays_go_to_a_library_that_has_their_types(
    torch, dtype, result, library, monkeypatch
):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__spec__=True))
    arrays = [Exported(to_torch(draw((2, 2), name))) for name in ("float32", dtype)]
    assert dlpack._gpu_library([*arrays, result], "a") == library


@pytest.mark.gpu
def test_float8_dlpack_arrays_work_beside_cupy(torch):
    pytest.importorskip("cupy")
    for given in (torch.float8_e4m3fn, torch.float32):
        ones = OverTorch(torch.ones(16, 48, device="cuda").to(given))
        got = tw.reduce(ones, 1, out_dtype="float8_e4m3fn").array
        assert (got.float() == 48).all()

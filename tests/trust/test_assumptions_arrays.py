"""What DLPack and OpenCL say of arrays that are shared, read-only or of another version."""

import contextlib
import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright import lang
from tilewright.runtime.frameworks.numpy import NumpyFramework

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
# Places in DLManagedTensorVersioned, in bytes.
MAJOR, FLAGS, TYPE_CODE = 0, 24, 52
READ_ONLY, COPIED, BFLOAT = 1, 2, 4

pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer:
    """Exports only versioned capsules, in which it overwrites some bytes."""

    def __init__(self, array, changes=(), device_type=1):
        self.array, self._changes, self._device_type = array, dict(changes), device_type

    def __dlpack_device__(self):
        return self._device_type, 0

    def __dlpack__(self, *, max_version=None, **others):
        if max_version is None:
            raise BufferError("too old a consumer")
        capsule = self.array.__dlpack__(max_version=max_version)
        start = pointer_in(capsule, b"dltensor_versioned")
        for place, value in self._changes.items():
            ctypes.c_uint8.from_address(start + place).value = value
        return capsule


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Refuser(Producer):
    def __dlpack__(self, **keywords):
        raise BufferError("it is lazy")


def bfloat16(values, changes=()):
    bits = values.astype(ml_dtypes.bfloat16).view(np.uint16)
    return Producer(bits, {TYPE_CODE: BFLOAT, **dict(changes)})


@pytest.mark.parametrize(
    "given",
    [
        OldProducer(VALUES),
        Producer(VALUES, {FLAGS: READ_ONLY}),
        bfloat16(VALUES, {FLAGS: READ_ONLY}),
    ],
    ids=["old", "read-only", "read-only-bfloat16"],
)
def test_inputs_may_be_read_only_and_of_either_version(given):
    assert (tw.reorder(given, "ab", out_dtype="float32") == VALUES).all()


def test_a_type_that_numpy_lacks_is_written_in_place():
    out = bfloat16(np.zeros_like(VALUES))
    tw.reorder(VALUES, "ab", out=out)
    assert (out.array.view(ml_dtypes.bfloat16) == VALUES).all()


@pytest.mark.parametrize("device_type", [1, 2], ids=["cpu", "cuda"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({FLAGS: READ_ONLY}, "out is read-only"),
        ({FLAGS: COPIED}, "out can be shared only as a copy"),
        ({MAJOR: 2}, "out speaks DLPack 2"),
    ],
)
def test_a_result_that_would_be_lost_or_is_forbidden_is_refused(changes, message, device_type):
    out = Producer(np.zeros_like(VALUES), changes, device_type)
    with pytest.raises(tw.ArgumentError, match=message):
        tw.reorder(VALUES, "ab", out=out)
    assert not out.array.any()


def test_a_producers_refusal_names_the_argument():
    with pytest.raises(tw.ArgumentError, match="x cannot be shared through DLPack: it is lazy"):
        tw.reorder(Refuser(VALUES), "ab")


@lang.kernel
def doubled(x, y):
    (i,) = lang.dims(i=x.shape[0])
    for tile in lang.tiles(i):
        lang.store(y[i][tile], 2 * lang.load(x[i][tile]))


@pytest.mark.parametrize("call", [doubled, lambda x, y: tw.reorder(x, "a", out=y)])
def test_a_call_on_an_adopted_array_waits_for_its_kernels(call, monkeypatch):
    out, seen = np.zeros(3, np.float32), []
    monkeypatch.setattr(NumpyFramework, "settle", lambda *_: seen.append(out.all()))
    call(VALUES[1], np.zeros_like(out))
    assert not seen
    call(VALUES[1], Producer(out))
    assert seen == [True]


@pytest.mark.gpu
def test_an_adopted_result_can_be_read_on_its_owners_stream():
    import torch

    from tests.api.test_frameworks import Exported

    with contextlib.suppress(ImportError):
        import cupy  # noqa: F401  It must not be the one to adopt an array beside PyTorch's.

    a = torch.ones(4096, 4096, device="cuda")
    out, other = torch.zeros_like(a), torch.cuda.Stream()
    tw.matmul(a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        tw.matmul(a, a, out=Exported(out))
    assert (out == 4096).all()


def test_a_read_only_opencl_buffer_is_not_written():
    flags = pytest.importorskip("pyopencl").mem_flags
    from tilewright.runtime.frameworks.pyopencl import PYOPENCL

    PYOPENCL.claim(SimpleNamespace(base_data=SimpleNamespace(flags=flags.READ_WRITE)))
    with pytest.raises(tw.ArgumentError, match="read-only buffer"):
        PYOPENCL.claim(SimpleNamespace(base_data=SimpleNamespace(flags=flags.READ_ONLY)))

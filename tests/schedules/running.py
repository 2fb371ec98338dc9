"""Runs a lowered program on random arrays, and holds its result against float64.

Every array lies in a sea of bytes that read as NaN, and which must be the same afterwards.
"""

import numpy as np

from tilewright.bench.arrays import numpy_dtype
from tilewright.bench.contract import check
from tilewright.ir.rewrite import substitute

_MARGIN_BYTES = 1024
_SEA = 0xFF


class _Memory:
    """Its first byte is on a multiple of `alignment`, and of no higher power of two."""

    def __init__(self, size_bytes, alignment):
        raw = np.full(size_bytes + 3 * _MARGIN_BYTES, _SEA, np.uint8)
        self.bytes = raw[-raw.ctypes.data % _MARGIN_BYTES :]
        self.start, self.size = _MARGIN_BYTES + alignment, size_bytes

    def margins_are_untouched(self):
        return (np.delete(self.bytes, np.s_[self.start : self.start + self.size]) == _SEA).all()


def _allocate(tensor, sizes):
    shape = [int(substitute(n, sizes)) for n in tensor.shape]
    strides = [int(substitute(n, sizes)) * tensor.type.bytes for n in tensor.strides]
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = _Memory(last + tensor.type.bytes, tensor.alignment)
    dtype = numpy_dtype(tensor.type.numpy_name)
    return memory, np.ndarray(shape, dtype, memory.bytes, memory.start, strides)


def on_host(executable, memories, sizes):
    executable([memory.bytes.ctypes.data + memory.start for memory in memories], sizes)


def on_gpu(executable, memories, sizes):
    import torch

    pairs = [(memory, torch.from_numpy(memory.bytes).cuda()) for memory in memories]
    addresses = [copy.data_ptr() + memory.start for memory, copy in pairs]
    executable(addresses, sizes, stream=torch.cuda.current_stream().cuda_stream)
    for memory, copy in pairs:
        memory.bytes[:] = copy.cpu().numpy()


def assert_right(case, program, target, launch=on_host, sizes=None, infinities=0):
    """Returns the executable, for an interpreter's counts. `infinities` go in the first input."""
    sizes, chance = sizes or {}, np.random.default_rng(0)
    memories, arrays = map(list, zip(*(_allocate(t, sizes) for t in case.tensors), strict=True))
    values = {}
    for tensor, array in zip(case.tensors[:-1], arrays, strict=False):
        array[...] = chance.standard_normal(array.shape) * (20 if tensor.type.is_integer else 1)
        if not values and not tensor.type.is_integer:
            array[tuple(chance.integers(n, size=infinities) for n in array.shape)] = np.inf
        values[tensor.name] = array.astype(np.float64)
    inputs_before = [memory.bytes.copy() for memory in memories[:-1]]
    output = memories[-1]
    memories += [
        _Memory(int(substitute(space.size_bytes, sizes)), space.pointer.multiple)
        for space in program.workspaces
    ]
    executable = target.load(program, [(0, memory.size) for memory in memories])
    launch(executable, memories, [sizes[symbol] for symbol in program.sizes])

    want = np.asarray(case.expected(values))
    # A few results are too noisy a measure of the terms that cancelled in them.
    few = np.count_nonzero(want) < 64
    absolute = {name: abs(x) for name, x in values.items()}
    magnitudes = np.maximum(abs(want), case.expected(absolute)) if few else None
    coarse = case.reduced_precision or case.inputs[0].type.bits == 8
    verdict = check(arrays[-1], want, magnitudes=magnitudes, coarse_products=coarse)
    assert verdict.ok, verdict.violation
    assert all(memory.margins_are_untouched() for memory in memories), "a write outside an array"
    for before, memory in zip(inputs_before, memories, strict=False):
        assert (before == memory.bytes).all(), "a write to an input"
    arrays[-1].view(f"i{arrays[-1].itemsize}")[...] = -1
    assert (output.bytes == _SEA).all(), "a write between the result's rows"
    return executable

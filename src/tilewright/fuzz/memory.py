"""Arrays in memory that shows a stray access.

Each lies between unreadable pages, and touches one of them. The bytes around and between its
elements read as NaN, and must be the same after the call.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from random import Random
from typing import Any

import numpy as np

from tilewright.bench.arrays import Array, numpy_dtype
from tilewright.fuzz.trial import Shape, Stored
from tilewright.runtime.composites import Tensor

_POISON = 0xFF
_AXIS_NAMES = "abcdefgh"


def between_unreadable_pages(size_bytes: int) -> Any:
    """Whole pages of at least so many bytes. Windows gets no guards."""
    page = mmap.PAGESIZE
    inside = max(1, math.ceil(size_bytes / page)) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    if os.name == "posix":
        protect = ctypes.CDLL(None, use_errno=True).mprotect
        for start in (0, page + inside):
            if protect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0):
                raise OSError(ctypes.get_errno(), "mprotect failed")
    return memory[page:-page]


def _axis_order(order: str, rank: int) -> list[int]:
    axes = list(range(rank))
    if order == "last":
        return axes[:1] + axes[2:] + axes[1:2]
    if order == "transposed":
        return axes[:-2] + axes[-2:][::-1]
    if order == "projected":
        return axes[:-3] + axes[-3:-1][::-1] + axes[-1:]
    return Random(order).sample(axes, rank) if order else axes


def _strides(stored: Stored, shape: Shape) -> list[int]:
    strides, step, gap = [0] * len(shape), abs(stored.step), stored.gap
    order = _axis_order(stored.order, len(shape))
    for axis in reversed(order):
        strides[axis], step, gap = step, step * shape[axis] + gap, 0
    if order and stored.step < 0:
        strides[order[-1]] *= -1
    if order and stored.repeats:
        strides[0] = 0
    return strides


class Placed:
    """`argument` is what a call takes. With a PyTorch `device`, that is a copy of the pages."""

    def __init__(self, stored: Stored, shape: Shape, device: str | None = None) -> None:
        self._shape, self._dtype = shape, numpy_dtype(stored.type)
        self._block = stored.block if len(shape) > 1 else 0
        held = shape
        if self._block:
            held = (shape[0], -(-shape[1] // self._block), *shape[2:], self._block)
            stored = Stored(stored.type, at_end=stored.at_end)
        strides, item = _strides(stored, held), self._dtype.itemsize
        reaches = [(n - 1) * step * (0 not in held) for n, step in zip(held, strides, strict=True)]
        span_bytes = (sum(map(abs, reaches)) + 1) * item
        # A device has no unreadable pages, so there the margins are all that shows a stray write.
        margin = mmap.PAGESIZE if device else 0
        self._pages = between_unreadable_pages(span_bytes + stored.offset * item + 2 * margin)
        self._pages[:] = _POISON
        start = margin + stored.offset * item
        start = self._pages.size - start - span_bytes if stored.at_end else start
        start -= sum(reach for reach in reaches if reach < 0) * item
        self._array: Any = np.ndarray(
            held, self._dtype, self._pages, start, [step * item for step in strides]
        )
        self._copy: Array = None
        self.argument: Array = self._array
        if device:
            import torch

            self._copy = torch.empty(self._pages.size, dtype=torch.uint8, device=device)
            typed = self._copy.view(getattr(torch, stored.type))
            self.argument = typed.as_strided(held, strides, start // item)
        if self._block:
            tag = f"aB{_AXIS_NAMES[2 : len(shape)]}{self._block}b"
            self.argument = Tensor(self.argument, tag, shape)
        self._settle()

    def _settle(self) -> None:
        self._before = self._pages.copy()
        if self._copy is not None:
            self._copy.copy_(self._copy.new_tensor(self._before))

    def _fetch(self) -> None:
        if self._copy is not None:
            self._pages[:] = self._copy.cpu().numpy()

    def _unblocked(self) -> Any:
        """With the padding of its last block."""
        if not self._block:
            return self._array
        batch, blocks, *spatial, block = self._array.shape
        return np.moveaxis(self._array, -1, 2).reshape(batch, blocks * block, *spatial)

    def fill(self, values: Any) -> None:
        if self._block:
            padded = np.zeros(self._unblocked().shape)
            padded[:, : self._shape[1]] = values
            batch, blocks, *spatial, block = self._array.shape
            values = np.moveaxis(padded.reshape(batch, blocks, block, *spatial), 2, -1)
        self._array[...] = values
        self._settle()

    def values(self) -> Any:
        self._fetch()
        return self._unblocked()[:, : self._shape[1]] if self._block else self._array

    def damage(self, is_result: bool) -> str | None:
        """What has changed that should not have."""
        self._fetch()
        if not is_result:
            return None if np.array_equal(self._pages, self._before) else "was written to"
        if self._block and self._unblocked()[:, self._shape[1] :].astype(np.float64).any():
            return "has padding that is not zero"
        written = self._pages.copy()
        self._array.view(f"i{self._dtype.itemsize}")[...] = -1
        is_clean = bool((self._pages == _POISON).all())
        self._pages[:] = written
        return None if is_clean else "was written around or between its elements"

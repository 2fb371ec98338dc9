"""Noticing that any of some hundred objects has changed, in one native loop.

After a network's kernels have run, its modules and weights are out of the caches, and Python would
wait for each in turn. A *tripwire* is the address of a word inside one of them, with the value that
it had. A flat list of those is compared many cache misses at a time.

That reads the private structures of CPython and PyTorch, and never writes them. So their layouts
are first tried on samples, and where one differs its objects cannot be watched.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.build_lock import BUILD_LOCK
from tilewright.targets.cpu import native

# Words of a Python object,
_TYPE, _ATTRIBUTES, _DICTIONARY_VERSION, _TENSOR_IMPL = 1, -3, 3, 2
# of a `TensorImpl`, whose sizes, strides and type follow these and end with its dispatch keys,
_STORAGE, _AUTOGRAD, _COUNTER, _METADATA = 2, 3, 5, 6
# and of its storage and its version counter.
_DATA = _VERSION = 2
_MOST_WORDS, _MOST_INLINE_AXES, _SAMPLE_OFFSET = 32, 5, 77

# It stops at the first change, since that may have freed what the later wires lie in.
_SOURCE = """
define i32 @are_intact(ptr %wires, ptr %end) nounwind {
entry:
  br label %look
look:
  %wire = phi ptr [%wires, %entry], [%next, %compare]
  %is_over = icmp eq ptr %wire, %end
  br i1 %is_over, label %done, label %compare
compare:
  %pair = load {ptr, i64}, ptr %wire
  %address = extractvalue {ptr, i64} %pair, 0
  %old = extractvalue {ptr, i64} %pair, 1
  %word = load i64, ptr %address
  %next = getelementptr {ptr, i64}, ptr %wire, i64 1
  %is_same = icmp eq i64 %word, %old
  br i1 %is_same, label %look, label %done
done:
  %answer = zext i1 %is_over to i32
  ret i32 %answer
}
"""


def _word(start: int, number: int) -> int:
    return ctypes.c_uint64.from_address(start + 8 * number).value


@cache
def _comparison() -> Callable[[int, int], int]:
    """It holds the GIL, so nothing is freed while it runs."""
    with BUILD_LOCK:
        address = native.resident(_SOURCE, effort=1).address("are_intact")
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(address)


class _Layout(NamedTuple):
    """The words whose numbers vary with PyTorch's release."""

    offset: int  # into the storage
    keys: int
    gradients: tuple[int, ...]  # in an `AutogradMeta`: they say whether it requires one


class Tripwires:
    """An object must be alive at each check, or be held by one that was added before it.

    Each method that adds an object says whether it could.
    """

    def __init__(self) -> None:
        self._pairs, self._compare, self._layout = array("Q"), _comparison(), _layout()

    def are_intact(self) -> bool:
        start, count = self._pairs.buffer_info()
        return bool(self._compare(start, start + 8 * count))

    def _add(self, start: int, number: int) -> int:
        self._pairs.extend((start + 8 * number, word := _word(start, number)))
        return word

    def add_dictionary(self, items: dict[Any, Any]) -> bool:
        """For any change to its items."""
        if has_versions := _dictionaries_have_versions():
            self._add(id(items), _DICTIONARY_VERSION)
        return has_versions

    def add_module(self, module: nn.Module) -> bool:
        """For its class and its attributes."""
        attributes = vars(module)
        if not _dictionaries_have_versions() or _word(id(module), _ATTRIBUTES) != id(attributes):
            return False
        self._add(id(module), _TYPE)
        self._add(id(module), _ATTRIBUTES)
        return self.add_dictionary(attributes)

    def add_metadata(self, x: Tensor) -> bool:
        """For its class, type, device, sizes and strides, and whether it requires a gradient."""
        if not self._layout or x.layout is not torch.strided or x.is_nested:
            return False
        self._add(id(x), _TYPE)
        impl = self._add(id(x), _TENSOR_IMPL)
        for number in range(_METADATA, self._layout.keys + 1):
            self._add(impl, number)
        if autograd := self._add(impl, _AUTOGRAD):
            for number in self._layout.gradients:
                self._add(autograd, number)
        return len(x.shape) <= _MOST_INLINE_AXES

    def add_contents(self, x: Tensor) -> bool:
        """For its address and its version."""
        if not self._layout:
            return False
        impl = self._add(id(x), _TENSOR_IMPL)
        self._add(impl, self._layout.offset)
        storage, counter = self._add(impl, _STORAGE), self._add(impl, _COUNTER)
        if is_found := bool(storage and counter):
            self._add(storage, _DATA)
            self._add(counter, _VERSION)
        return is_found


def _find(start: int, value: int) -> int | None:
    return next((n for n in range(_MOST_WORDS) if _word(start, n) == value), None)


def _first_changed(start: int, words: int, change: Callable[[], object]) -> int | None:
    """It makes the change again for each word, so as to read none beyond that one."""
    for number in range(words):
        before = _word(start, number)
        change()
        if _word(start, number) != before:
            return number
    return None


@cache
def _dictionaries_have_versions() -> bool:
    """CPython keeps them up to 3.13."""
    sample, versions = {0: 0}, set()
    for value in (1, 0, 1):
        sample[0] = value
        versions.add(_word(id(sample), _DICTIONARY_VERSION))
    return len(versions) == 3


@cache
def _layout() -> _Layout | None:
    """It follows no pointer until the words around that are as expected."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        x = torch.zeros(_SAMPLE_OFFSET + 2, device="cpu")[_SAMPLE_OFFSET:].data
        impl, storage = x._cdata, x.untyped_storage()
        offset = _find(impl, _SAMPLE_OFFSET)
        keys = _find(impl, torch._C._dispatch_keys(x).raw_repr())
        found = _word(id(x), _TENSOR_IMPL), _word(impl, _STORAGE), _word(storage._cdata, _DATA)
        if found != (impl, storage._cdata, storage.data_ptr()) or not (offset and keys):
            return None
        alias, other = x.detach(), x.data  # only the first shares its version counter
        counters = [_word(each._cdata, _COUNTER) for each in (x, alias, other)]
        if not counters[0] == counters[1] != counters[2] or _word(impl, _AUTOGRAD):
            return None
        if _first_changed(counters[0], _VERSION + 1, x.zero_) != _VERSION:
            return None
        if not (autograd := _word(x.requires_grad_()._cdata, _AUTOGRAD)):
            return None
        flag = _first_changed(autograd, _MOST_WORDS, lambda: x.requires_grad_(not x.requires_grad))
        x.requires_grad_(False)
        function = _first_changed(autograd, flag or 0, lambda: x.add_(other.requires_grad_()))
        return _Layout(offset, keys, (flag, function)) if flag and function else None

"""What the runtime needs of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import TypeAlias

from tilewright.ir.types import Type
from tilewright.runtime.arrays import ALIGNMENT_BYTES, Array, ArrayFacts, Device, Shape

# Appends an argument's addresses and numbers to two lists, and returns the rest of what matters.
Reader: TypeAlias = Callable[[Array, list[int], list[float]], Hashable]
Allocator: TypeAlias = Callable[[], tuple[Array, int]]

# The largest power of two up to 64 that divides an address, by the address's low six bits.
ALIGNMENT_OF = tuple(low & -low or ALIGNMENT_BYTES for low in range(ALIGNMENT_BYTES))


class Framework(ABC):
    """An adapter for one array library: it reads arrays, allocates results and finds the stream.

    `read`, and the functions that other methods return, run on every call and must be quick.
    """

    name: str
    has_strides = True

    @abstractmethod
    def read(self, array: Array, addresses: list[int], numbers: list[float]) -> Hashable:
        """A `Reader`. Arrays that differ in `facts` or in `needs_copy` must read differently."""

    @abstractmethod
    def facts(self, array: Array, argument: str) -> ArrayFacts:
        """Raises the error of an array that cannot be used."""

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """A dense, aligned array with the same values."""

    @abstractmethod
    def allocator(self, shape: Shape, strides: Shape, type_: Type, device: Device) -> Allocator:
        """Gives an unwritten dense array and its address, a multiple of `ALIGNMENT_BYTES`."""

    def needs_copy(self, array: Array) -> bool:
        """Whether the array's memory does not hold its values as a kernel would read them."""
        return False

    def claim(self, out: Array) -> None:
        """Called before each write to a caller's array, which it may refuse."""
        return

    def stream(self, device: Device) -> Callable[[], int] | None:
        """Gives the handle of the current stream; None is always the default one."""
        return None

    def deliverer(self, device: Device) -> Callable[[Array], Array] | None:
        """Turns an allocated array, once launched into, into the one that the caller gets."""
        return None

    def settle(self, device: Device) -> None:
        """Waits until what was launched on the current stream can be read from any other."""
        return

    def is_capturing(self, device: Device) -> bool:
        """Whether launches are being recorded into a graph, and not run."""
        return False

    def is_reserved_for_graph(self, array: Array) -> bool:
        """Whether the memory of an array made during a capture stays the graph's once dropped."""
        return False

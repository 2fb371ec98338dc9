"""Placeholders, which can be explained but not computed on."""

from __future__ import annotations

from collections.abc import Hashable

from tilewright.errors import ArgumentTypeError
from tilewright.ir.types import Type
from tilewright.runtime.arrays import Array, ArrayFacts, Device, Shape, element_type
from tilewright.runtime.frameworks.base import Allocator, Framework


class PlaceholderFramework(Framework):
    name = "a placeholder"

    def read(self, array: Array, addresses: list[int], numbers: list[float]) -> Hashable:
        addresses.append(0)
        return self

    def facts(self, array: Array, argument: str) -> ArrayFacts:
        type_ = element_type(array.dtype_name, argument)
        return ArrayFacts(array.shape, array.strides_in_elements, type_, None, 0)

    def copy(self, array: Array) -> Array:
        return array

    def allocator(self, shape: Shape, strides: Shape, type_: Type, device: Device) -> Allocator:
        raise ArgumentTypeError("a placeholder has no memory: only tw.explain takes one")


PLACEHOLDERS = PlaceholderFramework()

"""Calls whose options, epilogue and result layout are settled beforehand, as a model's are."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.api import operations, options
from tilewright.api.binding import Binding
from tilewright.api.dispatch import Dispatcher, key_of
from tilewright.api.tracing import Traced
from tilewright.build_lock import BUILD_LOCK
from tilewright.ir.types import Type
from tilewright.problems.formula import Formula
from tilewright.problems.result import Result
from tilewright.problems.stored import Stored
from tilewright.runtime.arrays import Array, Shape
from tilewright.runtime.families import Families
from tilewright.runtime.recipes import Recipe


@dataclass(frozen=True)
class Site:
    """It holds only literals, so its `repr` can stand in generated code and in a cache's key."""

    operation: str  # the name of a public function
    order: Shape  # the result's axes from outermost to innermost
    stride: Shape = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Shape = ()
    groups: int = 1
    formula: Formula | None = None
    numbers: tuple[float, ...] = ()
    out_dtype: str | None = None
    dynamic: Shape = ()  # axes of the first input that are known to vary
    specialised_shapes: int = 4  # so many get kernels of their own

    def settings(self, shape: Shape, precision: str | None) -> tuple[Any, ...]:
        """`shape` is a gradient's."""
        known = {
            **vars(self),
            "x_shape": shape,
            "w_shape": shape,
            "precision": precision,
            "target": None,
            "padding_mode": "zeros",
            "output_padding": 0,
            "channels_last": False,
            "deterministic": True,
        }
        return tuple(known[name] for name in _dispatcher_of(self).operation.setting_names)


def _dispatcher_of(site: Site) -> Dispatcher:
    return operations.DISPATCHERS[getattr(operations, site.operation)]


class _OrderedBinding(Binding):
    order: Shape

    def result(
        self,
        shape: Shape,
        usual_type: Type,
        bias: Stored | None = None,
        order: Sequence[int] | None = None,
        layout: str | None = None,
    ) -> Result:
        return super().result(shape, usual_type, bias, self.order)


class SiteDispatcher(Dispatcher):
    """`weights` are the inputs after the first. They are packed once, and must not change."""

    def __init__(self, site: Site, weights: Sequence[Array] = ()) -> None:
        operation = _dispatcher_of(site).operation
        constants = dict(zip(operation.inputs[1:], weights, strict=False))
        super().__init__(operation, constants, site.settings((), None))
        self.families = Families(site.specialised_shapes, site.dynamic)
        self.site = site
        self.epilogue = None if site.formula is None else Traced(site.formula, site.numbers)
        self.input_count = len(operation.inputs) - len(constants)

    def nickname(self, name: Hashable, settings: tuple[Any, ...], arrays: Sequence[Array]) -> None:
        """Makes `table[name]` the entry that has served this call, if one did so with no copy."""
        key = key_of(self.site.formula, settings, (*arrays, None), [], [])
        with BUILD_LOCK:
            if entry := self.table.get(key):
                self.remember(name, entry)

    def bind(
        self,
        settings: tuple[Any, ...],
        values: Mapping[str, Any],
        formula: Formula | None,
        to_run: bool,
    ) -> tuple[Binding, Recipe]:
        settings, count = settings or self.settings, len(self.operation.options)
        common = options.common(*settings[count:])
        binding = _OrderedBinding(values, self.constants, formula, common, to_run)
        binding.order = self.site.order
        return binding, self.operation.state(binding, *settings[:count])

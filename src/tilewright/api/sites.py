"""Calls whose options and result layout are settled beforehand, as a model's layer's are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.api import operations, options
from tilewright.api.binding import Binding
from tilewright.api.dispatch import Dispatcher
from tilewright.ir.types import Type
from tilewright.problems.formula import Formula
from tilewright.problems.result import Result
from tilewright.problems.stored import Stored
from tilewright.runtime.arrays import Shape
from tilewright.runtime.recipes import Recipe


@dataclass(frozen=True)
class Site:
    operation: str  # the name of a public function
    order: Shape  # the result's axes from outermost to innermost
    stride: Shape = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Shape = ()
    groups: int = 1

    def settings(self, shape: Shape, precision: str | None) -> tuple[Any, ...]:
        """`shape` is a gradient's."""
        known = {
            **vars(self),
            "x_shape": shape,
            "w_shape": shape,
            "precision": precision,
            "target": None,
            "out_dtype": None,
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
    def __init__(self, site: Site) -> None:
        super().__init__(_dispatcher_of(site).operation, {}, site.settings((), None))
        self.site = site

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

"""Compiling many calls before they are made, in worker processes that share the disk cache.

Whatever a worker fails to compile is compiled at its first call.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.api.named_calls import named_call
from tilewright.api.sites import Site, SiteDispatcher
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import TilewrightError
from tilewright.runtime.arrays import Device, Placeholder
from tilewright.runtime.families import Families
from tilewright.runtime.loose import LooseFamilies
from tilewright.runtime.machines import Machine, machine_for
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.side_by_side import compile_side_by_side


@dataclass(frozen=True)
class PrecompiledCall:
    """A call that a graph will make, with placeholders for its arrays so that it can be pickled.

    `arrays` are all the inputs, and then the epilogue's operands.
    """

    site: Site
    settings: tuple[Any, ...]
    arrays: tuple[Placeholder | None, ...]
    is_packed: bool
    device: Device

    def stated(self, machine: Machine) -> tuple[Families | LooseFamilies, Recipe]:
        count = SiteDispatcher(self.site).input_count
        inputs, operands = self.arrays[:count], self.arrays[count:]
        dispatcher = SiteDispatcher(self.site, inputs[1:] if self.is_packed else ())
        values = dispatcher.named(inputs[: dispatcher.input_count], operands, None)
        settings = (*self.settings[:-1], machine.target)
        return dispatcher.families, dispatcher.bind(settings, values, self.site.formula, False)[1]


@dataclass(frozen=True)
class PrecompiledFunctionCall:
    """Likewise, for a call of a public function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    device: Device

    def stated(self, machine: Machine) -> tuple[Families | LooseFamilies, Recipe]:
        keywords = {**self.keywords, "target": machine.target}
        call = named_call("precompile", self.function, self.args, keywords, to_run=False)
        return call.dispatcher.families, call.recipe


Precompiled: TypeAlias = PrecompiledCall | PrecompiledFunctionCall


def compile_call(call: Precompiled, machine: Machine) -> None:
    with BUILD_LOCK, contextlib.suppress(TilewrightError):
        families, recipe = call.stated(machine)
        families.serve(recipe, machine)


def precompile(calls: Iterable[Precompiled], processes: int) -> None:
    """Returns when they are compiled. This process is one of the `processes`."""
    recipes = defaultdict[Device, list[Recipe]](list)
    with BUILD_LOCK:
        for call in {repr(call): call for call in calls}.values():
            with contextlib.suppress(TilewrightError):
                families, recipe = call.stated(machine := machine_for(None, call.device, True))
                recipes[call.device].append(families.serving_recipe(recipe, machine))
        for device, own in recipes.items():
            compile_side_by_side(own, device, processes)

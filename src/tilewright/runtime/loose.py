"""One kernel for many sizes, for an operation whose arrays share sizes by name, as attention's do.

A recipe's `varying` says which axes have which size. Loosened, it has a symbol for some of those,
and one for each stride that may follow them, so it does not matter how the arrays were cut.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.errors import KernelError
from tilewright.ir.expr import MAX_SIZE, Index, Var
from tilewright.ir.types import INDEX
from tilewright.problems.stored import Axis, Stored
from tilewright.runtime.compiling import build
from tilewright.runtime.families import MAX_FAMILIES, MAX_MEMBERS
from tilewright.runtime.machines import Machine
from tilewright.runtime.recipes import Recipe, loosens_all
from tilewright.runtime.stages import Build
from tilewright.runtime.tables import remember
from tilewright.runtime.tuning_file import labels_for
from tilewright.targets.host_program import accepts

_FIRST_MEMBERS = 2  # in which only the sizes that are known to grow are symbols
_SMALL = 2**15
_ROW_BYTES = 16


def _mapped(value: Any, change: Callable[[Stored], Stored]) -> Any:
    """With each of its tensors changed, at any depth."""
    if isinstance(value, Stored):
        return change(value)
    if isinstance(value, tuple):
        items = [_mapped(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if type(value).__module__.startswith("tilewright.problems") and dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value))
        return replace(value, **{name: _mapped(getattr(value, name), change) for name in fields})  # type: ignore[type-var]
    return value


def _tensors(recipe: Recipe) -> list[Stored]:
    found: list[Stored] = []

    def note(tensor: Stored) -> Stored:
        found.append(tensor)
        return tensor

    _mapped(recipe.arguments, note)
    return found


def _numbers(recipe: Recipe) -> list[Index]:
    return [x for tensor in _tensors(recipe) for axis in tensor.axes for x in axis.blocks[0]]


def loosened(recipe: Recipe, names: Collection[str]) -> Recipe:
    sizes, symbols = {x.name: x for x in recipe.varying if x.name in names}, dict[str, Var]()

    def symbol(name: str, most: int, example: int, multiple: int = 1) -> Var:
        return symbols.setdefault(name, Var(name, INDEX, (multiple, most, multiple), example))

    def loose(tensor: Stored) -> Stored:
        own = {n: x for x in sizes.values() for name, n in x.axes if name == tensor.name}
        steps = [int(axis.blocks[0][1]) for axis in tensor.axes]
        least = min((steps[n] for n in own if steps[n] > 0), default=None)
        row, axes = _ROW_BYTES // tensor.type.bytes, []
        for n, (size, step) in enumerate(zip(tensor.shape, steps, strict=True)):
            stride: Index = step
            if least and step > least:
                multiple = row if least % row == 0 and step % row == 0 else 1
                most = MAX_SIZE if step * 64 < MAX_SIZE else 2**40
                stride = symbol(f"{tensor.name}_stride{n}", most, step, multiple)
            if n in own:
                most = own[n].most or (_SMALL if int(size) <= _SMALL else MAX_SIZE)
                size = symbol(own[n].name, most, max(int(size), own[n].least_example))
            axes.append(Axis(size, ((size, stride),)))
        return replace(tensor, axes=tuple(axes))

    arguments = _mapped(recipe.arguments, loose)
    return replace(recipe, arguments=arguments, sizes=tuple(symbols.values()))


class _Member(NamedTuple):
    recipe: Recipe
    numbers: list[Index]

    def sizes_for(self, numbers: list[Index]) -> dict[str, int] | None:
        """The values of the symbols that make this recipe a call's, if there are any."""
        sizes: dict[str, int] = {}
        for own, given in zip(self.numbers, map(int, numbers), strict=True):
            if isinstance(own, Var):
                is_allowed = own.low <= given <= own.high and given % own.multiple == 0
                if not is_allowed or sizes.setdefault(own.name, given) != given:
                    return None
            elif own != given:
                return None
        return sizes


class LooseFamilies:
    """As `Families`: the oldest kernel that fits serves a call. The caller holds the build lock."""

    def __init__(self) -> None:
        self._families: dict[Hashable, list[_Member]] = {}

    def _family(self, recipe: Recipe, machine: Machine) -> list[_Member] | None:
        is_wanted = machine.native or loosens_all(machine)
        if not is_wanted or any(x.is_blocked or x.is_empty for x in _tensors(recipe)):
            return None
        if labels_for(recipe, machine):
            return None
        # Other head sizes are other layers, which deserve first members of their own.
        varying = {axis for size in recipe.varying for axis in size.axes}

        def fixed(x: Stored) -> Stored:
            sizes = (0 if (x.name, n) in varying else size for n, size in enumerate(x.shape))
            return replace(x, axes=tuple(Axis(size, ()) for size in sizes))

        kinds = tuple(size.most for size in recipe.varying)
        key = _mapped(recipe.arguments, fixed), kinds, recipe.arrays, recipe.scalars, machine.key
        return self._families.get(key) or remember(self._families, key, [], MAX_FAMILIES)

    def _serving(
        self, family: list[_Member], recipe: Recipe, machine: Machine
    ) -> tuple[_Member, dict[str, int]]:
        numbers = _numbers(recipe)
        for member in family:
            if (sizes := member.sizes_for(numbers)) is not None:
                return member, sizes
        is_early = len(family) < _FIRST_MEMBERS and not loosens_all(machine)
        general = loosened(recipe, [x.name for x in recipe.varying if x.grows or not is_early])
        member = _Member(general, _numbers(general))
        sizes = member.sizes_for(numbers) if len(family) < MAX_MEMBERS else None
        return (_Member(recipe, numbers), {}) if sizes is None else (member, sizes)

    def serving_recipe(self, recipe: Recipe, machine: Machine) -> Recipe:
        family = self._family(recipe, machine)
        return recipe if family is None else self._serving(family, recipe, machine)[0].recipe

    def serve(self, recipe: Recipe, machine: Machine) -> tuple[Build, dict[str, int]]:
        """The build, and the values of its sizes."""
        if (family := self._family(recipe, machine)) is not None:
            member, sizes = self._serving(family, recipe, machine)
            # What a schedule cannot prove of symbols, it still can of numbers.
            with contextlib.suppress(KernelError):
                built = build(member.recipe, machine)
                if not any(member is known for known in family) and len(family) < MAX_MEMBERS:
                    family.append(member)
                if accepts(built.main.host, sizes):
                    return built, sizes
        return build(recipe, machine, labels_for(recipe, machine)), {}

"""Which kernel serves a call: one of its own, or a general one that other shapes share.

Calls that differ only in their sizes are a family. Its members are only ever added to, and the
oldest that fits serves a call, so the same call always gives the same bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tilewright.errors import ArgumentError, KernelError
from tilewright.runtime.compiling import build
from tilewright.runtime.general import General, Shapes, tensors_of, varying_pitches, without_axes
from tilewright.runtime.machines import Machine
from tilewright.runtime.recipes import FIRST, RESULT, SECOND, Recipe, loosens_all
from tilewright.runtime.stages import Build
from tilewright.runtime.tables import COUNTS, remember
from tilewright.runtime.tuning_file import labels_for
from tilewright.targets.host_program import accepts

MAX_FAMILIES = 1024
MAX_MEMBERS = 64  # a call that fits none of so many gets a kernel of its own, and does not join

_GPU_ALIGNMENT_BYTES = 16
_MANY_LAYERS = 8  # times more matrices get kernels of their own, if they have nothing in common


@dataclass
class _Family:
    """A specialised member joins only if no general one fits it, so it is looked for first."""

    specialised: set[Recipe] = field(default_factory=set)
    general: list[tuple[General, Build]] = field(default_factory=list)
    # Of the call that brought each member, and whether that is a general one.
    shapes: list[tuple[Shapes, bool]] = field(default_factory=list)

    def alike(self, shapes: Shapes, argument: int) -> list[tuple[Shapes, bool]]:
        """Those in which this argument had the same shape."""
        return [x for x in self.shapes if x[0].sizes[argument] == shapes.sizes[argument]]

    def is_full(self, recipe: Recipe) -> bool:
        """A function's matmuls are one family, which has room for many weights."""
        if not any(stretch.moves(SECOND) for stretch in recipe.stretches):
            return len(self.shapes) >= MAX_MEMBERS
        alike = self.alike(Shapes.of(recipe), SECOND)
        return len(alike) >= MAX_MEMBERS or len(self.shapes) >= MAX_FAMILIES

    def find(self, recipe: Recipe) -> tuple[General, Build, dict[str, int]] | None:
        for general, built in self.general:
            sizes = general.sizes_for(recipe)
            if sizes is not None and accepts(built.main.host, sizes):
                return general, built, sizes
        return None


class Families:
    """The kernels of one function or layer, grouped by the calls that could share them.

    The caller of every method holds the build lock.

    `dynamic` are the axes of the first input, as the caller numbers them, that are known to vary.
    """

    def __init__(self, specialised_shapes: int, dynamic: Sequence[int]) -> None:
        self._specialised_shapes, self._dynamic = specialised_shapes, dynamic
        self._families: dict[Hashable, _Family] = {}

    def serve(self, recipe: Recipe, machine: Machine) -> tuple[Build, dict[str, int]]:
        """The build, and the values of its sizes."""
        labels = labels_for(recipe, machine)
        family = self._family(recipe, machine)
        if labels or family is None or recipe in family.specialised:
            return build(recipe, machine, labels), {}
        if found := family.find(recipe):
            COUNTS.hits += 1
            return found[1:]
        if family.is_full(recipe):
            return build(recipe, machine), {}
        general, sizes = self._newcomer(family, recipe, machine)
        built = None
        if general:
            # What a schedule cannot prove of symbols, it still can of numbers.
            with contextlib.suppress(KernelError):
                built = build(general.recipe, machine)
        if general and built and accepts(built.main.host, sizes):
            family.general.append((general, built))
        else:
            built, sizes = build(recipe, machine), {}
            family.specialised.add(recipe)
        family.shapes.append((Shapes.of(recipe), bool(sizes)))
        return built, sizes

    def serving_recipe(self, recipe: Recipe, machine: Machine) -> Recipe:
        """The recipe of the build that `serve` would give."""
        family = self._family(recipe, machine)
        if labels_for(recipe, machine) or family is None or recipe in family.specialised:
            return recipe
        if found := family.find(recipe):
            return found[0].recipe
        general = None if family.is_full(recipe) else self._newcomer(family, recipe, machine)[0]
        return general.recipe if general else recipe

    def _family(self, recipe: Recipe, machine: Machine) -> _Family | None:
        """None for a call that cannot share a kernel."""
        asked = self._asked_axes(recipe, machine)
        # Other targets compile as they load, once for each size of array.
        if not recipe.stretches or not (machine.native or asked):
            return None
        if any(tensor.is_blocked or tensor.is_empty for tensor in tensors_of(recipe)):
            return None
        # The options are left out, because "same" pads odd and even sizes differently.
        key = (recipe.make, without_axes(recipe).arguments[:3], machine.key)
        return self._families.get(key) or remember(self._families, key, _Family(), MAX_FAMILIES)

    def _asked_axes(self, recipe: Recipe, machine: Machine) -> set[int]:
        if not self._dynamic:
            return {stretch.number for stretch in recipe.stretches if loosens_all(machine)}
        rank = recipe.arguments[0].values.rank
        axes = {x.callers_axis: x.number for x in recipe.stretches if x.callers_axis is not None}
        for axis in self._dynamic:
            if not -rank <= axis < rank or axis % rank not in axes:
                raise ArgumentError(
                    f"dynamic names axis {axis}, but of this {rank}-D input only the axes "
                    f"{tuple(sorted(axes))} can vary: the weights fix the summed one"
                )
        return {axes[axis % rank] for axis in self._dynamic}

    def _peers(
        self, family: _Family, recipe: Recipe, asked: set[int]
    ) -> list[tuple[Shapes, bool]] | None:
        """The earlier calls that a general kernel is to be made for, if the time has come for one.

        Many shapes may only be many layers. So those count that share the second input's shape, as
        one layer's calls do, or the result's, as its weight gradients do.
        """
        shapes, limit = Shapes.of(recipe), self._specialised_shapes
        for argument in (SECOND, RESULT):
            free = {stretch.number for stretch in recipe.stretches if not stretch.moves(argument)}
            alike = family.alike(shapes, argument)
            is_due = asked or len({shapes, *(each for each, _ in alike)}) > limit
            if free and asked <= free and is_due:
                return alike
        seen = [shapes, *(each for each, _ in family.shapes)]
        count = min(len({each.sizes[argument] for each in seen}) for argument in (SECOND, RESULT))
        limit *= _MANY_LAYERS if len(shapes.sizes[SECOND]) == 2 else 1
        return family.shapes if asked or count > limit else None

    def _newcomer(
        self, family: _Family, recipe: Recipe, machine: Machine
    ) -> tuple[General | None, dict[str, int]]:
        """A general recipe and its sizes for this call, if the time has come for one."""
        varying = self._asked_axes(recipe, machine)
        if (peers := self._peers(family, recipe, varying)) is None:
            return None, {}
        seen = [*(each for each, _ in peers), Shapes.of(recipe)]
        pitched = {(FIRST, axis) for axis in varying_pitches(seen)}
        changed = [s for s in recipe.stretches if len({each.along(s) for each in seen}) > 1]
        changed += [s for s in recipe.stretches if pitched.intersection(s.inputs)]
        # A height that has not changed while the width has is most likely chance.
        if any(stretch.is_spatial for stretch in changed):
            changed += [stretch for stretch in recipe.stretches if stretch.is_spatial]
        varying |= {stretch.number for stretch in changed}
        if not varying:
            return None, {}
        # Once a first kernel has proved too narrow, the next takes rows of any length.
        is_first = not any(is_general for _, is_general in peers)
        aligns = is_first and machine.useful_alignment_bytes >= _GPU_ALIGNMENT_BYTES
        general = General(recipe, varying, seen, aligns)
        sizes = general.sizes_for(recipe)
        return (None, {}) if sizes is None else (general, sizes)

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
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.stages import Build
from tilewright.runtime.tables import COUNTS, remember
from tilewright.runtime.tuning_file import labels_for
from tilewright.targets.host_program import accepts

MAX_FAMILIES = 1024
MAX_MEMBERS = 64  # a call that fits none of so many gets a kernel of its own, and does not join

_GPU_ALIGNMENT_BYTES = 16


@dataclass
class _Family:
    """A specialised member joins only if no general one fits it, so it is looked for first."""

    specialised: set[Recipe] = field(default_factory=set)
    general: list[tuple[General, Build]] = field(default_factory=list)
    shapes: list[Shapes] = field(default_factory=list)  # of the call that brought each member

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
        if len(family.shapes) >= MAX_MEMBERS:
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
        family.shapes.append(Shapes.of(recipe))
        return built, sizes

    def serving_recipe(self, recipe: Recipe, machine: Machine) -> Recipe:
        """The recipe of the build that `serve` would give."""
        family = self._family(recipe, machine)
        if labels_for(recipe, machine) or family is None or recipe in family.specialised:
            return recipe
        if found := family.find(recipe):
            return found[0].recipe
        is_full = len(family.shapes) >= MAX_MEMBERS
        general = None if is_full else self._newcomer(family, recipe, machine)[0]
        return general.recipe if general else recipe

    def _family(self, recipe: Recipe, machine: Machine) -> _Family | None:
        """None for a call that cannot share a kernel."""
        asked = self._asked_axes(recipe)
        # Other targets compile as they load, once for each size of array.
        if not recipe.stretches or not (machine.native or asked):
            return None
        if any(tensor.is_blocked or tensor.is_empty for tensor in tensors_of(recipe)):
            return None
        # The options are left out, because "same" pads odd and even sizes differently.
        key = (recipe.make, without_axes(recipe).arguments[:3], machine.key)
        return self._families.get(key) or remember(self._families, key, _Family(), MAX_FAMILIES)

    def _asked_axes(self, recipe: Recipe) -> set[int]:
        if not self._dynamic:
            return set()
        rank = recipe.arguments[0].values.rank
        axes = {stretch.callers_axis: stretch.axis for stretch in recipe.stretches}
        for axis in self._dynamic:
            if not -rank <= axis < rank or axis % rank not in axes:
                raise ArgumentError(
                    f"dynamic names axis {axis}, but of this {rank}-D input only the axes "
                    f"{tuple(sorted(axes))} can vary: the weights fix the summed one"
                )
        return {axes[axis % rank] for axis in self._dynamic}

    def _newcomer(
        self, family: _Family, recipe: Recipe, machine: Machine
    ) -> tuple[General | None, dict[str, int]]:
        """A general recipe and its sizes for this call, if the time has come for one."""
        seen = [*family.shapes, Shapes.of(recipe)]
        varying = self._asked_axes(recipe)
        if not varying and len(set(seen)) <= self._specialised_shapes:
            return None, {}
        changed = [s for s in recipe.stretches if len({each.source[s.axis] for each in seen}) > 1]
        changed += [s for s in recipe.stretches if s.axis in varying_pitches(seen)]
        # A height that has not changed while the width has is most likely chance.
        if any(stretch.is_spatial for stretch in changed):
            changed += [stretch for stretch in recipe.stretches if stretch.is_spatial]
        varying |= {stretch.axis for stretch in changed}
        if not varying:
            return None, {}
        # Once a first kernel has proved too narrow, the next takes rows of any length.
        aligns = not family.general and machine.useful_alignment_bytes >= _GPU_ALIGNMENT_BYTES
        general = General(recipe, varying, seen, aligns)
        sizes = general.sizes_for(recipe)
        return (None, {}) if sizes is None else (general, sizes)

"""A tile of values in registers. A value of several parts has a fragment for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.builder import fragment
from tilewright.builder.fragment import Fragment
from tilewright.builder.kernel import Builder
from tilewright.ir.expr import Expr
from tilewright.lang.elements import joined, like, parts_like
from tilewright.problems.arithmetic.numbers import Number
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.tile import Region


@dataclass(frozen=True)
class Held:
    """`read` makes an element's value from its registers. A uniform value needs none."""

    read: Callable[..., Number]
    fragments: tuple[Fragment, ...] = ()

    def laid_out(self, k: Builder, layout: FragmentLayout) -> Held:
        return Held(self.read, tuple(fragment.reorder(k, x, layout) for x in self.fragments))

    def part(self, region: Region) -> Held:
        return Held(self.read, tuple(x.part(region) for x in self.fragments))

    def at(self, slot: int) -> Number:
        return self.read(*(x.slots[slot] for x in self.fragments))


def fragments_of(
    k: Builder,
    layout: FragmentLayout,
    function: Callable[..., Sequence[Expr]],
    inputs: Sequence[Held],
    into: Sequence[Fragment] = (),
    name: str = "mapped",
) -> tuple[Fragment, ...]:
    """One for each expression that the function makes of an element of each input."""
    aligned = [x.laid_out(k, layout) for x in inputs]
    new = {slot: function(*(x.at(slot) for x in aligned)) for slot in layout.slot_coords}
    results = tuple(into or (fragment.allocate(k, name, layout, x.type.scalar) for x in new[0]))
    for slot, parts in new.items():
        for result, part in zip(results, parts, strict=True):
            k.assign(result.slots[slot], part)
    return results


def mapped(
    k: Builder, layout: FragmentLayout, function: Callable[..., Number], inputs: Sequence[Held]
) -> Held:
    """The function of each element, in new registers."""
    first = function(*(x.at(0) for x in inputs))
    if not any(x.fragments for x in inputs):
        return Held(lambda: first)
    return Held(
        partial(like, first), fragments_of(k, layout, lambda *x: function(*x).parts, inputs)
    )


def in_form(k: Builder, layout: FragmentLayout, form: Number, source: Held) -> Held:
    """A copy in registers that can hold any value of the form."""
    parts = fragments_of(k, layout, partial(parts_like, form), [source], name="sums")
    return Held(partial(like, form), parts)


def overwrite(k: Builder, target: Held, source: Held) -> None:
    """They share no register."""
    form, layout = target.at(0), target.fragments[0].layout
    fragments_of(k, layout, partial(parts_like, form), [source], target.fragments)


def settled(held: Held) -> Held:
    return Held(lambda *parts: joined(held.read(*parts)), held.fragments)

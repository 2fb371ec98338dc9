"""Many compiled programs as one host program, which a single call runs in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.runtime.machines import Machine
from tilewright.runtime.stages import Stage
from tilewright.targets.host_program import Term, evaluate, pointer_names

# Takes the bases' addresses, the sizes, the scalars and the stream. Safe from several threads.
Linked: TypeAlias = Callable[[Sequence[int], Sequence[int], Sequence[float], int], None]


class Address(NamedTuple):
    """`size_bytes` from there on belong to the array, for the targets that check or copy it."""

    base: int  # its position among the addresses that a call gives
    offset_bytes: Term
    size_bytes: Term


class Call(NamedTuple):
    """One use of a stage. All terms are in the sizes of the whole program."""

    stage: Stage
    sizes: Mapping[str, Term]
    addresses: Sequence[Address]  # in the order of `pointer_names`
    scalars: Sequence[int]  # positions among the scalars that a call gives


def link(calls: Sequence[Call], size_names: Sequence[str], machine: Machine) -> Linked:
    """The caller holds the build lock, and checks each stage's requirements before a call."""

    def run(
        bases: Sequence[int], sizes: Sequence[int], scalars: Sequence[float], stream: int
    ) -> None:
        named = dict(zip(size_names, sizes, strict=True))
        for stage, own, addresses, positions in calls:
            pairs = zip(pointer_names(stage.host), addresses, strict=True)
            extents = {name: (0, evaluate(x.size_bytes, named)) for name, x in pairs}
            bound = stage.bind({name: evaluate(x, named) for name, x in own.items()}, extents)
            starts = [bases[x.base] + evaluate(x.offset_bytes, named) for x in addresses]
            bound(starts, [scalars[position] for position in positions], stream)

    return run

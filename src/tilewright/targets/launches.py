"""The launches of a host program, with each value that they need as a word of its frame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewright.errors import KernelError
from tilewright.targets.compiled import Signature, Use
from tilewright.targets.host_program import Launch, pointer_names
from tilewright.targets.routines import Assembler, Resolved, Word


class Placed(NamedTuple):
    launch: Launch
    function: Resolved
    groups: Word
    names: Mapping[str, Word]  # of the pointers, scalars, sizes and derived values
    is_beside: bool = False  # as a `Use` is
    weights: tuple[Word, int] | None = None  # the address and the bytes of its use's

    def parameters(self) -> list[Word]:
        if missing := self.launch["parameters"].keys() - self.names.keys():
            raise KernelError(
                f"the program has no value for {min(missing)} of {self.launch['name']}"
            )
        return [self.names[name] for name in self.launch["parameters"]]


def place(
    uses: Sequence[Use], signature: Signature, is_exported: bool = False
) -> tuple[Assembler, list[Placed]]:
    code = Assembler(len(signature.size_names), signature.scalars, signature.bases, is_exported)
    given = dict(zip(signature.size_names, code.sizes, strict=True))
    sized: dict[tuple[int, ...], list[Placed]] = {}  # many uses have one stage and the same sizes
    placed: list[Placed] = []
    was_single = False  # a use's own launches must stay in order
    for (host, functions, _), own, addresses, scalars, is_beside, weights in uses:
        sizes = {name: code.term(own[name], given) for name in host["sizes"]}
        if (key := (id(functions), *sizes.values())) not in sized:
            sized[key] = list(_with_sizes(code, host["launches"], functions, sizes))
        names = {
            name: code.compute("+", code.bases[base], code.term(offset_bytes, given))
            for name, (base, offset_bytes) in zip(pointer_names(host), addresses, strict=True)
        }
        weights = weights and ([*names.values()][weights[0]], weights[1])
        names.update(zip(host["scalars"], [code.scalars[x] for x in scalars], strict=True))
        is_beside &= was_single & (was_single := len(functions) == 1)
        placed += (
            x._replace(names={**names, **x.names}, is_beside=is_beside, weights=weights)
            for x in sized[key]
        )
    return code, placed


def _with_sizes(
    code: Assembler,
    launches: Sequence[Launch],
    functions: Sequence[Resolved],
    sizes: dict[str, Word],
) -> Iterator[Placed]:
    for launch, function in zip(launches, functions, strict=True):
        names = sizes | {name: code.term(x, sizes) for name, x in launch["derived"].items()}
        yield Placed(launch, function, code.term(launch["groups"], names), names)

"""The entry points of one call's program. A layer has two more, to pack its weights only once."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tilewright.errors import ArgumentError
from tilewright.export.c_code import WORKSPACE_ALIGNMENT, c_term, fact_check, size_check
from tilewright.export.interface import Entry, Interface, Pointer, name_for, size_function
from tilewright.ir.arith import round_up
from tilewright.ir.expr import LoadedIndex, Var
from tilewright.ir.kernel import Program
from tilewright.ir.types import F64
from tilewright.passes.analysis import nodes_in
from tilewright.runtime.arrays import ALIGNMENT_BYTES
from tilewright.runtime.compiling import split_preparations
from tilewright.runtime.recipes import Recipe
from tilewright.targets.compiled import Code, Use
from tilewright.targets.host_program import pointer_names
from tilewright.targets.hosting import host_program_of, term_of

_PACKED = "packed_weights"


class _Entries:
    """Of the `whole` program, or of parts that `split_preparations` has made of it."""

    def __init__(self, whole: Program, recipe: Recipe, outputs: Collection[Var]) -> None:
        self._whole, self._outputs = whole, outputs
        self._positions = {id(kernel): n for n, kernel in enumerate(whole.kernels)}
        facts = dict.fromkeys([*recipe.facts, *whole.requirements])
        self._checks = [size_check(x.name, x.low, x.high, x.multiple) for x in whole.sizes]
        self._checks += (fact_check(term_of(fact)) for fact in facts)

    def entry(
        self,
        name: str,
        programs: Sequence[Program],
        given: Iterable[Var],
        packed: Pointer | None = None,
        offsets: Mapping[str, int] | None = None,
    ) -> Entry:
        """`given` are its arrays, floats and sizes. `offsets` are of workspaces within `packed`."""
        whole, given, offsets = self._whole, [*given], offsets or {}
        kernels = [kernel for program in programs for kernel in program.kernels]
        used: set[object] = {x for kernel in kernels for x in kernel.parameters}
        used |= {x for k in kernels for surface in k.tensor_maps for x in surface.pointer.free}
        parameters: list[Pointer | str] = [
            Pointer(x.name, x in self._outputs, x.multiple if x in used else None)
            for x in given
            if x in set(whole.arrays)
        ]
        bases = [x.name for x in parameters if isinstance(x, Pointer)] + [_PACKED] * bool(packed)
        scalars, sizes = (
            [x for x in given if x in set(own)] for own in (whole.scalars, whole.sizes)
        )
        parameters += (f"{'double' if x.type is F64 else 'float'} {x.name}" for x in scalars)
        parameters += (f"int64_t {x.name}" for x in sizes)
        parts = [
            (space.pointer.name, c_term(term_of(space.size_bytes)))
            for program in programs
            for space in program.workspaces
            if space.pointer.name not in offsets
        ]
        bases += (part for part, _ in parts)
        uses, floats = [], [x.name for x in scalars]
        for program in programs:
            host = host_program_of(program)
            code = Code(host, [self._positions[id(kernel)] for kernel in program.kernels])
            addresses = [
                (bases.index(_PACKED if x in offsets else x), offsets.get(x, 0))
                for x in pointer_names(host)
            ]
            own = {x: x for x in host["sizes"]}
            uses.append(Use(code, own, addresses, [*map(floats.index, host["scalars"])]))
        parameters += [packed] if packed else []
        checks, names = self._checks if sizes or not whole.sizes else [], [x.name for x in sizes]
        return Entry(
            name,
            parameters,
            checks,
            uses,
            bases,
            dict(zip(names, names, strict=True)),
            floats,
            parts,
        )


def interface_of(
    stem: str,
    description: Sequence[str],
    program: Program,
    recipe: Recipe,
    outputs: Collection[Var],
    further_results: Sequence[Var],
) -> Interface:
    """`further_results` follow all other arrays, wherever the program has them."""
    nodes = (node for kernel in program.kernels for node in nodes_in(kernel.body))
    if any(isinstance(node, LoadedIndex) for node in nodes):
        raise ArgumentError(
            "a kernel with a loaded index cannot be exported: nothing would report a bad one"
        )
    name, maker = name_for(stem), _Entries(program, recipe, outputs)
    first = (x for x in program.arrays if x not in set(further_results))
    given = [*first, *further_results, *program.scalars, *program.sizes]
    sizes = [size.name for size in program.sizes]
    entries, definitions = [replace(maker.entry(name, [program], given), workspace_sizes=sizes)], []
    if recipe.constants.intersection(program.arrays):
        *preparations, main = split_preparations(program, recipe)
        offsets, end = {}, 0
        for space in (space for part in preparations for space in part.workspaces):
            offsets[space.pointer.name] = end
            end += round_up(int(space.size_bytes), WORKSPACE_ALIGNMENT)
        packed = Pointer(_PACKED, False, ALIGNMENT_BYTES if offsets else None)
        own, filled = (x for x in given if x in recipe.constants), packed._replace(is_written=True)
        entries.append(maker.entry(f"{name}_pack", preparations, own, filled, offsets))
        entries.append(maker.entry(f"{name}_packed", [main], given, packed, offsets))
        definitions.append(size_function(f"{name}_packed_bytes", [], str(end)))
    return Interface(stem, description, program.kernels, entries, definitions)

"""Calling an operation. A repeated call is a lookup by its signature, an allocation and a launch.

Only a call whose signature is new is checked, so the signature holds all that a check looks at.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.api import options
from tilewright.api.binding import OUT, Binding, operand_name
from tilewright.api.entries import Entry, new_entry
from tilewright.api.tracing import Epilogue, Traced, trace
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.problems.formula import Formula
from tilewright.runtime import arguments
from tilewright.runtime.arguments import READERS, map_arrays
from tilewright.runtime.arrays import HOST, Array, name_of_dtype
from tilewright.runtime.families import Families
from tilewright.runtime.frameworks import dlpack
from tilewright.runtime.launching import Place, Prepared
from tilewright.runtime.loose import LooseFamilies
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.tables import COUNTS, remember

MAX_SIGNATURES = 4096
MAX_LAYER_SIGNATURES = 256
# So many shapes get kernels of their own. A function's calls may come from many layers.
SPECIALISED_SHAPES, SPECIALISED_LAYER_SHAPES = 8, 2


@dataclass(frozen=True)
class Operation:
    """`state` takes a binding and the `options`, checks them, and gives the problem's recipe.

    `check_weights` takes the same, but makes only the checks that need no first input.
    """

    inputs: tuple[str, ...]
    options: tuple[str, ...]
    state: Callable[..., Recipe]
    check_weights: Callable[..., object] | None = None
    is_loose: bool = False  # its recipes have `varying` sizes, and no `stretches`

    @property
    def setting_names(self) -> tuple[str, ...]:
        return *self.options, *options.COMMON_NAMES


_DISPATCHERS: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def forget_signatures() -> None:
    """For when the same call should now choose another program. Compiled ones are kept."""
    with BUILD_LOCK:
        for dispatcher in _DISPATCHERS:
            dispatcher.table.clear()


class Dispatcher:
    """The calls of one function, or of one layer, which fixes settings and the later inputs."""

    def __init__(
        self,
        operation: Operation,
        constants: Mapping[str, Any] | None = None,
        settings: tuple[Any, ...] = (),
        dynamic: tuple[int, ...] = (),
    ) -> None:
        self.operation = operation
        self.constants = constants or {}
        self.settings = settings
        self.table: dict[Hashable, Entry] = {}
        shapes = SPECIALISED_LAYER_SHAPES if constants else SPECIALISED_SHAPES
        self.families = LooseFamilies() if operation.is_loose else Families(shapes, dynamic)
        self._prepared = Prepared()
        self._weights = self.constants, self._prepared

    def remember(self, key: Hashable, entry: Entry) -> Entry:
        """The caller holds the build lock."""
        _DISPATCHERS.add(self)
        limit = MAX_LAYER_SIGNATURES if self.constants else MAX_SIGNATURES
        return remember(self.table, key, entry, limit)

    def call(
        self,
        settings: tuple[Any, ...],
        inputs: tuple[Any, ...],
        epilogue: Epilogue | Traced | None,
        operands: Sequence[Array],
        out: Array,
    ) -> Array:
        if type(operands) is not tuple:
            operands = checked_operands(operands)
        formula, numbers = (None, []) if epilogue is None else trace(epilogue, len(operands))
        captured = len(numbers)
        addresses: list[int] = []
        try:
            # 1.0 and True equal 1, but only 1 is a stride.
            key: list[Hashable] = [formula, settings, *map(type, settings)]
            for value in (*inputs, *operands, out):
                key.append(READERS[type(value)](value, addresses, numbers))  # noqa: PERF401
            run, overlaps, claim = self.table[tuple(key)]
        except Exception:  # a new signature, or a wrong argument, which the slow path will name
            run = None
        if run is not None and (overlaps is None or not overlaps(addresses)):
            if overlaps is not None:
                claim(out)
            COUNTS.hits += 1
            return run(addresses, numbers, out)
        if list in map(type, settings):
            return self.call(options.frozen(settings), inputs, epilogue, operands, out)
        return self._call_slowly(
            settings, self.named(inputs, operands, out), formula, numbers[:captured]
        )

    def call_on(self, x: Any, formula: Formula | None, captured: tuple[float, ...]) -> Array:
        """`call` for a layer with no operands, no `out`, and an epilogue that is traced already."""
        addresses: list[int] = []
        numbers = [*captured]
        try:
            run = self.table[formula, (), READERS[type(x)](x, addresses, numbers), None].run
        except Exception:
            run = None
        if run is None:
            return self._call_slowly((), self.named((x,), (), None), formula, [*captured])
        COUNTS.hits += 1
        return run(addresses, numbers, None)

    def named(self, inputs: Sequence[Any], operands: Sequence[Array], out: Array) -> dict[str, Any]:
        values = dict(zip(self.operation.inputs, inputs, strict=False))
        values.update((operand_name(position), x) for position, x in enumerate(operands))
        return values | {OUT: out}

    def bind(
        self,
        settings: tuple[Any, ...],
        values: Mapping[str, Any],
        formula: Formula | None,
        to_run: bool,
    ) -> tuple[Binding, Recipe]:
        """Makes every check. The caller holds the build lock."""
        settings, count = options.frozen(settings or self.settings), len(self.operation.options)
        common = options.common(*settings[count:])
        binding = Binding(values, self.constants, formula, common, to_run)
        return binding, self.operation.state(binding, *settings[:count])

    def _call_slowly(
        self,
        settings: tuple[Any, ...],
        given: dict[str, Any],
        formula: Formula | None,
        captured: list[float],
    ) -> Array:
        """Makes the arguments usable, builds what is missing, and copies what `out` overlaps."""
        out_dtype = (settings or self.settings)[len(self.operation.options)]
        values = usable(given, self.constants, out_dtype)
        if _hashable(settings) is not settings:
            settings = options.frozen(settings)
        while True:
            addresses: list[int] = []
            numbers = list(captured)
            key = key_of(formula, settings, values.values(), addresses, numbers)
            entry, keep_alive = self._entry(key, settings, values, formula)
            shared = entry.overlaps(addresses) if entry.overlaps else []
            if not shared:
                break
            values = {name: _with_copies(name, x, shared) for name, x in values.items()}
        if entry.overlaps:
            entry.claim(values[OUT])
        result = entry.run(addresses, numbers, values[OUT])
        del keep_alive
        arguments.settle_foreign(given.items(), values.values())
        return _as_the_caller_holds_arrays(result, given)

    def _entry(
        self,
        key: Hashable,
        settings: tuple[Any, ...],
        values: Mapping[str, Any],
        formula: Formula | None,
    ) -> tuple[Entry, Prepared]:
        """The entry, and the workspaces that have to outlive its launch."""
        if known := self.table.get(key):
            COUNTS.hits += 1
            return known, self._prepared
        with BUILD_LOCK:
            binding, recipe = self.bind(settings, values, formula, to_run=True)
            place = Place(binding.first_framework, binding.device or HOST)
            # A captured launch does not run, and its memory is the graph's: what it prepares is
            # good only for that graph.
            capturing = place.framework.is_capturing(place.device)
            prepared = self._prepared.fork() if capturing else self._prepared
            before = len(prepared)
            build, sizes = self.families.serve(recipe, binding.machine)
            entry = new_entry(binding, build, sizes, place, prepared, self._weights)
            if len(prepared) > before:
                if capturing:
                    return entry, prepared
                place.framework.settle(place.device)
            return self.remember(key, entry), prepared


def key_of(
    formula: Formula | None,
    settings: tuple[Any, ...],
    values: Iterable[Any],
    addresses: list[int],
    numbers: list[float],
) -> Hashable:
    """A call's place in a dispatcher's table. Its addresses and numbers are added to the lists."""
    signatures = [READERS[type(x)](x, addresses, numbers) for x in values]
    return formula, _hashable(settings), *map(type, settings), *map(_hashable, signatures)


def checked_operands(operands: object, name: str = "operands") -> tuple[Array, ...]:
    if not isinstance(operands, list | tuple):
        raise ArgumentTypeError(
            f"{name} must be a tuple of arrays, such as (skip,), not {type(operands).__name__}"
        )
    return tuple(operands)


def usable(
    given: Mapping[str, Any], constants: Mapping[str, Any] | None = None, out_dtype: object = None
) -> dict[str, Any]:
    """The arguments as arrays of known frameworks that kernels can address."""
    named = {**given, **(constants or {})}.items()
    beside = [array for name, value in named for _, array in arguments.leaves(name, value)]
    beside += [] if out_dtype is None else [name_of_dtype(out_dtype, "out_dtype")]
    read, written = (partial(each, beside=beside) for each in (arguments.readable, _writable))
    return {
        name: map_arrays(name, x, written if name == OUT else read) for name, x in given.items()
    }


def _writable(name: str, array: Array, beside: Iterable[object]) -> Array:
    if arguments.is_foreign(array):
        dlpack.require_writable(array, name)
    array = arguments.adopted(name, array, beside)
    if arguments.framework_for(array, name).needs_copy(array):
        raise ArgumentError(f"{name} must be aligned to its elements, and hold them natively")
    return array


def _hashable(part: object) -> Hashable:
    """What cannot be hashed is a wrong option, or a target that goes by its identity."""
    try:
        hash(part)
    except TypeError:
        return tuple(map(_hashable, part)) if isinstance(part, tuple) else _Identity(part)
    return part


class _Identity:
    def __init__(self, held: object) -> None:
        self._held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._held is self._held

    def __hash__(self) -> int:
        return id(self._held)


def _with_copies(name: str, value: Any, names: Sequence[str]) -> Any:
    return map_arrays(name, value, lambda n, x: arguments.copied(n, x) if n in names else x)


def _as_the_caller_holds_arrays(result: Array, given: Mapping[str, Any]) -> Array:
    if type(result) is tuple:
        first, *others = result
        rest = (_as_the_caller_holds_arrays(x, {**given, OUT: None}) for x in others)
        return _as_the_caller_holds_arrays(first, given), *rest
    if given[OUT] is not None:
        return given[OUT]
    _, first = next(arguments.leaves("", next(iter(given.values()))))
    if not arguments.is_foreign(first):
        return result
    return map_arrays(OUT, result, lambda _, array: dlpack.hand_back(array, first))

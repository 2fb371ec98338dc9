"""From a checked call to the entry that serves every call with its signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.api.binding import OUT, Binding
from tilewright.api.limits import check_host_memory
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.composites import Tensor
from tilewright.runtime.launching import (
    Overlaps,
    Place,
    Prepared,
    Run,
    runner,
    with_further_results,
)
from tilewright.runtime.stages import Build
from tilewright.targets.host_program import evaluate


class Entry(NamedTuple):
    run: Run
    overlaps: Callable[[Sequence[int]], list[str]] | None  # for a call with `out`
    claim: Callable[[Array], None]


def new_entry(
    binding: Binding,
    build: Build,
    sizes: Mapping[str, int],
    place: Place,
    prepared: Prepared,
    owner: object,
) -> Entry:
    """`owner` holds a layer's weights, packed and not, for the graphs that capture its calls."""
    new, framework = binding.new_result, place.framework
    if place.device == HOST:
        stages = (*build.preparations, build.main)
        spaces = (space for stage in stages for space in stage.host["workspaces"])
        workspace_bytes = sum(evaluate(space["size_bytes"], sizes) for space in spaces)
        results = [*binding.further_results.values(), *([new.facts] if new else [])]
        check_host_memory(sum(facts.extent_bytes[1] for facts in results), workspace_bytes)
    deliver = framework.deliverer(place.device)
    allocate = overlaps = None
    if new is None:
        overlaps, deliver = _overlaps(binding).find, None
        _claimer(binding)(binding.values[OUT])
    else:
        facts = new.facts
        allocate = framework.allocator(facts.shape, facts.strides, facts.type, place.device)
        if new.blocked:
            deliver = _wrapper(deliver, *new.blocked)
    launch = build.main.bind(sizes, build.extents(binding.extents_bytes))
    allocate_workspaces = place.workspace_allocator(build.main.host["workspaces"], sizes)
    # Last, so that no failure comes between a preparation's launch and the caller's wait for it.
    fixed = fixed_arguments(binding, build, place, prepared)
    keeping = (framework, owner) if place.device.kind == "cuda" else (None, None)
    run = runner(launch, place.stream, allocate, allocate_workspaces, deliver, *fixed, *keeping)
    if binding.further_results:
        run = with_further_results(run, place, [*binding.further_results.values()])
    return Entry(run, overlaps, _claimer(binding) if new is None else framework.claim)


def fixed_arguments(
    binding: Binding, build: Build, place: Place, prepared: Prepared
) -> tuple[list[int], list[float]]:
    """The addresses and numbers of a layer's constants, and of what is prepared from them."""
    addresses = {binding.pointer(n).name: binding.facts[n].address for n in binding.constant_arrays}
    numbers = {binding.scalar(n).name: binding.numbers[n] for n in binding.constant_numbers}
    extents = build.extents(binding.extents_bytes)
    filled = prepared.addresses(build, place, binding.machine.key, addresses, numbers, extents)
    return [*addresses.values(), *filled], list(numbers.values())


def _claimer(binding: Binding) -> Callable[[Array], None]:
    claim = binding.frameworks[OUT].claim
    return (lambda out: claim(out.buffer)) if isinstance(binding.values[OUT], Tensor) else claim


def _wrapper(
    deliver: Callable[[Array], Array] | None, layout: str, shape: tuple[int, ...]
) -> Callable[[Array], Tensor]:
    return lambda buffer: Tensor(deliver(buffer) if deliver else buffer, layout, shape)


def _overlaps(binding: Binding) -> Overlaps:
    names = binding.array_names
    inputs = {
        name: binding.facts[name] for name in names[: names.index(OUT)] if name in binding.facts
    }
    out = binding.tensor(OUT)
    operands = {name: binding.tensor(name) for name in inputs if name.startswith("operands")}
    in_place = [name for name, x in operands.items() if (x.axes, x.type) == (out.axes, out.type)]
    return Overlaps(inputs, binding.facts[OUT], in_place)

"""From the builder's IR to the IR that is emitted: the passes, in order."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.printer import format_kernel
from tilewright.passes.assign_staging import assign_staging
from tilewright.passes.divide_by_magic import divide_by_magic
from tilewright.passes.drop_unused_parameters import drop_unused_parameters
from tilewright.passes.expand_functions import expand_functions
from tilewright.passes.fold_pointer_offsets import fold_pointer_offsets
from tilewright.passes.hoist_header_fields import hoist_header_fields
from tilewright.passes.materialise_headers import materialise_headers
from tilewright.passes.overlap_launches import overlap_launches
from tilewright.passes.place_buffers import place_buffers
from tilewright.passes.place_values import place_values
from tilewright.passes.redirect_masked_loads import redirect_masked_loads
from tilewright.passes.reduce_strength import reduce_strength
from tilewright.passes.remove_dead_code import remove_dead_code
from tilewright.passes.shorten_activations import shorten_activations
from tilewright.passes.simplify import simplify
from tilewright.passes.split_roles import split_roles
from tilewright.plan.capabilities import Capabilities


@dataclass(frozen=True)
class PassRecord:
    """A pass and the kernel after it. A kernel's records begin with one named `input`."""

    name: str
    kernel: Kernel
    seconds: float


def lower(
    kernel: Kernel, capabilities: Capabilities, trace: list[PassRecord] | None = None
) -> Kernel:
    records = [] if trace is None else trace
    records.append(PassRecord("input", kernel, 0.0))

    def run(step: Callable[..., Kernel], *arguments: Capabilities) -> None:
        start = time.perf_counter()
        result = step(records[-1].kernel, *arguments)
        records.append(PassRecord(step.__name__, result, time.perf_counter() - start))

    # First, so that every other pass sees each role's own loops.
    run(split_roles)
    run(overlap_launches, capabilities)
    # The passes below look for address arithmetic in offsets only.
    run(fold_pointer_offsets)
    # Both uncover perfect nests, and spare the later passes work.
    run(simplify)
    run(remove_dead_code)
    # Before headers hide which buffer a message touches.
    run(assign_staging, capabilities)
    # Needs the bounds of the loop's own index, which an offset shared by the nest would widen.
    run(redirect_masked_loads, capabilities)
    # Before headers, whose stores would take the addresses out of the messages.
    run(reduce_strength)
    run(materialise_headers, capabilities)
    # A header's fields can leave a loop only after the header has.
    run(place_buffers)
    run(hoist_header_fields)
    # These three hide what the simplifier and the passes above could recognise.
    run(divide_by_magic)
    run(shorten_activations, capabilities)
    run(expand_functions, capabilities)
    # The last to touch the body: no pass sees through the names that it gives.
    run(place_values)
    run(drop_unused_parameters)
    return records[-1].kernel


def lower_program(
    program: Program, capabilities: Capabilities, trace: list[PassRecord] | None = None
) -> Program:
    return replace(program, kernels=tuple(lower(k, capabilities, trace) for k in program.kernels))


def _tile_sections(kernel: Kernel) -> list[str]:
    """The tile program that the kernel came from, after each of its own passes that changed it."""
    texts: dict[str, str] = {}
    for name, listing in kernel.listings:
        texts.setdefault(listing(), name)
    return [f"== {name}\n{text}" for text, name in texts.items()]


def format_trace(records: Sequence[PassRecord]) -> str:
    """The IR after each pass that changed it."""
    sections = []
    previous = None
    for record in records:
        if record.name == "input":
            sections += _tile_sections(record.kernel)
        if record.kernel != previous:
            heading = f"== {record.name} ({record.seconds * 1e3:.1f} ms)"
            sections.append(f"{heading}\n{format_kernel(record.kernel)}")
        previous = record.kernel
    return "\n\n".join(sections)

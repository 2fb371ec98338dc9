"""Lowering a model's launches for a target, and computing its constants on this machine.

The target need not be here. What follows from the weights alone is the same on any target, so this
processor computes it. Only the packing is the target's own code: where that cannot run here, the
interpreter runs it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

from tilewright.graph.partition.launches import Buffer, Launch
from tilewright.ir.kernel import Program
from tilewright.runtime.arenas import allocate
from tilewright.runtime.arrays import HOST, Device
from tilewright.runtime.compiling import build, digest_of, lowered_parts
from tilewright.runtime.folding import Constant, Folding
from tilewright.runtime.frameworks.numpy import NUMPY
from tilewright.runtime.launching import Place
from tilewright.runtime.machines import Machine, machine_for
from tilewright.runtime.pages import Pages
from tilewright.runtime.plans import Arguments, Outline
from tilewright.runtime.recipes import Preferring, Recipe
from tilewright.runtime.stages import Build, ProgramStage
from tilewright.runtime.tuning_file import labels_for
from tilewright.targets.base import Target
from tilewright.targets.cpu import host
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.interpreter.target import InterpreterTarget

_HERE = Place(NUMPY, HOST)


def _runs_here(target: Target) -> Target:
    """One that can run the target's programs on the host's memory."""
    if isinstance(target, CpuTarget) and not host.why_cannot_run(target.isa):
        return target
    return InterpreterTarget(target.capabilities)


def outline_for(launches: Sequence[Launch], arguments: Arguments, machine: Machine) -> Outline:
    """The stages of its `steps` hold lowered programs. The caller holds the build lock."""
    here = machine_for(None, HOST, to_run=True)
    preparations: dict[str, ProgramStage] = {}

    def prepared(part: Program) -> ProgramStage:
        stage = ProgramStage(part, digest := digest_of(part), _runs_here(machine.target))
        return preparations.setdefault(digest, stage)

    def build_of(recipe: Recipe, is_constant: bool) -> Build:
        if is_constant:
            return build(recipe, here, labels_for(recipe, here))
        program = recipe.program(machine, Preferring(labels_for(recipe, machine)))
        *parts, main = lowered_parts(program, recipe, machine)
        return Build(tuple(map(prepared, parts)), ProgramStage(main, "", machine.target))

    return Outline(launches, arguments, build_of)


class _Clearing(Folding):
    """Padding would otherwise carry whatever this process last had there into the file."""

    def allocated(self, buffer: Buffer, pages: Pages | None = None) -> Constant:
        constant = super().allocated(buffer, pages)
        ctypes.memset(constant.address, 0, self.size_bytes(buffer))
        return constant


def _on_host(address: int, size_bytes: int, device: Device) -> Constant:
    if device == HOST:
        return Constant(None, address)
    from tilewright.targets.cuda.driver import checked, cuda, current, open_device

    copy = Constant(*allocate(_HERE, size_bytes))
    with current(open_device(device.number)):
        checked(cuda().cuCtxSynchronize())
        checked(cuda().cuMemcpyDtoH(copy.address, address, size_bytes))
    return copy


def fixed_arrays(
    outline: Outline, frozen: Mapping[Buffer, int], device: Device
) -> dict[Buffer, Constant]:
    """The constants, and the `frozen` arguments at these addresses, in the host's memory."""
    given = {x: _on_host(at, int(x.size_bytes), device) for x, at in frozen.items()}
    addresses = {buffer: x.address for buffer, x in given.items()}
    folding = _Clearing(outline.once, outline.sizes, _HERE)
    made = folding.made(outline.constants, addresses, {buffer: buffer for buffer in given})
    return given | dict(zip(outline.constants, made, strict=True))

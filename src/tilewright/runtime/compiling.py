"""From a recipe to its build: found in memory, read from the disk cache, or compiled.

Where some arrays are constant, a kernel that only rewrites them into a workspace is split off as
a preparation. Its owner runs that once and passes the result to the rest as one more array.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright.ir.kernel import Program, Workspace
from tilewright.problems.steps import views_of
from tilewright.runtime import disk, stored_builds
from tilewright.runtime.collecting import collector_paused
from tilewright.runtime.machines import Machine
from tilewright.runtime.recipes import Preferring, Recipe, SteeredMachine
from tilewright.runtime.stages import Build, NativeStage, ProgramStage
from tilewright.runtime.tables import COUNTS, remember
from tilewright.targets.compiled import NativeTarget
from tilewright.targets.hosting import host_program_of

MAX_BUILDS = 1024

_BUILDS: dict[Hashable, Build] = {}
# Builds for different shapes often pack their weights alike.
_PREPARATIONS: dict[Hashable, NativeStage] = {}


def build(recipe: Recipe, machine: Machine, labels: tuple[str, ...] = ()) -> Build:
    """`labels` are those of tuned schedules. The caller holds the build lock."""
    key = (recipe, machine.key, labels)
    if key in _BUILDS:
        COUNTS.hits += 1
        return _BUILDS[key]
    if machine.native:
        with collector_paused():
            built = Build.of(_native_stages(recipe, machine, machine.native, labels))
    else:
        if isinstance(machine, SteeredMachine):
            parts = split_preparations(machine.planner(recipe), recipe)
        else:
            parts = lowered_parts(recipe.program(machine, Preferring(labels)), recipe, machine)
        built = Build.of([ProgramStage(part, digest_of(part), machine.target) for part in parts])
    return remember(_BUILDS, key, built, MAX_BUILDS)


def is_built(recipe: Recipe, machine: Machine, labels: tuple[str, ...]) -> bool:
    """Whether `build` would have nothing to compile."""
    if (recipe, machine.key, labels) in _BUILDS or not machine.native:
        return True
    return disk.read(stored_builds.key_of(recipe, labels, machine.native)) is not None


def _native_stages(
    recipe: Recipe, machine: Machine, target: NativeTarget, labels: Sequence[str]
) -> list[NativeStage]:
    disk_key = stored_builds.key_of(recipe, labels, target)
    if stages := stored_builds.load(disk_key, target):
        COUNTS.loaded += sum(len(stage.host["launches"]) for stage in stages)
        return stages
    program = recipe.program(machine, Preferring(labels))
    *preparations, main = lowered_parts(program, recipe, machine)
    stages = []
    for part in preparations:
        key = (digest := digest_of(part), machine.key)
        if key not in _PREPARATIONS:
            remember(_PREPARATIONS, key, _compiled(part, digest, target), MAX_BUILDS)
        stages.append(_PREPARATIONS[key])
    stages.append(_compiled(main, "", target))
    if program.kernels:
        stored_builds.save(disk_key, stages)
    return stages


def _compiled(program: Program, digest: str, target: NativeTarget) -> NativeStage:
    code = target.code_of(target.source(program)) if program.kernels else b""
    COUNTS.compiled += len(program.kernels)
    return NativeStage(host_program_of(program), digest, code, target)


def digest_of(program: Program) -> str:
    from tilewright.ir.printer import format_program

    alignments = [pointer.multiple for pointer in program.arrays]
    return hashlib.sha256(f"{alignments}{format_program(program)}".encode()).hexdigest()


def lowered_parts(program: Program, recipe: Recipe, machine: Machine) -> list[Program]:
    from tilewright.passes.pipeline import lower_program

    *preparations, main = split_preparations(program, recipe)
    if (settled := recipe.settled) is not None:
        if recipe.constants and recipe.constants <= settled:  # and so is what is packed from them
            settled |= {*main.arrays} - {*program.arrays}
        main = replace(main, kernels=tuple(replace(x, settled=settled) for x in main.kernels))
    return [lower_program(part, machine.target.capabilities) for part in (*preparations, main)]


def split_preparations(program: Program, recipe: Recipe) -> list[Program]:
    """The programs that need to run only once, and last the one that runs on every call."""
    fixed = set(recipe.constants)
    writers = Counter(views_of(step)[-1].pointer for step in recipe.problem.steps)
    untouched = {w.pointer: w for w in program.workspaces if writers[w.pointer] <= 1}
    preparations: list[Program] = []
    kept: list[Workspace] = []
    remaining = []
    for kernel in program.kernels:
        written = tuple(untouched.pop(p) for p in kernel.pointers if p in untouched)
        read = tuple(p for p in kernel.pointers if all(p is not w.pointer for w in written))
        scalars = tuple(p for p in kernel.parameters if p in program.scalars)
        # One that reads nothing is clearing a workspace which a later kernel will change.
        if written and read and fixed.issuperset((*read, *scalars)):
            preparations.append(Program(read, (kernel,), (), scalars, written))
            fixed.update(workspace.pointer for workspace in written)
            kept += written
        else:
            remaining.append(kernel)
    main = replace(
        program,
        arrays=(*program.arrays, *(workspace.pointer for workspace in kept)),
        kernels=tuple(remaining),
        workspaces=tuple(workspace for workspace in program.workspaces if workspace not in kept),
    )
    return [*preparations, main]

"""For a CPU: an object file, and a header whose entry point lists its kernels' tasks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.export.interface import Interface, c_term, derived_values, function, scope
from tilewright.ir.kernel import Program
from tilewright.ir.stmt import Multiply
from tilewright.ir.walk import statements_of
from tilewright.targets.cpu import dealing, native
from tilewright.targets.cpu.dealing import PROGRESS_BYTES, Team
from tilewright.targets.cpu.isa import X86, InstructionSet
from tilewright.targets.cpu.launcher import entry_name
from tilewright.targets.cpu.pool import MAX_THREADS
from tilewright.targets.cpu.target import CpuTarget

# Older compilers cannot ask about these, and no processor has AVX2 without them.
_IMPLIED_FEATURES = {"f16c", "lzcnt", "movbe"}
_FORK = """\
static inline void {name}_fork(void (*task)(void *, int64_t), void *job, int threads, void *pool) {{
  (void)threads, (void)pool;
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  task(job, omp_get_thread_num());
#else
  task(job, 0);
#endif
}}

static inline void {name}_yield(void) {{
#if defined(_OPENMP) && !defined(_WIN32)
  sched_yield();
#endif
}}"""
_INCLUDES = """\
#ifdef _OPENMP
#include <omp.h>
#ifndef _WIN32
#include <sched.h>
#endif
#endif"""


_ASK_FOR_TILES = """\
#ifdef __linux__
static __thread long refused = 1;
if (refused) {
  long call = 158; /* arch_prctl, asking to use AMX */
  __asm__ volatile("syscall" : "+a"(call) : "D"(0x1023L), "S"(18L) : "rcx", "r11", "memory");
  refused = call;
}
if (refused) return TILEWRIGHT_WRONG_MACHINE;
#endif"""


def _needed(target: CpuTarget, program: Program) -> InstructionSet:
    """A program that has no dot product or tile runs on processors without them."""
    statements = (stmt for kernel in program.kernels for stmt in statements_of(kernel.body))
    multiplies = any(isinstance(stmt, Multiply) for stmt in statements)
    return target.isa if multiplies else replace(target.isa, extensions=frozenset())


def _machine_check(isa: InstructionSet) -> Iterator[str]:
    if isa.architecture == X86:
        yield "#ifdef __GNUC__"
        for feature in sorted((isa.required | isa.extensions) - _IMPLIED_FEATURES):
            yield f'if (!__builtin_cpu_supports("{feature}")) return TILEWRIGHT_WRONG_MACHINE;'
        if "amx-tile" in isa.extensions:
            yield from _ASK_FOR_TILES.splitlines()
        yield "#endif"


def _kernel_names(interface: Interface) -> list[str]:
    return [entry_name(x["name"], n) for n, x in enumerate(interface.host["launches"])]


def _task(interface: Interface, position: int, block: str) -> Iterator[str]:
    host = interface.host
    launch = host["launches"][position]
    yield from derived_values(launch)
    for at, parameter in enumerate(launch["parameters"]):
        field = "real" if parameter in host["scalars"] else "whole"
        yield f"{block}[{at}].{field} = {'(uintptr_t)' * (parameter in host['arrays'])}{parameter};"
    kernel = f"{interface.name}_{entry_name(launch['name'], position)}"
    yield f"*next++ = (uintptr_t){kernel}, *next++ = (uintptr_t){block};"
    yield f"*next++ = {c_term(launch['groups'])}, *next++ = {dealing.steps_per_group(launch)};"


def _entry(interface: Interface, staging_bytes: int, parts: list[tuple[str, str]]) -> Iterator[str]:
    host, name = interface.host, interface.name
    yield "if (!workspace) return TILEWRIGHT_BAD_POINTER;"
    yield f"if (threads < 1 || threads > {MAX_THREADS}) return TILEWRIGHT_BAD_SIZE;"
    yield from interface.workspace_places("tilewright_aligned((uintptr_t)workspace)", parts)
    team = {
        "threads": "(uint64_t)threads",
        "fork": f"(uintptr_t){name}_fork",
        "thread_number": "0",
        "pool": "1",  # anything but null, so that tasks are given their thread's number
        "yield_core": f"(uintptr_t){name}_yield",
        "progress": "tw_progress",
        "staging": "staging",
        "staging_stride_bytes": f"tilewright_aligned({staging_bytes})",
    }
    yield f"const uint64_t tw_team[] = {{{', '.join(team[field] for field in Team._fields)}}};"
    yield f"uint64_t tw_tasks[{4 * len(host['launches']) or 1}], *next = tw_tasks;"
    for position, launch in enumerate(host["launches"]):
        block = f"tw_arguments{position}"
        yield f"union {{ uint64_t whole; double real; }} {block}[{len(launch['parameters']) or 1}];"
        yield from scope(_task(interface, position, block))
    yield f"{name}_{dealing.ENTRY}(tw_team, tw_tasks, (next - tw_tasks) / 4);"
    yield "return TILEWRIGHT_OK;"


def files(interface: Interface, target: CpuTarget) -> dict[str, bytes]:
    name, launches = interface.name, interface.host["launches"]
    isa, kernels = _needed(target, interface.program), _kernel_names(interface)
    staging_bytes = max((launch["staging_bytes"] for launch in launches), default=0)
    parts = [
        ("tw_progress", f"(uint64_t)threads * {PROGRESS_BYTES}"),
        ("staging", f"threads * tilewright_aligned({staging_bytes})"),
    ]
    signature = f"static inline int {name}({', '.join([*interface.parameters(), 'int threads'])})"
    body = [
        *_machine_check(isa),
        *interface.checks(),
        *_entry(interface, staging_bytes, parts),
    ]
    header = interface.header(
        [f"For {target.isa.name}. Link the object file and -lm; for threads, build with -fopenmp."],
        [_INCLUDES],
        [
            *(f"void {name}_{kernel}(void *, void *, int64_t, int64_t);" for kernel in kernels),
            f"int {name}_{dealing.ENTRY}(const uint64_t *, const uint64_t *, int64_t);",
            _FORK.format(name=name),
            interface.workspace_function(parts, "int threads"),
            function(signature, body),
        ],
    )
    source = target.source(interface.program) + dealing.source(isa.architecture)
    for symbol in (*kernels, dealing.ENTRY):  # so that one program can link several exports
        source = source.replace(f"@{symbol}(", f"@{name}_{symbol}(")
    return {".h": header.encode(), ".o": native.compile_linkable(source, isa)}

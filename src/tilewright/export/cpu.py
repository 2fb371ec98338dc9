"""For a CPU: an object file with the kernels and the routines, and a header that starts them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.export.c_code import function, size_check
from tilewright.export.frames import Tables
from tilewright.export.interface import Entry, Interface, Part
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.stmt import Multiply
from tilewright.ir.walk import statements_of
from tilewright.targets.cpu import dealing, executing, launcher, native
from tilewright.targets.cpu.dealing import PROGRESS_BYTES, Team
from tilewright.targets.cpu.isa import X86, InstructionSet
from tilewright.targets.cpu.pool import MAX_THREADS
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.routines import Resolved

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


def _needed(target: CpuTarget, kernels: Sequence[Kernel]) -> InstructionSet:
    """Kernels that have no dot product or tile run on processors without them."""
    statements = (stmt for kernel in kernels for stmt in statements_of(kernel.body))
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


def _entry(interface: Interface, entry: Entry, tables: Tables, own: list[Part]) -> Iterator[str]:
    yield size_check("threads", 1, MAX_THREADS)
    yield from entry.opening("tilewright_aligned((uintptr_t)workspace)", own)
    team = {
        "threads": "(uint64_t)threads",
        "fork": f"(uintptr_t){interface.name}_fork",
        "thread_number": "0",
        "pool": "1",  # anything but null, so that tasks are given their thread's number
        "yield_core": f"(uintptr_t){interface.name}_yield",
        "progress": "tw_progress",
        "staging": "tw_staging",
        "staging_stride_bytes": f"tilewright_aligned({interface.staging_bytes})",
    }
    yield f"const uint64_t tw_team[] = {{{', '.join(team[field] for field in Team._fields)}}};"
    yield "int64_t *const tw_words = (int64_t *)(uintptr_t)tw_frame;"
    yield from tables.filling("tw_team")
    yield f"{interface.name}_execute(tw_words);"
    yield f"return {entry.status};"


def _listed(tables: Tables) -> Iterator[tuple[str, int, Sequence[Resolved]]]:
    """Each one's name, its bits, and its contents."""
    yield tables.name_of("routine"), 32, tables.routine
    yield tables.name_of("frame"), 64, tables.frame
    yield tables.name_of("pointers"), 32, tables.pointers


def _constant(name: str, bits: int, words: Sequence[Resolved]) -> str:
    values = (f"ptrtoint (ptr @{x} to i64)" if isinstance(x, str) else x for x in words)
    listed = ", ".join(f"i{bits} {value}" for value in values)
    return f"@{name} = constant [{len(words)} x i{bits}] [{listed}]"


def files(interface: Interface, target: CpuTarget) -> dict[str, bytes]:
    name, kernels, isa = interface.name, interface.kernels, _needed(target, interface.kernels)
    symbols = [launcher.entry_name(kernel.name, n) for n, kernel in enumerate(kernels)]
    tables = [
        Tables(x, launcher.assemble(x.uses_calling(symbols), x.signature, is_exported=True)[0])
        for x in interface.entries
    ]
    constants = [table for each in tables for table in _listed(each)]
    own = [
        ("tw_frame", str(max(x.frame_bytes for x in tables))),
        ("tw_progress", f"(uint64_t)threads * {PROGRESS_BYTES}"),
        ("tw_staging", f"threads * tilewright_aligned({interface.staging_bytes})"),
    ]
    entries = (
        function(
            f"static inline {entry.declaration('int threads')}",
            [*_machine_check(isa), *_entry(interface, entry, its_tables, own)],
        )
        for entry, its_tables in zip(interface.entries, tables, strict=True)
    )
    header = interface.header(
        [f"For {target.isa.name}. Link the object file and -lm; for threads, build with -fopenmp."],
        [_INCLUDES],
        [
            "\n".join(f"extern const int{bits}_t {table}[];" for table, bits, _ in constants),
            f"int {name}_execute(int64_t *frame);",
            _FORK.format(name=name),
            *interface.workspace_functions(own, "int threads"),
            *entries,
        ],
    )
    source = target.source(Program((), tuple(kernels))) + dealing.source(isa.architecture)
    # So that one program can link several exports.
    source = re.sub("(?m)^define (?!internal)", "define internal ", source + dealing.SEVERAL_SOURCE)
    source += executing.source().replace("@execute(", f"@{name}_execute(")
    source += "\n".join(_constant(*table) for table in constants)
    return {".h": header.encode(), ".o": native.compile_linkable(source, isa)}

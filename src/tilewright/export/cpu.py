"""For a CPU: an object file, and a header whose entry point packs the object's one argument."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.export.interface import Interface, c_term, derived_values, function, scope
from tilewright.ir.kernel import Program
from tilewright.ir.stmt import Multiply
from tilewright.ir.walk import statements_of
from tilewright.targets.cpu import native
from tilewright.targets.cpu.arguments import ENTRY, Team
from tilewright.targets.cpu.dealing import CURSOR_BYTES
from tilewright.targets.cpu.isa import X86, InstructionSet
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
}}"""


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
        "cursors": "cursors",
        "staging": "staging",
        "staging_stride_bytes": f"tilewright_aligned({staging_bytes})",
    }
    words = [team[field] for field in Team._fields]
    words += [f"(uintptr_t){array}" for array in host["arrays"]]
    words += [workspace["name"] for workspace in host["workspaces"]]
    own = [1 + len(launch["derived"]) for launch in host["launches"]]
    count = len(words) + len(host["scalars"]) + len(host["sizes"]) + sum(own)
    yield f"union {{ uint64_t whole; double real; }} words[{count}], *next = words;"
    yield from (f"next++->whole = {word};" for word in words)
    yield from (f"next++->real = {scalar};" for scalar in host["scalars"])
    yield from (f"next++->whole = {size};" for size in host["sizes"])
    for launch in host["launches"]:
        values = (f"next++->whole = {c_term(x)};" for x in (launch["groups"], *launch["derived"]))
        yield from scope([*derived_values(launch), *values])
    yield f"{name}_{ENTRY}(words);"
    yield "return TILEWRIGHT_OK;"


def files(interface: Interface, target: CpuTarget) -> dict[str, bytes]:
    name, launches = interface.name, interface.host["launches"]
    isa = _needed(target, interface.program)
    staging_bytes = max((launch["staging_bytes"] for launch in launches), default=0)
    parts = [
        ("cursors", f"(uint64_t)threads * {CURSOR_BYTES}"),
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
        ["#ifdef _OPENMP", "#include <omp.h>", "#endif"],
        [
            f"void {name}_{ENTRY}(void *words);",
            _FORK.format(name=name),
            interface.workspace_function(parts, "int threads"),
            function(signature, body),
        ],
    )
    source = target.source(interface.program).replace(f"@{ENTRY}(", f"@{name}_{ENTRY}(")
    return {".h": header.encode(), ".o": native.compile_linkable(source, isa)}

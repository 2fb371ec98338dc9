"""For CUDA: one source file with the kernels and the routines that launch them, and a header."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.export.c_code import c_term, function
from tilewright.export.frames import Tables
from tilewright.export.interface import Entry, Interface
from tilewright.ir.kernel import Program
from tilewright.targets.cuda import launcher
from tilewright.targets.cuda.driver import entry_name
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.routines import (
    ALIGNMENT_BYTES,
    MOST_ARGUMENTS,
    OPCODES,
    OPERATORS,
    ROUTINE,
    Resolved,
)

_FAILED = "return TILEWRIGHT_LAUNCH_FAILED;"
_ENUMERATED = "CU_"  # starts the symbols that the compiler knows; the others are looked up
# Through the runtime, so that a program need not link the driver's library.
_LOOK_UPS = """\
static int64_t driver_function(const char *name) {
  void *found = nullptr;
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
  return (intptr_t)found;
}

static int64_t kernel_function(const void *kernel, int shared_bytes) {
  cudaFunction_t found = nullptr;
  if (!cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes))
    cudaGetFuncBySymbol(&found, kernel);
  return (intptr_t)found;
}"""
_STATEMENTS = {
    **{name: f"*result = {c_term([name, 'a', 'b'])};" for name in OPERATORS},
    # Both sides of a choice are computed, so these must never trap.
    "/": "*result = b ? tilewright_divide(a, b) : 0;",
    "%": "*result = b ? tilewright_remainder(a, b) : a;",
    "magic": "*result = 0 < a && a <= INT32_MAX ? tilewright_magic(a) : 0;",
    "copy": "*result = a;",
    "narrow": "{ double d; memcpy(&d, &a, 8); float f = d; *result = 0; memcpy(result, &f, 4); }",
    "track": "if (a != b) *right = a, *result = 1;",
    "skip": "if (!a) at += 4 * at[1];",
    "call": f"if ((status = ((int (*)({', '.join(['int64_t'] * MOST_ARGUMENTS)}))a)("
    f"{', '.join(f'right[{n}]' for n in range(MOST_ARGUMENTS))}))) return status;",
    "stop": "if (a) return (int)b;",
}


def executor() -> str:
    """What `cpu/executing.py` is to this process, in C for nvcc to compile."""
    body = [
        "int status;",
        f"for (const int32_t *at = (const int32_t *)frame[{ROUTINE}];; at += 4) {{",
        "  int64_t *const result = frame + at[1], *const right = frame + at[3];",
        "  const int64_t a = frame[at[2]], b = *right;",
        "  switch (at[0]) {",
        *(f"    case {n}: {_STATEMENTS[name]} break;" for n, name in enumerate(OPCODES)),
        "  }",
        "}",
    ]
    return function("static int execute(int64_t *frame)", body)


def _constant(name: str, bits: int, words: Sequence[Resolved]) -> str:
    listed = textwrap.fill(", ".join(map(str, words or [0])), 100)
    return f"static const int{bits}_t {name}[] = {{\n{listed}}};"


def _machine_check(shared_bytes: int, generation: int, is_hopper: bool) -> Iterator[str]:
    yield "int tw_device, tw_major, tw_minor, tw_shared_bytes;"
    yield "if (cudaGetDevice(&tw_device) ||"
    yield "    cudaDeviceGetAttribute(&tw_major, cudaDevAttrComputeCapabilityMajor, tw_device) ||"
    yield "    cudaDeviceGetAttribute(&tw_minor, cudaDevAttrComputeCapabilityMinor, tw_device) ||"
    yield "    cudaDeviceGetAttribute(&tw_shared_bytes,"
    yield "        cudaDevAttrMaxSharedMemoryPerBlockOptin, tw_device) ||"
    yield f"    10 * tw_major + tw_minor {'!=' if is_hopper else '<'} {generation} ||"
    yield f"    tw_shared_bytes < {shared_bytes}) return TILEWRIGHT_WRONG_MACHINE;"


def _entry(entry: Entry, tables: Tables, kernels: dict[str, int], checks: Sequence[str]) -> str:
    """`kernels` has each one's shared memory."""
    pending = {
        word: x
        for word, x in enumerate(tables.frame)
        if isinstance(x, str) and not x.startswith(_ENUMERATED)
    }
    numbers = {symbol: n for n, symbol in enumerate(dict.fromkeys(pending.values()))}
    # Until it is looked up, a function's word has its number.
    frame = [
        numbers[pending[word]] if word in pending else x for word, x in enumerate(tables.frame)
    ]
    body = [*entry.opening("tilewright_aligned((uintptr_t)workspace)"), *checks]
    body += [f"int64_t tw_found[{len(numbers) or 1}];"]
    for symbol, n in numbers.items():
        if symbol in kernels:
            found = f"kernel_function((const void *){symbol}, {kernels[symbol]})"
            body += [f"if (!(tw_found[{n}] = {found})) {_FAILED}"]
        else:
            body += [f'static const int64_t tw_driver{n} = driver_function("{symbol}");']
            body += [f"if (!(tw_found[{n}] = tw_driver{n})) {_FAILED}"]
    body += [
        f"alignas({ALIGNMENT_BYTES}) static thread_local int64_t tw_words[{len(frame)}];",
        *tables.filling("stream"),
        f"for (int tw_n = 0; tw_n < {len(pending)}; tw_n++) {{",
        f"  int64_t *const tw_word = tw_words + {tables.name_of('functions')}[tw_n];",
        "  *tw_word = tw_found[*tw_word];",
        "}",
        f"return execute(tw_words) ? TILEWRIGHT_LAUNCH_FAILED : {entry.status};",
    ]
    constants = (
        _constant(tables.name_of("routine"), 32, tables.routine),
        _constant(tables.name_of("frame"), 64, frame),
        _constant(tables.name_of("pointers"), 32, tables.pointers),
        _constant(tables.name_of("functions"), 32, [*pending]),
    )
    signature = f'extern "C" {entry.declaration("cudaStream_t stream")}'
    return "\n".join([*constants, function(signature, body)])


def files(interface: Interface, target: CudaTarget) -> dict[str, bytes]:
    # So that one program can link several exports.
    kernels = tuple(replace(k, name=f"{interface.name}_{k.name}") for k in interface.kernels)
    symbols = {entry_name(k.name, n): k.staging_bytes for n, k in enumerate(kernels)}
    is_hopper, is_early = target.capabilities.tma is not None, target.capabilities.overlaps_launches
    generation = target.generation
    architecture = (
        "-gencode arch=compute_90a,code=sm_90a" if is_hopper else f"-arch=sm_{generation}"
    )
    header = interface.header(
        [
            f"For {target.capabilities.name}. Build with nvcc {architecture} --fmad=false -w.",
            f"A block needs {interface.staging_bytes} bytes of shared memory.",
        ],
        ["#include <cuda_runtime_api.h>"],
        [
            *interface.workspace_functions(),
            *(f"{entry.declaration('cudaStream_t stream')};" for entry in interface.entries),
        ],
    )
    # The header is repeated, so that the source needs no file beside it.
    parts = [
        header,
        "#include <cuda.h>",
        target.source(Program((), kernels)),
        _LOOK_UPS,
        executor(),
    ]
    checks = [*_machine_check(interface.staging_bytes, generation, is_hopper)]
    for entry in interface.entries:
        code, *_ = launcher.assemble(
            entry.uses_calling([*symbols]), entry.signature, None, is_early
        )
        parts.append(_entry(entry, Tables(entry, code), symbols, checks))
    return {".h": header.encode(), ".cu": "\n".join([*parts, ""]).encode()}

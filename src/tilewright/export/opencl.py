"""For Xe: OpenCL C, and a header whose entry point sets the arguments and the launch sizes."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.export.c_code import c_term, function, scope
from tilewright.export.interface import Entry, Interface
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.types import F32, F64, Kind
from tilewright.targets.base import Target
from tilewright.targets.cfamily.expressions import is_wide
from tilewright.targets.compiled import Use
from tilewright.targets.host_program import Launch, pointer_names
from tilewright.targets.xe.emitter import GPU_OPTIONS, entry_name


def _arguments(entry: Entry, use: Use, kernel: Kernel) -> Iterator[tuple[str, str]]:
    """A pointer is a buffer and an offset."""
    addresses = dict(zip(pointer_names(use.code.host), use.addresses, strict=True))
    for var in kernel.parameters:
        if var.type.kind is Kind.POINTER:
            position, offset_bytes = addresses[var.name]
            base = entry.bases[position]
            is_part = base in dict(entry.parts)
            yield "cl_mem", "workspace" if is_part else base
            yield "cl_long", c_term(["+", base, offset_bytes] if is_part else offset_bytes)
        else:
            whole = "cl_long" if is_wide(var) else "cl_int"
            yield {F32: "cl_float", F64: "cl_double"}.get(var.type, whole), var.name


def _launch(name: str, launch: Launch, arguments: Iterator[tuple[str, str]]) -> Iterator[str]:
    yield from (f"const int64_t {own} = {c_term(x)};" for own, x in launch["derived"].items())
    yield f"const size_t local = {launch['threads']}, global = local * {c_term(launch['groups'])};"
    yield "cl_int status;"
    yield f'cl_kernel kernel = clCreateKernel(program, "{name}", &status);'
    yield "if (status) return TILEWRIGHT_LAUNCH_FAILED;"
    for number, (type_, value) in enumerate(arguments):
        yield f"const {type_} cell{number} = ({type_}){value};"
        yield f"status |= clSetKernelArg(kernel, {number}, sizeof({type_}), &cell{number});"
    yield "if (!status) status = clEnqueueNDRangeKernel("
    yield "    queue, kernel, 1, NULL, &global, &local, 0, NULL, NULL);"
    yield "clReleaseKernel(kernel);"
    yield "if (status) return TILEWRIGHT_LAUNCH_FAILED;"


def _entry(interface: Interface, entry: Entry) -> str:
    body = [*entry.opening("0", handles=True), "(void)program, (void)queue;"]
    for use in entry.uses:
        for launch, position in zip(use.code.host["launches"], use.code.functions, strict=True):
            kernel = interface.kernels[int(position)]
            name = entry_name(kernel, int(position))
            body += scope(_launch(name, launch, _arguments(entry, use, kernel)))
    declared = entry.declaration("cl_program program", "cl_command_queue queue", handle="cl_mem ")
    return function(f"static inline {declared}", [*body, f"return {entry.status};"])


def files(interface: Interface, target: Target) -> dict[str, bytes]:
    options = f"{interface.name.upper()}_OPTIONS"
    header = interface.header(
        [f"For {target.capabilities.name}. Build with {options}; use an in-order queue."],
        ["#include <CL/cl.h>", f'#define {options} "{" ".join(GPU_OPTIONS)}"'],
        [*interface.workspace_functions(), *(_entry(interface, x) for x in interface.entries)],
    )
    source = target.source(Program((), tuple(interface.kernels)))
    return {".h": header.encode(), ".cl": "\n".join([*interface.banner(), source]).encode()}

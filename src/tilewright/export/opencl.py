"""For Xe: OpenCL C, and a header whose entry point sets the arguments and the launch sizes."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.export.interface import Interface, c_term, derived_values, function, scope
from tilewright.ir.kernel import Kernel
from tilewright.ir.types import F32, F64, Kind
from tilewright.targets.base import Target
from tilewright.targets.cfamily.expressions import is_wide
from tilewright.targets.host_program import Launch
from tilewright.targets.xe.emitter import GPU_OPTIONS, entry_name


def _arguments(interface: Interface, kernel: Kernel) -> Iterator[tuple[str, str]]:
    """A pointer is a buffer and an offset."""
    for var in kernel.parameters:
        if var.type.kind is Kind.POINTER:
            is_array = var in interface.program.arrays
            yield "cl_mem", var.name if is_array else "workspace"
            yield "cl_long", "0" if is_array else var.name
        else:
            whole = "cl_long" if is_wide(var) else "cl_int"
            yield {F32: "cl_float", F64: "cl_double"}.get(var.type, whole), var.name


def _launch(interface: Interface, launch: Launch, position: int) -> Iterator[str]:
    kernel = interface.program.kernels[position]
    yield from derived_values(launch)
    yield f"const size_t local = {launch['threads']}, global = local * {c_term(launch['groups'])};"
    yield "cl_int status;"
    yield f'cl_kernel kernel = clCreateKernel(program, "{entry_name(kernel, position)}", &status);'
    yield "if (status) return TILEWRIGHT_LAUNCH_FAILED;"
    for number, (type_, value) in enumerate(_arguments(interface, kernel)):
        yield f"const {type_} cell{number} = ({type_}){value};"
        yield f"status |= clSetKernelArg(kernel, {number}, sizeof({type_}), &cell{number});"
    yield "if (!status) status = clEnqueueNDRangeKernel("
    yield "    queue, kernel, 1, NULL, &global, &local, 0, NULL, NULL);"
    yield "clReleaseKernel(kernel);"
    yield "if (status) return TILEWRIGHT_LAUNCH_FAILED;"


def files(interface: Interface, target: Target) -> dict[str, bytes]:
    body = [*interface.checks(addresses=False), *interface.workspace_places("0")]
    for position, launch in enumerate(interface.host["launches"]):
        body += scope(_launch(interface, launch, position))
    parameters = [*interface.parameters("cl_mem "), "cl_program program", "cl_command_queue queue"]
    signature = f"static inline int {interface.name}({', '.join(parameters)})"
    options = f"{interface.name.upper()}_OPTIONS"
    header = interface.header(
        [f"For {target.capabilities.name}. Build with {options}; use an in-order queue."],
        ["#include <CL/cl.h>", f'#define {options} "{" ".join(GPU_OPTIONS)}"'],
        [interface.workspace_function(), function(signature, [*body, "return TILEWRIGHT_OK;"])],
    )
    source = "\n".join([*interface.banner(), target.source(interface.program)])
    return {".h": header.encode(), ".cl": source.encode()}

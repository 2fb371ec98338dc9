"""A lowered kernel as OpenCL C, with Intel's subgroup extensions.

A pointer parameter is a buffer and an offset in bytes, as OpenCL cannot point into a buffer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.errors import KernelError
from tilewright.ir import stmt as s
from tilewright.ir.expr import Slot, Var
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.types import F32, Kind
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.cfamily.expressions import ExpressionPrinter
from tilewright.targets.cfamily.statements import StatementPrinter, indented
from tilewright.targets.xe import messages
from tilewright.targets.xe.scalars import HELPERS, OpenClExpressions, word_type
from tilewright.targets.xe.storage import choose_storage
from tilewright.targets.xe.words import components, pack, vector

LANGUAGE_OPTIONS = ("-cl-std=CL3.0", "-cl-fp32-correctly-rounded-divide-sqrt")
GPU_OPTIONS = (
    *LANGUAGE_OPTIONS,
    "-cl-intel-256-GRF-per-thread",
    "-cl-intel-greater-than-4GB-buffer-required",
)
_DPAS_ROW_BITS = 256
_STAGING_ALIGNMENT = 128


class _OpenClStatements(StatementPrinter):
    def __init__(self, kernel: Kernel, caps: Capabilities) -> None:
        self._printer = OpenClExpressions(kernel.staging_offsets, choose_storage(kernel))
        super().__init__(self._printer)
        self._kernel, self._caps = kernel, caps

    def _operand(self, slots: Sequence[Slot] | s.Descriptor, word_bits: int) -> str:
        assert not isinstance(slots, s.Descriptor)
        if slots[0].type.scalar is F32:
            return vector("float", [self.text(slot) for slot in slots])
        signed = word_type(word_bits).removeprefix("u")
        return vector(signed, pack(self._printer, slots, word_bits))

    def _multiply(self, stmt: s.Multiply) -> Iterator[str]:
        name = self._caps.instructions[stmt.instruction].spelling
        scalar, accumulator = (
            self._printer.type_of(stmt.accumulator[0]),
            [self.text(x) for x in stmt.accumulator],
        )
        a, b = self._operand(stmt.a, _DPAS_ROW_BITS // self._caps.lanes), self._operand(stmt.b, 32)
        results = zip(accumulator, components("w", len(accumulator)), strict=True)
        yield f"{{ {scalar}{len(accumulator)} w = {name}("
        yield from (f"    {a},", f"    {b},", f"    {vector(scalar, accumulator)});")
        yield f"  {' '.join(f'{slot} = {part};' for slot, part in results)} }}"

    def _instruction(self, stmt: s.Stmt) -> Iterator[str]:
        match stmt:
            case s.Send():
                yield from messages.print_send(self._printer, stmt, self._caps.lanes)
            case s.Send2D():
                yield from messages.print_send_2d(self._printer, stmt)
            case s.Multiply():
                yield from self._multiply(stmt)
            case s.Barrier(_, 1):
                yield "sub_group_barrier(CLK_LOCAL_MEM_FENCE);"
            case s.Barrier(_, self._kernel.subgroups):
                yield "barrier(CLK_LOCAL_MEM_FENCE);"
            case s.Barrier():
                raise KernelError(f"{self._caps.name} has no barrier for a part of a group")
            case _:
                raise KernelError(f"{self._caps.name} has no {type(stmt).__name__}")

    def instructions(self, run: list[s.Stmt]) -> Iterator[str]:
        return (line for stmt in run for line in self._instruction(stmt))


def entry_name(kernel: Kernel, position: int) -> str:
    return f"{kernel.name}_{position}"


def _parameter(printer: ExpressionPrinter, var: Var) -> str:
    name = printer.text(var)
    if var.type.kind is Kind.POINTER:
        return f"global char* {name}buffer, long {name}offset"
    return f"{printer.type_of(var)} {name}"


def _kernel_lines(kernel: Kernel, name: str, caps: Capabilities) -> Iterator[str]:
    printer = _OpenClStatements(kernel, caps)
    scalars = printer.expressions
    parameters = ", ".join(_parameter(scalars, p) for p in kernel.parameters)
    yield f"// Launch {kernel.groups} work-groups."
    yield f"__attribute__((reqd_work_group_size({kernel.subgroups * kernel.lanes}, 1, 1)))"
    yield f"__attribute__((intel_reqd_sub_group_size({kernel.lanes})))"
    yield f"kernel void {name}({parameters}) {{"
    if kernel.staging_bytes:
        aligned = f"__attribute__((aligned({_STAGING_ALIGNMENT})))"
        yield f"  local char staging[{kernel.staging_bytes}] {aligned};"
    for pointer in map(scalars.text, kernel.pointers):
        yield f"  global char* {pointer} = {pointer}buffer + {pointer}offset;"
    yield f"  const {scalars.type_of(kernel.group)} {scalars.text(kernel.group)} = get_group_id(0);"
    yield f"  const int {scalars.text(kernel.subgroup)} = get_sub_group_id();"
    yield f"  const int {scalars.text(kernel.lane)} = get_sub_group_local_id();"
    yield from indented(printer.lines(kernel.body))
    yield "}"


def emit_program(program: Program, caps: Capabilities) -> str:
    code = "\n\n".join(
        "\n".join(_kernel_lines(kernel, entry_name(kernel, position), caps))
        for position, kernel in enumerate(program.kernels)
    )
    for name, definition in reversed(HELPERS.items()):
        if f"{name}(" in code:
            code = f"static inline {definition}\n{code}"
    heading = f"// For {caps.name}. Build with {' '.join(GPU_OPTIONS)}"
    return f"{heading}\n#pragma OPENCL FP_CONTRACT OFF\n{code}\n"

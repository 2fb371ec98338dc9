"""A program as one LLVM module, with a function for each kernel.

A kernel takes its arguments as 8-byte words in the order of its parameters, with floats as float64.
It also takes its staging memory, the range of groups that it is to run, and its `lookahead`.
"""

from __future__ import annotations

from tilewright.errors import KernelError
from tilewright.ir.expr import Var
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.types import F64, Kind
from tilewright.targets.cpu.expressions import ZEROS, Expressions
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.launcher import entry_name
from tilewright.targets.cpu.lookahead import LOOKAHEAD
from tilewright.targets.cpu.multiplies import tile_configuration
from tilewright.targets.cpu.representation import element_of
from tilewright.targets.cpu.ssa import FunctionWriter, Value, constant, constants
from tilewright.targets.cpu.statements import Statements
from tilewright.targets.routines import WORD_BYTES

_BLOCK = Value("%arguments", "ptr")
_FIRST_GROUP, _END_GROUP = Value("%first", "i64"), Value("%end", "i64")


def _read_word(code: FunctionWriter, word: int, element: str) -> Value:
    pointer = code.advance(_BLOCK, word * WORD_BYTES)
    return code.define(f"load {element}, {pointer}, align 1", element)


def _read_parameter(evaluate: Expressions, parameter: Var, word: int) -> Value:
    code, type_ = evaluate.code, parameter.type.scalar
    if type_.kind is Kind.FLOAT:
        return evaluate.casts.convert(_read_word(code, word, "double"), F64, type_)
    return _read_word(code, word, element_of(type_))


def _write_kernel(kernel: Kernel, isa: InstructionSet) -> Expressions:
    """The body of a function that runs a range of groups, of which there is at least one."""
    if kernel.subgroups != 1 or kernel.lanes != isa.table.lanes:
        raise KernelError(
            f"{isa.name} runs one subgroup of {isa.table.lanes} lanes, "
            f"but {kernel.name} has {kernel.subgroups} of {kernel.lanes}"
        )
    evaluate = Expressions(FunctionWriter(), isa, kernel)
    evaluate.variables[kernel.lane] = constants(range(kernel.lanes), "i32")
    evaluate.variables[kernel.subgroup] = constant(0, "i64")
    for word, parameter in enumerate(dict.fromkeys(kernel.parameters)):
        evaluate.variables[parameter] = _read_parameter(evaluate, parameter, word)
    statements, groups = Statements(evaluate), (_FIRST_GROUP, _END_GROUP, constant(1, "i64"))
    with statements.tiles_configured():
        statements.count(kernel.group, *groups, kernel.body, may_be_empty=False)
    return evaluate


def emit(program: Program, isa: InstructionSet) -> str:
    functions: list[str] = []
    declarations: dict[str, str] = {}
    zero_bytes = 0
    for number, kernel in enumerate(program.kernels):
        written = _write_kernel(kernel, isa)
        name = entry_name(kernel.name, number)
        parameters = f"{_BLOCK}, ptr noalias %staging, {_FIRST_GROUP}, {_END_GROUP}"
        parameters += f", ptr noalias {LOOKAHEAD.text}"
        functions.append(written.code.text(f"void @{name}({parameters}) #0"))
        declarations |= written.code.declarations
        zero_bytes = max(zero_bytes, written.zero_bytes)
    # Without these, LLVM splits a 512-bit vector in two.
    width = isa.table.register_bytes * 8
    attributes = f'nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
    sections = [
        f"; {isa.name}",
        *functions,
        f"{ZEROS.text} = internal global [{zero_bytes} x i8] zeroinitializer, align 64"
        if zero_bytes
        else "",
        tile_configuration() if "llvm.x86.ldtilecfg" in declarations else "",
        "\n".join(declarations.values()),
        f"attributes #0 = {{ {attributes} }}\n",
    ]
    return "\n\n".join(filter(None, sections))

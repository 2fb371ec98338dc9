"""From a lowered program to the plain description of its host's part."""

from __future__ import annotations

from tilewright.errors import KernelError
from tilewright.ir import expr as e
from tilewright.ir import stmt
from tilewright.ir.kernel import Kernel, Program
from tilewright.targets.host_program import HostProgram, Launch, TensorMap, Term, Workspace


def term_of(node: e.Expr) -> Term:
    match node:
        case e.Const():
            return int(node)
        case e.Var(name):
            return name
        case e.Sum(terms, constant):
            scaled = (term_of(x) if n == 1 else ["*", n, term_of(x)] for x, n in terms)
            return ["+", constant, *scaled]
        case e.Product(factors):
            return ["*", *map(term_of, factors)]
        case e.Binary(op, left, right):
            return [op.value, term_of(left), term_of(right)]
        case e.Unary(e.Function.NOT, operand):
            return ["not", term_of(operand)]
        case e.Select():
            return ["select", *map(term_of, node.operands)]
    raise KernelError(f"the host cannot compute {node}")


def index_term(size: e.Index) -> Term:
    return size if isinstance(size, int) else term_of(size)


def _tensor_map(surface: stmt.TensorMap) -> TensorMap:
    pointer, gather = surface.pointer, surface.gather
    base, offset = pointer.operands if isinstance(pointer, e.Advance) else (pointer, e.ZERO)
    return TensorMap(
        pointer=str(term_of(base)),
        offset_bytes=term_of(offset),
        data_type="TFLOAT32" if surface.rounds_to_tf32 else f"UINT{8 * surface.type.bytes}",
        sizes=list(map(term_of, surface.sizes)),
        strides_bytes=list(map(term_of, surface.strides_bytes)),
        box=list(surface.box),
        steps=list(surface.steps),
        swizzle_bytes=surface.swizzle_bytes,
        gather=None
        if gather is None
        else {"rows": gather.rows, "lower": list(gather.lower), "upper": list(gather.upper)},
    )


def _most_steps(block: stmt.Block) -> int:
    steps = len(block)
    for statement in block:
        match statement:
            case stmt.For(_, start, stop, step, body):
                steps += -(-max(0, (stop - start).high) // max(1, step.low)) * _most_steps(body)
            case stmt.If(_, taken, otherwise):
                steps += max(_most_steps(taken), _most_steps(otherwise))
            case stmt.While() | stmt.Role():
                return e.UNBOUNDED
    return min(steps, e.UNBOUNDED)


def _launch(kernel: Kernel) -> Launch:
    return Launch(
        name=kernel.name,
        groups=term_of(kernel.groups),
        threads=kernel.subgroups * kernel.lanes,
        most_steps=_most_steps(kernel.body),
        weight_sweeps=[*kernel.weight_sweeps],
        staging_bytes=kernel.staging_bytes,
        parameters={parameter.name: parameter.type.name for parameter in kernel.parameters},
        derived={
            entry.var.name: ["magic", term_of(entry.value)]
            if entry.is_magic
            else term_of(entry.value)
            for entry in kernel.derived
        },
        tensor_maps=list(map(_tensor_map, kernel.tensor_maps)),
    )


def host_program_of(program: Program) -> HostProgram:
    return HostProgram(
        arrays=[pointer.name for pointer in program.arrays],
        sizes=[size.name for size in program.sizes],
        scalars=[scalar.name for scalar in program.scalars],
        workspaces=[
            Workspace(
                name=workspace.pointer.name,
                alignment_bytes=workspace.pointer.multiple,
                size_bytes=term_of(workspace.size_bytes),
            )
            for workspace in program.workspaces
        ],
        requirements=list(map(term_of, program.requirements)),
        launches=list(map(_launch, program.kernels)),
    )

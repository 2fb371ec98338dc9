"""A lowered kernel as CUDA C++."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tilewright.errors import KernelError
from tilewright.ir import stmt as s
from tilewright.ir.expr import Const, Expr, Slot
from tilewright.ir.kernel import Kernel, Program
from tilewright.ir.stmt import FenceKind, Queue
from tilewright.ir.types import F32, S32
from tilewright.ir.walk import statements_of
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.cfamily.statements import StatementPrinter, indented
from tilewright.targets.cuda import memory
from tilewright.targets.cuda.driver import entry_name
from tilewright.targets.cuda.narrowing import are_a_pair, narrowed_pair, with_pairs_together
from tilewright.targets.cuda.registers import Asm, braced, pack, unpack
from tilewright.targets.cuda.scalars import HELPERS, CudaExpressions

_COMMITS = {
    Queue.COPY: "cp.async.commit_group;",
    Queue.TMA_STORE: "cp.async.bulk.commit_group;",
    Queue.MULTIPLY: "wgmma.commit_group.sync.aligned;",
}
_WAITS = {
    Queue.COPY: "cp.async.wait_group",
    Queue.TMA_STORE: "cp.async.bulk.wait_group.read",
    Queue.MULTIPLY: "wgmma.wait_group.sync.aligned",
}
_FENCES = {
    FenceKind.PROXY: "fence.proxy.async.shared::cta;",
    FenceKind.MULTIPLY: "wgmma.fence.sync.aligned;",
}


class _CudaStatements(StatementPrinter):
    def __init__(self, kernel: Kernel, caps: Capabilities) -> None:
        self._printer = CudaExpressions(kernel.staging_offsets)
        super().__init__(self._printer)
        self._caps = caps
        self._maps = {tensor_map.name: tensor_map for tensor_map in kernel.tensor_maps}
        self._integer_accumulators = {
            stmt.accumulator[0].buffer
            for stmt in statements_of(kernel.body)
            if isinstance(stmt, s.Multiply) and isinstance(stmt.b, s.Descriptor)
            if stmt.accumulator[0].type.scalar is S32
        }

    def lines(self, block: s.Block) -> Iterator[str]:
        return super().lines(tuple(with_pairs_together(block)))

    def assignments(self, run: list[s.Set]) -> Iterator[str]:
        while run:
            if len(run) > 1 and are_a_pair(run[0], run[1]):
                both = narrowed_pair(self._printer, run[0], run[1])
                halves = unpack(self._printer, ["w"], [run[0].slot, run[1].slot])
                yield f"{{ unsigned w = {both}; {' '.join(halves)} }}"
                run = run[2:]
            elif run[0].slot.buffer in self._integer_accumulators and isinstance(
                run[0].value, Const
            ):
                # ptxas spills them if it sees the constant and a loop that may not run.
                asm = Asm()
                moved = f"{asm.output('=r', self.text(run[0].slot))}, {run[0].value.value}"
                yield asm.statement(f"mov.b32 {moved};", touches_memory=False)
                run = run[1:]
            else:
                yield from super().assignments(run[:1])
                run = run[1:]

    def _accumulator(self, asm: Asm, slots: Iterable[Slot], fresh: bool = False) -> list[str]:
        """A fresh accumulator gets new registers: ptxas 13.0 overlooks that a multiply replaced
        the old ones, and reuses what it has computed from those."""
        use = "=" if fresh else "+"
        return [asm.output(use + "rf"[x.type.scalar is F32], self.text(x)) for x in slots]

    def _multiplies(self, run: Sequence[s.Multiply]) -> str:
        """One statement for them all: NVRTC takes ten times longer over one each."""
        asm, lines = Asm(), []
        starts_fresh = {multiply.accumulator: multiply.fresh for multiply in reversed(run)}
        accumulators = [
            braced(self._accumulator(asm, m.accumulator, starts_fresh[m.accumulator])) for m in run
        ]
        for multiply, own in zip(run, accumulators, strict=True):
            fields = {"accumulator": own, "adds": str(int(not multiply.fresh))}
            for name, operand in (("a", multiply.a), ("b", multiply.b)):
                if isinstance(operand, s.Descriptor):
                    low = asm.input("r", self.text(operand.low))
                    lines.append(f"mov.b64 {name}, {{{low}, {operand.high:#x}}};")
                    fields |= {name: name, f"transpose_{name}": str(int(operand.transposed))}
                else:
                    fields[name] = braced([asm.input("r", w) for w in pack(self._printer, operand)])
            lines.append(self._caps.instructions[multiply.instruction].spelling.format(**fields))
        reads_memory = isinstance(run[0].b, s.Descriptor)
        return asm.statement("{.reg .b64 a, b;", *lines, "}", touches_memory=reads_memory)

    def _pinning(self, instruction: str, slots: Sequence[Slot]) -> str:
        """Naming the registers keeps the compiler from moving their uses across it."""
        asm = Asm()
        self._accumulator(asm, slots)
        return asm.statement(instruction)

    def _on_mbarrier(self, instruction: str, mbarrier: Expr, count: int | None = None) -> str:
        asm = Asm()
        operands = f"[{asm.input('r', self.text(mbarrier))}]" + (f", {count}" if count else "")
        return asm.statement(f"mbarrier.{instruction} {operands};")

    def _instruction(self, stmt: s.Stmt) -> Iterator[str]:
        match stmt:
            case s.Send():
                yield from memory.print_send(self._printer, stmt)
            case s.MoveMatrices():
                yield from memory.print_matrices(self._printer, stmt)
            case s.CopyAsync():
                yield memory.print_async_copy(self._printer, stmt)
            case s.TmaCopy():
                yield memory.print_tma(self._printer, stmt, self._maps)
            case s.Commit(queue):
                yield Asm().statement(_COMMITS[queue])
            case s.Wait(queue, pending, ready):
                yield self._pinning(f"{_WAITS[queue]} {pending};", ready)
            case s.Fence(kind, slots):
                yield self._pinning(_FENCES[kind], slots)
            case s.Barrier(_, 1):
                yield "__syncwarp();"
            case s.Barrier(number, subgroups):
                asm = Asm()
                yield asm.statement(
                    f"bar.sync {asm.input('r', self.text(number))}, {subgroups * 32};"
                )
            case s.InitMbarrier(mbarrier, arrivals):
                yield self._on_mbarrier("init.shared::cta.b64", mbarrier, arrivals)
            case s.Arrive(mbarrier, size):
                name = f"arrive{'.expect_tx' * bool(size)}.shared::cta.b64 _,"
                yield self._on_mbarrier(name, mbarrier, size)
            case s.ArriveWhenCopied(mbarrier):
                asm = Asm()
                where = asm.input("r", self.text(mbarrier))
                yield asm.statement(f"cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{where}];")
            case s.AwaitMbarrier(mbarrier, parity):
                yield f"await_mbarrier({self.text(mbarrier)}, {self.text(parity)});"
            case s.AwaitLastLaunch():
                yield Asm().statement("griddepcontrol.wait;")
            case s.StartNextLaunch():
                yield Asm().statement("griddepcontrol.launch_dependents;")
            case s.SetRegisterBudget(count, grows):
                way = "inc" if grows else "dec"
                yield Asm().statement(f"setmaxnreg.{way}.sync.aligned.u32 {count};")
            case _:
                raise KernelError(f"{self._caps.name} has no {type(stmt).__name__}")

    def instructions(self, run: list[s.Stmt]) -> Iterator[str]:
        if isinstance(run[0], s.Multiply):
            multiplies = [stmt for stmt in run if isinstance(stmt, s.Multiply)]
            together = self._caps.instructions[run[0].instruction].asynchronous
            yield from map(
                self._multiplies, [multiplies] if together else [[m] for m in multiplies]
            )
            return
        lines = [line for stmt in run for line in self._instruction(stmt)]
        if isinstance(run[0], s.InitMbarrier):
            lines.append(Asm().statement("fence.mbarrier_init.release.cluster;"))
        if isinstance(run[0], s.InitMbarrier | s.Arrive | s.TmaCopy):
            lines = ["if (elected()) {", *indented(lines), "}"]
        yield from lines


def _kernel_lines(kernel: Kernel, name: str, caps: Capabilities) -> Iterator[str]:
    printer = _CudaStatements(kernel, caps)
    scalars = printer.expressions
    parameters = [f"{scalars.type_of(p)} {scalars.text(p)}" for p in kernel.parameters]
    parameters += [f"const __grid_constant__ TensorMap {m.name}" for m in kernel.tensor_maps]
    resident = min(kernel.resident_groups, caps.processor_subgroups // kernel.subgroups)
    bounds = f"__launch_bounds__({kernel.subgroups * kernel.lanes}, {resident})"
    yield f'extern "C" __global__ void {bounds} {name}({", ".join(parameters)}) {{'
    yield "  const unsigned staging = __cvta_generic_to_shared(shared_memory);"
    yield f"  const {scalars.type_of(kernel.group)} {scalars.text(kernel.group)} = blockIdx.x;"
    yield f"  const int {scalars.text(kernel.lane)} = threadIdx.x % 32;"
    # The shuffle tells the compiler that the value is the same in every lane.
    yield f"  const int {scalars.text(kernel.subgroup)} = __shfl_sync(~0U, threadIdx.x / 32, 0);"
    for tensor_map in kernel.tensor_maps:
        asm = Asm()
        fetch = asm.statement(f"prefetch.tensormap [{asm.input('l', f'&{tensor_map.name}')}];")
        yield f"  if (threadIdx.x == {32 * (kernel.subgroups - 1)}) {fetch}"
    body = kernel.body
    if caps.overlaps_launches and kernel.settled is None:
        body = s.AwaitLastLaunch(), *body  # only parameters, as the maps are, are read before it
    yield from indented(printer.lines(body))
    yield "}"


def emit_program(program: Program, caps: Capabilities) -> str:
    code = "\n\n".join(
        "\n".join(_kernel_lines(kernel, entry_name(kernel.name, position), caps))
        for position, kernel in enumerate(program.kernels)
    )
    for name, definition in reversed(HELPERS.items()):
        if f"{name}(" in code:
            code = f"static __device__ __forceinline__ {definition}\n{code}"
    return (
        "struct __align__(64) TensorMap { unsigned long long opaque[16]; };\n"
        f"extern __shared__ __align__(1024) char shared_memory[];\n{code}\n"
    )

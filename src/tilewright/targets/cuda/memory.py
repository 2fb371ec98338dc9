"""Loads, stores and copies as CUDA C++ and PTX."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tilewright.ir import arith
from tilewright.ir import stmt as s
from tilewright.ir.expr import TRUE, Expr
from tilewright.ir.stmt import Action, TensorMap
from tilewright.ir.types import Space
from tilewright.targets.cuda.registers import Asm, braced, pack, unpack, word_count
from tilewright.targets.cuda.scalars import CudaExpressions

# By size in bytes: the C type of one access, and its PTX suffix.
_ACCESSES = {
    1: ("unsigned char", "u8"),
    2: ("unsigned short", "u16"),
    4: ("unsigned", "u32"),
    8: ("uint2", "v2.u32"),
    16: ("uint4", "v4.u32"),
}


def _guard(printer: CudaExpressions, mask: Expr) -> str:
    return "" if mask is TRUE else f"if ({printer.text(mask)}) "


def _address(printer: CudaExpressions, pointer: Expr, offset: Expr) -> str:
    """Added to the pointer last, a constant becomes the instruction's own displacement."""
    terms, constant = arith.terms_of(offset)
    start = f"{printer.text(pointer)} + {printer.text(arith.from_terms(terms))}"
    return f"({start} + {printer.text(arith.as_index(constant))})" if constant else f"({start})"


def _vector(operands: list[str]) -> str:
    return braced(operands) if len(operands) > 1 else operands[0]


def _load(printer: CudaExpressions, send: s.Send, address: str) -> Iterator[str]:
    """A predicate, and never a branch, so that the loads of a tile can all be in flight."""
    count, asm = word_count(send.type, send.count), Asm()
    words = [f"w[{i}]" for i in range(count)]
    fill = ["0"] * count if send.fill is None else pack(printer, [send.fill] * send.count)
    staged, masked = send.pointer.type.space is Space.STAGING, send.mask is not TRUE
    targets = _vector([asm.output("+r" if masked else "=r", word) for word in words])
    form = f"{'shared' if staged else 'global'}.{_ACCESSES[send.count * send.type.bytes][1]}"
    read = f"ld.{form} {targets}, [{asm.input('r' if staged else 'l', address)}];"
    if masked:
        test = asm.input("r", f"(int){printer.text(send.mask)}")
        read = f"{{.reg .pred p; setp.ne.u32 p, {test}, 0; @p {read}}}"
    yield f"{{ unsigned w[{count}] = {braced(fill)}; {asm.statement(read)}"
    yield f"  {' '.join(unpack(printer, words, send.slots))} }}"


def _store(printer: CudaExpressions, send: s.Send, address: str) -> str:
    c_type, suffix = _ACCESSES[send.count * send.type.bytes]
    words = pack(printer, send.slots)
    if send.pointer.type.space is Space.STAGING:
        asm = Asm()
        where, sources = asm.input("r", address), _vector([asm.input("r", w) for w in words])
        return asm.statement(f"st.shared.{suffix} [{where}], {sources};")
    value = f"make_{c_type}({', '.join(words)})" if len(words) > 1 else words[0]
    return f"*({c_type}*){address} = {value};"


def print_send(printer: CudaExpressions, send: s.Send) -> Iterator[str]:
    address = _address(printer, send.pointer, send.offset)
    if send.action is Action.LOAD:
        yield from _load(printer, send, address)
        return
    if send.action is Action.STORE:
        text = _store(printer, send, address)
    elif send.action is Action.PREFETCH:
        asm = Asm()
        text = asm.statement(f"prefetch.global.L2 [{asm.input('l', address)}];")
    else:
        staged = send.pointer.type.space is Space.STAGING
        generic = f"__cvta_shared_to_generic{address}" if staged else address
        (value,) = send.slots
        text = f"atomicAdd(({printer.type_of(value)}*){generic}, {printer.text(value)});"
    yield _guard(printer, send.mask) + text


def print_matrices(printer: CudaExpressions, move: s.MoveMatrices) -> Iterator[str]:
    count, asm = len(move.slots) // 2, Asm()
    form = f"sync.aligned.m8n8.x{count}{'.trans' * move.transposed}.shared.b16"
    address = f"{printer.text(move.pointer)} + {printer.text(move.offset)}"
    if move.action is Action.STORE:
        sources = braced([asm.input("r", word) for word in pack(printer, move.slots)])
        yield asm.statement(f"stmatrix.{form} [{asm.input('r', address)}], {sources};")
        return
    words = [f"w[{i}]" for i in range(count)]
    targets = braced([asm.output("=r", word) for word in words])
    read = asm.statement(f"ldmatrix.{form} {targets}, [{asm.input('r', address)}];")
    yield f"{{ unsigned w[{count}]; {read}"
    yield f"  {' '.join(unpack(printer, words, move.slots))} }}"


def print_async_copy(printer: CudaExpressions, copy: s.CopyAsync) -> str:
    asm, size, mask = Asm(), copy.size_bytes, printer.text(copy.mask)
    source = _address(printer, copy.pointer, copy.offset)
    operands = (
        f"[{asm.input('r', printer.text(copy.destination))}], [{asm.input('l', source)}], {size}"
    )
    if copy.mask is not TRUE:
        operands += f", {asm.input('r', f'{mask} ? {size} : 0')}"
    instruction = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global {operands};"
    return _guard(printer, copy.active) + asm.statement(instruction)


def print_tma(printer: CudaExpressions, copy: s.TmaCopy, maps: Mapping[str, TensorMap]) -> str:
    asm = Asm()
    coordinates = braced([asm.input("r", f"(int){printer.text(x)}") for x in copy.coordinates])
    tensor = f"[{asm.input('l', f'&{copy.map_name}')}, {coordinates}]"
    staged = f"[{asm.input('r', printer.text(copy.staging))}]"
    name = f"cp.async.bulk.tensor.{len(copy.coordinates)}d"
    if copy.mbarrier is None:
        return asm.statement(f"{name}.global.shared::cta.bulk_group {tensor}, {staged};")
    operands = f"{staged}, {tensor}, [{asm.input('r', printer.text(copy.mbarrier))}]"
    name += ".shared::cluster.global"
    if maps[copy.map_name].gather is not None:
        shifts = [asm.input("h", f"(unsigned short){printer.text(x)}") for x in copy.shifts]
        name, operands = f"{name}.im2col", f"{operands}, {braced(shifts)}"
    return asm.statement(f"{name}.mbarrier::complete_tx::bytes {operands};")

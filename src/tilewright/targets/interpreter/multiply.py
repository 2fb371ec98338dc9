"""Multiply instructions: operands are gathered into matrices, and the product is dealt back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilewright.ir.expr import Slot
from tilewright.ir.stmt import Descriptor, Multiply
from tilewright.ir.types import F32, Kind, Type
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.targets.interpreter.clocks import Work
from tilewright.targets.interpreter.context import Context
from tilewright.targets.interpreter.fault import Fault, require
from tilewright.targets.interpreter.registers import Registers
from tilewright.targets.interpreter.staging import swizzle
from tilewright.targets.interpreter.state import Step, Subgroup
from tilewright.targets.interpreter.values import TF32_LOW_BITS, Array, bytes_at, dtype_of
from tilewright.tensor.fragment import COPIES, LANE, SLOT, SUBGROUP, FragmentLayout

_FIELD_MASK = 0x3FFF
_ROW_BYTES_OF_SWIZZLE = {1: 128, 2: 64, 3: 32}


@dataclass(frozen=True)
class _Share:
    """The elements that one subgroup holds: their slots, lanes, and places in the matrix."""

    slots: Array
    lanes: Array
    rows: Array
    columns: Array


@lru_cache(maxsize=256)
def _shares(layout: FragmentLayout, row_dim: str, column_dim: str) -> list[_Share]:
    """One for each subgroup of the warpgroup."""
    digits = np.indices([digit.size for digit in layout.digits] + [1])
    total = {key: np.zeros(digits[0].size, int) for key in (SLOT, LANE, SUBGROUP)}
    coordinate = {dim: np.zeros(digits[0].size, int) for dim in (row_dim, column_dim, COPIES)}
    weight = dict.fromkeys(coordinate, 1)
    for digit, value in zip(layout.digits, digits, strict=False):
        total[digit.level] += value.ravel() * digit.stride
        coordinate[digit.dim] += value.ravel() * weight[digit.dim]
        weight[digit.dim] *= digit.size
    fields = total[SLOT], total[LANE], coordinate[row_dim], coordinate[column_dim]
    members = (total[SUBGROUP] == member for member in range(layout.count(SUBGROUP)))
    return [_Share(*(field[member] for field in fields)) for member in members]


def _used_slots(
    slots: tuple[Slot, ...], layout: FragmentLayout, type_: Type
) -> tuple[list[Slot], Array]:
    """The slots that are not padding, and each slot's place among those."""
    require(len(slots) == layout.slots, f"has {len(slots)} slots where {layout.slots} are needed")
    used = [slots[position] for position in layout.slot_coords]
    for slot in used:
        require(slot.type.scalar is type_, f"{slot} is {slot.type.scalar}, not {type_}")
    return used, np.searchsorted(list(layout.slot_coords), np.arange(len(slots)))


def _register_operand(
    slots: tuple[Slot, ...], layout: FragmentLayout, type_: Type, dim: str
) -> Callable[[Subgroup], Array]:
    """Its matrix has a row for each `dim` and a column for each `k`."""
    used, place = _used_slots(slots, layout, type_)
    shares, shape = _shares(layout, dim, "k"), (layout.tile.extent(dim), layout.tile.extent("k"))
    has_copies = bool(layout.digits_of(COPIES))

    def gather(subgroup: Subgroup) -> Array:
        share = shares[subgroup.number % len(shares)]
        held = subgroup.registers.read_rows(used)[place[share.slots], share.lanes]
        matrix = np.zeros(shape, held.dtype)
        matrix[share.rows, share.columns] = held
        if has_copies and matrix[share.rows, share.columns].tobytes() != held.tobytes():
            raise Fault(f"the copies of an element differ in the operand from {used[0]}")
        return matrix

    return gather


@lru_cache(maxsize=256)
def _descriptor_bytes(
    low: int, high: int, transposed: bool, rows: tuple[int, ...], depth: int, element: int
) -> Array:
    """The addresses of each row's bytes, as the PTX manual lays out a matrix."""
    start, leading, stride = (16 * (x & _FIELD_MASK) for x in (low, low >> 16, high))
    width = _ROW_BYTES_OF_SWIZZLE[high >> 30 & 3]
    row, k = np.array(rows)[:, None], np.arange(depth)
    if transposed:
        line, place = np.divmod(row, width // element)
        offsets = line * leading + place * element + k // 8 * stride + k % 8 * width
    else:
        offsets = row // 8 * stride + row % 8 * width + k * element
    return bytes_at(swizzle(start + offsets, width), element).reshape(len(rows), -1)


def _staged_operand(
    descriptor: Descriptor, instruction: MultiplyInstruction, dim: str, context: Context
) -> Callable[[Subgroup], Array]:
    """A subgroup reads only the rows that its own accumulator needs."""
    high, transposed = descriptor.high, descriptor.transposed
    context.require_supported(instruction.transposes or not transposed, "this operand transposed")
    require(high >> 30 & 3, "the descriptor has no swizzle")
    type_ = instruction.a_type if dim == "m" else instruction.b_type
    shares = _shares(instruction.accumulator, "m", "n")
    needed = [np.unique(share.rows if dim == "m" else share.columns) for share in shares]
    keys = [tuple(rows.tolist()) for rows in needed]
    low, reach = context.uniform(descriptor.low), context.placement.reach(descriptor.low)
    shape = instruction.accumulator.tile.extent(dim), instruction.k

    def gather(subgroup: Subgroup) -> Array:
        member, staging = subgroup.number % len(shares), subgroup.group.staging
        at = _descriptor_bytes(low(subgroup), high, transposed, keys[member], shape[1], type_.bytes)
        staging.note_read(subgroup.knowledge, Work.MULTIPLY, at, reach)
        matrix = np.zeros(shape, dtype_of(type_))
        matrix[needed[member]] = staging.data.take(at).view(matrix.dtype)
        return matrix

    return gather


def _already_tf32(matrix: Array, dim: str) -> Array:
    """The hardware would drop the low bits, which shrinks every product."""
    is_rounded = not (matrix.view(np.uint32) & TF32_LOW_BITS).any()
    require(is_rounded, f"would truncate its operand along {dim}, which was not rounded to TF32")
    return matrix


def _operand(
    stmt: Multiply, instruction: MultiplyInstruction, dim: str, context: Context
) -> Callable[[Subgroup], Array]:
    """The operand as a matrix of `dim` by `k`, in a type that holds its products exactly."""
    given, layout, type_ = (
        (stmt.a, instruction.a, instruction.a_type)
        if dim == "m"
        else (stmt.b, instruction.b, instruction.b_type)
    )
    if isinstance(given, Descriptor):
        require(layout is None, f"{instruction.name} takes this operand from registers")
        gather = _staged_operand(given, instruction, dim, context)
    elif layout is None:
        raise Fault(f"{instruction.name} takes this operand through a descriptor")
    else:
        gather = _register_operand(given, layout, type_, dim)
    if instruction.reduced_precision and type_ is F32:
        return lambda s: _already_tf32(gather(s), dim).astype(float)
    wide = np.float64 if type_.kind is Kind.FLOAT else np.int64
    return lambda s: gather(s).astype(wide)


def _accumulated_so_far(registers: Registers, accumulator: list[Slot], name: str) -> Array:
    """With no wait between them, multiplies on one accumulator must be of one instruction."""
    held = (registers.accumulating.get(slot) for slot in accumulator)
    return np.array(
        [
            entry[1] if entry and entry[0] == name else registers.read(slot)
            for slot, entry in zip(accumulator, held, strict=True)
        ]
    )


def _leave_in_flight(
    subgroup: Subgroup, name: str, accumulator: list[Slot], rows: Array, touched: frozenset[Slot]
) -> None:
    registers = subgroup.registers
    ticket = subgroup.knowledge.issue(Work.MULTIPLY)
    registers.busy.update(dict.fromkeys(touched, ticket))
    for slot, row in zip(accumulator, rows, strict=True):
        registers.values.pop(slot, None)
        registers.accumulating[slot] = name, row

    def land() -> None:
        for slot in [slot for slot in touched if registers.busy[slot] == ticket]:
            del registers.busy[slot]
            if slot in registers.accumulating:
                registers.values[slot] = registers.accumulating.pop(slot)[1]

    subgroup.defer(Work.MULTIPLY, land)


def compile_multiply(stmt: Multiply, context: Context) -> Step:
    name = stmt.instruction
    context.require_supported(name in context.capabilities.instructions, f"the instruction {name}")
    instruction = context.capabilities.instructions[name]
    context.require_supported(instruction.asynchronous or not stmt.fresh, "a fresh multiply")
    a, b = (_operand(stmt, instruction, dim, context) for dim in "mn")
    accumulator, place = _used_slots(
        stmt.accumulator, instruction.accumulator, instruction.sum_type
    )
    require(
        all(s.type.lanes == context.lanes for s in accumulator), "its accumulator must have lanes"
    )
    shares = _shares(instruction.accumulator, "m", "n")
    touched = frozenset((*accumulator, *(() if isinstance(stmt.a, Descriptor) else stmt.a)))

    def run(subgroup: Subgroup) -> None:
        registers, share = subgroup.registers, shares[subgroup.number % len(shares)]
        if instruction.asynchronous and not touched.isdisjoint(registers.unfenced):
            slot = min(touched & registers.unfenced, key=lambda s: (s.buffer.name, s.position))
            raise Fault(f"there is no multiply fence since {slot} was written")
        if stmt.fresh:
            rows = np.zeros((len(accumulator), context.lanes), dtype_of(instruction.sum_type))
        else:
            rows = _accumulated_so_far(registers, accumulator, name).reshape(
                len(accumulator), context.lanes
            )
        held = place[share.slots], share.lanes
        rows[held] = rows[held] + (a(subgroup) @ b(subgroup).T)[share.rows, share.columns]
        subgroup.group.counts["multiplications"] += len(share.rows) * instruction.k
        if instruction.asynchronous:
            _leave_in_flight(subgroup, name, accumulator, rows, touched)
        else:
            registers.write_rows(accumulator, rows)

    return run

"""Runs the routines of `targets/routines.py` on this processor, whichever target they launch on."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tilewright.build_lock import BUILD_LOCK
from tilewright.ir.magic import DIVIDEND_LIMIT
from tilewright.targets.cpu import native
from tilewright.targets.routines import (
    ALIGNMENT_BYTES,
    MOST_ARGUMENTS,
    OPCODES,
    WORD_BYTES,
    Assembler,
    Routine,
)

# What gives `%value` from the operands `%a` and `%b`. A dot starts a name that is the opcode's own.
_FORMULAS = {
    "+": "%.value = call i64 @llvm.sadd.sat.i64(i64 %a, i64 %b)",
    "*": "%.value = call i64 @llvm.smul.fix.sat.i64(i64 %a, i64 %b, i32 0)",
    "/": "%.value = call i64 @divide(i64 %a, i64 %b)",
    "%": "%.q = call i64 @divide(i64 %a, i64 %b) %.p = mul i64 %.q, %b %.value = sub i64 %a, %.p",
    "min": "%.value = call i64 @llvm.smin.i64(i64 %a, i64 %b)",
    "max": "%.value = call i64 @llvm.smax.i64(i64 %a, i64 %b)",
    "&": "%.value = and i64 %a, %b",
    "|": "%.value = or i64 %a, %b",
    "^": "%.value = xor i64 %a, %b",
    "<": "%.holds = icmp slt i64 %a, %b %.value = zext i1 %.holds to i64",
    "==": "%.holds = icmp eq i64 %a, %b %.value = zext i1 %.holds to i64",
    "magic": "%.value = call i64 @magic(i64 %a)",
    "div_magic": """%.low = and i64 %b, 4294967295 %.shift = lshr i64 %b, 32
        %.factor = call i64 @llvm.smax.i64(i64 %.low, i64 1)
        %.product = mul i64 %a, %.factor %.value = ashr i64 %.product, %.shift""",
    "copy": "%.value = add i64 %a, 0",
    "narrow": """%.wide = bitcast i64 %a to double %.narrow = fptrunc double %.wide to float
        %.bits = bitcast float %.narrow to i32 %.value = zext i32 %.bits to i64""",
}


def source() -> str:
    labels = [f"op{n}" if name in _FORMULAS else name for n, name in enumerate(OPCODES)]
    formulas = {labels[OPCODES.index(name)]: text for name, text in _FORMULAS.items()}
    cases = " ".join(f"i32 {number}, label %{label}" for number, label in enumerate(labels))
    blocks = "\n".join(
        f"{label}:\n  {text.replace('%.', f'%{label}.')}\n  br label %compare"
        for label, text in formulas.items()
    )
    values = ", ".join(f"[%{label}.value, %{label}]" for label in formulas)
    loads = "\n  ".join(
        f"%x{n} = extractvalue [{MOST_ARGUMENTS} x i64] %arguments, {n}"
        for n in range(MOST_ARGUMENTS)
    )
    return f"""\
%Instruction = type {{ i32, i32, i32, i32 }}

define i32 @execute(ptr %frame) nounwind {{
entry:
  %routine = load ptr, ptr %frame
  br label %fetch
fetch:
  %at = phi ptr [%routine, %entry], [%next, %advance], [%beyond, %jump]
  %next = getelementptr %Instruction, ptr %at, i64 1
  %fields = load %Instruction, ptr %at
  %opcode = extractvalue %Instruction %fields, 0
  %result_word = extractvalue %Instruction %fields, 1
  %left_word = extractvalue %Instruction %fields, 2
  %right_word = extractvalue %Instruction %fields, 3
  %result = getelementptr i64, ptr %frame, i32 %result_word
  %left = getelementptr i64, ptr %frame, i32 %left_word
  %right = getelementptr i64, ptr %frame, i32 %right_word
  %a = load i64, ptr %left
  %b = load i64, ptr %right
  switch i32 %opcode, label %advance [{cases}]
{blocks}
compare:
  ; A word that stays as it was stays in the caches of the threads that read it.
  %value = phi i64 {values}
  %old = load i64, ptr %result
  %is_same = icmp eq i64 %old, %value
  br i1 %is_same, label %advance, label %store
store:
  store i64 %value, ptr %result
  br label %advance
track:
  %is_unchanged = icmp eq i64 %a, %b
  br i1 %is_unchanged, label %advance, label %note
note:
  store i64 %a, ptr %right
  store i64 1, ptr %result
  br label %advance
skip:
  %skips = icmp eq i64 %a, 0
  br i1 %skips, label %jump, label %advance
jump:
  %beyond = getelementptr %Instruction, ptr %next, i32 %result_word
  br label %fetch
call:
  ; A C function ignores the arguments that it does not take.
  %function = inttoptr i64 %a to ptr
  %arguments = load [{MOST_ARGUMENTS} x i64], ptr %right
  {loads}
  %status = call i32 %function({", ".join(f"i64 %x{n}" for n in range(MOST_ARGUMENTS))})
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %advance, label %failed
failed:
  ret i32 %status
stop:
  %goes_on = icmp eq i64 %a, 0
  br i1 %goes_on, label %advance, label %stopped
stopped:
  %given = trunc i64 %b to i32
  ret i32 %given
advance:
  br label %fetch
}}

; Rounds down, and never traps.
define internal i64 @divide(i64 %a, i64 %b) nounwind {{
entry:
  %shifted = add i64 %b, 1
  %is_trivial = icmp ule i64 %shifted, 2
  br i1 %is_trivial, label %trivial, label %divide
trivial:
  %product = mul i64 %a, %b
  ret i64 %product
divide:
  %quotient = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %inexact = icmp ne i64 %rest, 0
  %signs = xor i64 %a, %b
  %is_negative = icmp slt i64 %signs, 0
  %rounded_up = and i1 %inexact, %is_negative
  %excess = zext i1 %rounded_up to i64
  %floor = sub i64 %quotient, %excess
  ret i64 %floor
}}

; As `ir.magic.encode`, but zero for a divisor that has none.
define internal i64 @magic(i64 %divisor) nounwind {{
entry:
  %below = sub i64 %divisor, 1
  %fits = icmp ult i64 %below, {DIVIDEND_LIMIT - 1}
  br i1 %fits, label %classify, label %none
none:
  ret i64 0
classify:
  %other_bits = and i64 %divisor, %below
  %is_power = icmp eq i64 %other_bits, 0
  br i1 %is_power, label %power, label %general
power:
  %exponent = call i64 @llvm.cttz.i64(i64 %divisor, i1 true)
  %only_shift = shl i64 %exponent, 32
  ret i64 %only_shift
general:
  %left_over = urem i64 {DIVIDEND_LIMIT}, %divisor
  %worst = sub i64 {DIVIDEND_LIMIT - 1}, %left_over
  br label %try
try:
  %shift = phi i64 [32, %general], [%next_shift, %try]
  %next_shift = add i64 %shift, 1
  %scale = shl i64 1, %shift
  %rest = urem i64 %scale, %divisor
  %lack = sub i64 %divisor, %rest
  %error = mul i64 %worst, %lack
  %is_exact = icmp ugt i64 %scale, %error
  br i1 %is_exact, label %found, label %try
found:
  %rounded = add i64 %scale, %lack
  %multiplier = udiv i64 %rounded, %divisor
  %high = shl i64 %shift, 32
  %both = or i64 %high, %multiplier
  ret i64 %both
}}
"""


@cache
def _execute() -> Callable[[Any], int]:
    with BUILD_LOCK:
        address = native.resident(source()).address("execute")
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)  # releases the GIL


class Routines:
    """An assembler's finished routines, and the frames that they run on.

    A call takes a frame, `fill`s it with one of the `addresses`, the context, the sizes, the
    scalars and the bases, and has it `execute`d. It puts the frame back among the `idle` ones
    unless that failed, so calls from several threads never share one.
    """

    def __init__(
        self, assembler: Assembler, routines: Sequence[Routine], owner: object = None
    ) -> None:
        """`owner` holds the code that they call."""
        self._tables = [array("i", routine) for routine in assembler.finish(*routines)]
        self._initial, self._pointers = (
            array("q", assembler.initial),
            array("q", assembler.pointers),
        )
        self._owner = owner
        self.addresses = [table.buffer_info()[0] for table in self._tables]
        self.fill = struct.Struct("2P{}q{}d{}P".format(*assembler.inputs)).pack_into
        self.execute = _execute()
        self.idle: list[Any] = []

    def new_frame(self) -> Any:
        """An array of ctypes."""
        memory = array("q", bytes(ALIGNMENT_BYTES)) + self._initial
        start = memory.buffer_info()[0]
        first = -start % ALIGNMENT_BYTES // WORD_BYTES
        memory[first : first + len(self._initial)] = self._initial
        for word in self._pointers:
            memory[first + word] += start + first * WORD_BYTES
        return (ctypes.c_int64 * len(self._initial)).from_buffer(memory, first * WORD_BYTES)

    def take_frame(self) -> Any:
        try:
            return self.idle.pop()
        except IndexError:
            return self.new_frame()

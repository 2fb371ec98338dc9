"""Scalar expressions in OpenCL C."""

from __future__ import annotations

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from tilewright.ir import expr as e
from tilewright.ir.expr import Buffer, Expr, Function, Op
from tilewright.ir.types import F32, F64, U32, UNSIGNED_OF_BITS, Kind, Type
from tilewright.targets.cfamily.expressions import ExpressionPrinter
from tilewright.targets.xe.storage import Storage

TYPE_NAMES = {
    "bool": "bool",
    "s8": "char",
    "s16": "short",
    "s32": "int",
    "s64": "long",
    "u32": "uint",
    "u64": "ulong",
    "f32": "float",
    "f64": "double",
    "global*": "global char*",
    "staging*": "uint",
    **dict.fromkeys(("u8", "e4m3", "e5m2"), "uchar"),
    **dict.fromkeys(("u16", "f16", "bf16"), "ushort"),
}
_SUM_ROWS = 8
_LIBRARY_NAMES = {Function.ABS: "fabs", Function.ROUND: "rint"}


def _to_float8(name: str, mantissa_bits: int, bias: int, largest: float) -> str:
    dropped = 23 - mantissa_bits
    return (
        f"uchar to_{name}(float x) {{ float a = fmin(fabs(x), {largest}f);"
        f" uint b = as_uint(a), normal = ((b + {2 ** (dropped - 1) - 1}"
        f" + (b >> {dropped} & 1)) >> {dropped}) - {127 - bias << mantissa_bits},"
        f" tiny = convert_uint_rte(a * {2.0 ** (bias - 1 + mantissa_bits)}f);"
        f" return (as_uint(x) >> 24 & 128)"
        f" | (isnan(x) ? 127 : a < {2.0 ** (1 - bias)}f ? tiny : normal); }}"
    )


# Functions, each after those that it calls. A program gets the ones that it mentions.
HELPERS = {
    "from_bf16": "float from_bf16(uint x) { return as_float(x << 16); }",
    "from_f16": "float from_f16(ushort x) { return vload_half(0, (private half*)&x); }",
    "from_e5m2": "float from_e5m2(uint x) { return from_f16(x << 8); }",
    "from_e4m3": "float from_e4m3(uint x) { return from_f16("
    "(x & 127) == 127 ? 0x7e00 : (x & 128) << 8 | (x & 127) << 7) * 256.0f; }",
    "to_bf16": "ushort to_bf16(float x) {\n#ifdef cl_intel_bfloat16_conversions\n"
    "  return intel_convert_bfloat16_as_ushort(x);\n#else\n"
    "  uint b = as_uint(x), rounded = (b + 0x7fff + (b >> 16 & 1)) >> 16;\n"
    "  return isnan(x) ? 0x7fff : rounded;\n#endif\n}",
    "to_f16": "ushort to_f16(float x)"
    " { ushort r; vstore_half_rte(x, 0, (private half*)&r); return r; }",
    "to_e4m3": _to_float8("e4m3", 3, 7, 448.0),
    "to_e5m2": _to_float8("e5m2", 2, 15, 57344.0),
    # Rounding to odd lets a second, narrower rounding give what a single one would.
    **{
        f"odd_{wide}": f"float odd_{wide}({wide} x) {{ float f = convert_float_rtz(x);"
        f" return as_float(as_uint(f) | (({wide})f != x)); }}"
        for wide in ("double", "int", "uint", "long", "ulong")
    },
    **{
        f"{op}_{type_}": f"{c} {op}_{type_}({c} a, {c} b)"
        f" {{ return a != a || a {sign} b ? a : b; }}"
        for op, sign in (("min", "<"), ("max", ">"))
        for type_, c in (("f32", "float"), ("f64", "double"))
    },
}


def word_type(bits: int) -> str:
    return TYPE_NAMES[UNSIGNED_OF_BITS[bits].name]


class OpenClExpressions(ExpressionPrinter):
    type_names = TYPE_NAMES

    def __init__(self, staging_offsets: Mapping[Buffer, int], storage: Storage) -> None:
        self._staging_offsets, self.storage = staging_offsets, storage

    def address_of(self, buffer: Buffer) -> str:
        return str(self._staging_offsets[buffer])

    def declaration(self, buffer: Buffer) -> str:
        if buffer in self.storage.accumulators:
            type_, each = f"{self.type_of(buffer)}{_SUM_ROWS}", _SUM_ROWS
        elif word_bits := self.storage.packed.get(buffer):
            type_, each = word_type(word_bits), word_bits // buffer.type.bits
        else:
            return super().declaration(buffer)
        return f"{type_} {self.name_of(buffer)}[{-(-buffer.count // each)}];"

    def word_holding(self, slot: e.Slot) -> str:
        word = slot.position * slot.type.bits // self.storage.packed[slot.buffer]
        return f"{self.name_of(slot.buffer)}[{word}]"

    def _slot(self, slot: e.Slot) -> str:
        if slot.buffer in self.storage.accumulators:
            vector, row = divmod(slot.position, _SUM_ROWS)
            return f"{self.name_of(slot.buffer)}[{vector}].s{row}"
        if word_bits := self.storage.packed.get(slot.buffer):
            shift = slot.position * slot.type.bits % word_bits
            return self._as(slot.type, f"{self.word_holding(slot)} >> {shift}")
        return super().text(slot)

    def text(self, node: Expr) -> str:
        if isinstance(node, e.Slot):
            return self._slot(node)
        type_ = node.type
        # Rounded here, because not every Xe has the doubles to do it in the kernel.
        if isinstance(node, e.Const) and type_.kind is Kind.FLOAT and type_.bits < 32:
            narrow = np.array(node.value, getattr(ml_dtypes, type_.numpy_name, type_.numpy_name))
            bits = UNSIGNED_OF_BITS[type_.bits]
            return self._as(bits, f"{int(narrow.view(bits.numpy_name)):#x}")
        return super().text(node)

    def call(self, node: e.Unary | e.Binary | e.Fma | e.Shuffle, operands: list[str]) -> str:
        listed = ", ".join(operands)
        match node:
            case e.Shuffle():
                own = self.type_of(node)
                carrier = own if node.type.bits >= 32 else TYPE_NAMES[U32.name]
                return f"({own})intel_sub_group_shuffle(({carrier}){listed})"
            case e.Binary(Op.MIN | Op.MAX as op):
                return f"{op.value}_{node.type.name}({listed})"
            case e.Binary(op):
                return f"{op.value}({listed})"
            case e.Unary(Function.ABS) if node.type.is_integer:
                return f"({self.type_of(node)})abs({listed})"
            case e.Unary(function):
                return f"{_LIBRARY_NAMES.get(function, function.value)}({listed})"
        return f"fma({listed})"

    def convert(self, text: str, source: Type, target: Type) -> str:
        if source is target:
            return text
        if source.kind is Kind.FLOAT and source.bits < 32:
            return self.convert(f"from_{source}({text})", F32, target)
        if target.kind is Kind.BOOL:
            return f"({text} != 0)"
        if target in (F32, F64) or (target.is_integer and source.kind is Kind.BOOL):
            return self._as(target, text)
        if target.is_integer:
            rounding = "_rte" * (source.kind is Kind.FLOAT)
            return f"convert_{TYPE_NAMES[target.name]}_sat{rounding}({self._as(source, text)})"
        exact = source is F32 or source.bits < 32
        return f"to_{target}({text if exact else f'odd_{TYPE_NAMES[source.name]}({text})'})"

    def reinterpret(self, text: str, source: Type, target: Type) -> str:
        if TYPE_NAMES[source.name] == TYPE_NAMES[target.name]:
            return text
        if source in (F32, F64):
            text = f"as_{word_type(source.bits)}({text})"
        if target in (F32, F64):
            bits = self._as(UNSIGNED_OF_BITS[target.bits], text)
            return f"as_{TYPE_NAMES[target.name]}({bits})"
        return self._as(target, text)

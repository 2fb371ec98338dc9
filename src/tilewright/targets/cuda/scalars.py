"""Scalar expressions in CUDA C++, with no headers: NVRTC then needs no toolkit."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.ir import expr as e
from tilewright.ir.expr import Buffer, Function, Op
from tilewright.ir.types import F32, F64, S32, S64, U64, Kind, Type
from tilewright.targets.cfamily.expressions import ExpressionPrinter

_TYPE_NAMES = {
    "bool": "bool",
    "s8": "signed char",
    "s16": "short",
    "s32": "int",
    "s64": "long long",
    "u32": "unsigned",
    "u64": "unsigned long long",
    "f32": "float",
    "f64": "double",
    "global*": "char*",
    "staging*": "unsigned",
    **dict.fromkeys(("u8", "e4m3", "e5m2"), "unsigned char"),
    **dict.fromkeys(("u16", "f16", "bf16"), "unsigned short"),
}
_LIBRARY_NAMES = {Function.ABS: "fabs", Function.ROUND: "rint"}
_ESTIMATES = {Function.EXP2: "ex2", Function.RECIPROCAL: "rcp"}


def _one_instruction(result: str, name: str, parameters: str, ptx: str, operands: str) -> str:
    constraint = {"float": "f", "unsigned": "r", "unsigned short": "h"}[result]
    return (
        f"{result} {name}({parameters}) "
        f'{{ {result} r; asm("{ptx};" : "={constraint}"(r) : {operands}); return r; }}'
    )


def _to_float8(name: str, mantissa_bits: int, bias: int, largest: float) -> str:
    dropped = 23 - mantissa_bits
    return (
        f"unsigned char to_{name}(float x) {{\n#if __CUDA_ARCH__ >= 890\n unsigned short r;"
        f' asm("cvt.rn.satfinite.{name}x2.f32 %0, %1, %1;" : "=h"(r) : "f"(x)); return r;\n#else\n'
        f" float a = fminf(fabsf(x), {largest}f);"
        f" unsigned b = __float_as_uint(a), normal = (b + {2 ** (dropped - 1) - 1}"
        f" + (b >> {dropped} & 1) >> {dropped}) - {127 - bias << mantissa_bits},"
        f" tiny = __float2uint_rn(a * {2.0 ** (bias - 1 + mantissa_bits)}f);"
        f" return __float_as_uint(x) >> 24 & 128"
        f" | (x != x ? 127 : a < {2.0 ** (1 - bias)}f ? tiny : normal);\n#endif\n}}"
    )


# Device functions, each after those that it calls. A kernel gets the ones that it mentions.
HELPERS = {
    "from_bf16": "float from_bf16(unsigned x) { return __uint_as_float(x << 16); }",
    "from_f16": _one_instruction(
        "float", "from_f16", "unsigned short x", "cvt.f32.f16 %0, %1", '"h"(x)'
    ),
    "from_e5m2": "float from_e5m2(unsigned x) { return from_f16(x << 8); }",
    "from_e4m3": "float from_e4m3(unsigned short x) {\n#if __CUDA_ARCH__ >= 890\n unsigned r;"
    ' asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(x)); return from_f16(r);\n#else\n'
    " return from_f16((x & 127) == 127 ? 0x7e00 : (x & 128) << 8 | (x & 127) << 7) * 256.0f;"
    "\n#endif\n}",
    **{
        f"{prefix}to_{t}x2": _one_instruction(
            "unsigned",
            f"{prefix}to_{t}x2",
            "float low, float high",
            f"cvt.rn{option}.{t}x2.f32 %0, %1, %2",
            '"f"(high), "f"(low)',
        )
        for t in ("f16", "bf16")
        for prefix, option in (("", ""), ("relu_", ".relu"))
    },
    **{
        f"{op}_{t}x2": _one_instruction(
            "unsigned",
            f"{op}_{t}x2",
            "unsigned a, unsigned b",
            f"{op}.NaN.{t}x2 %0, %1, %2",
            '"r"(a), "r"(b)',
        )
        for op in ("min", "max")
        for t in ("f16", "bf16")
    },
    # The instruction for a lone one has a quarter of a pair's rate.
    **{
        f"to_{t}": f"unsigned short to_{t}(float x) {{ return to_{t}x2(0, x) >> 16; }}"
        for t in ("f16", "bf16")
    },
    # Before sm90 it adds half a step, and leaves the truncation to the multiply.
    "to_tf32": "float to_tf32(float x) {\n#if __CUDA_ARCH__ >= 900\n unsigned r;"
    ' asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(r) : "f"(x)); return __uint_as_float(r);\n#else\n'
    " return __fmaf_rz(__uint_as_float(__float_as_uint(x) & 0xff800000), 0x1p-11f, x);\n#endif\n}",
    "to_e4m3": _to_float8("e4m3", 3, 7, 448.0),
    "to_e5m2": _to_float8("e5m2", 2, 15, 57344.0),
    # Rounding to odd lets a second, narrower rounding give what a single one would.
    "to_odd": "float to_odd(double x) { float f = __double2float_rz(x);"
    " return __uint_as_float(__float_as_uint(f) | (f != x)); }",
    "s32_to_f16": _one_instruction(
        "unsigned short", "s32_to_f16", "int x", "cvt.rn.f16.s32 %0, %1", '"r"(x)'
    ),
    "s32_to_bf16": "unsigned short s32_to_bf16(int x) {\n#if __CUDA_ARCH__ >= 900\n"
    ' unsigned short r; asm("cvt.rn.bf16.s32 %0, %1;" : "=h"(r) : "r"(x)); return r;\n'
    "#else\n return to_bf16(to_odd(x));\n#endif\n}",
    **{
        f"{op}_f32": _one_instruction(
            "float", f"{op}_f32", "float a, float b", f"{op}.NaN.f32 %0, %1, %2", '"f"(a), "f"(b)'
        )
        for op in ("min", "max")
    },
    **{
        f"{op}_f32": _one_instruction(
            "float", f"{op}_f32", "float x", f"{op}.approx.ftz.f32 %0, %1", '"f"(x)'
        )
        for op in _ESTIMATES.values()
    },
    "min_f64": "double min_f64(double a, double b) { return a != a || a < b ? a : b; }",
    "max_f64": "double max_f64(double a, double b) { return a != a || a > b ? a : b; }",
    "elected": 'bool elected() { unsigned r; asm volatile("{.reg .pred p;'
    ' elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(r)); return r; }',
    "await_mbarrier": "void await_mbarrier(unsigned mbarrier, unsigned parity) { asm volatile("
    '"{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;'
    ' @!p bra again;}" :: "r"(mbarrier), "r"(parity) : "memory"); }',
}


class CudaExpressions(ExpressionPrinter):
    type_names = _TYPE_NAMES

    def __init__(self, staging_offsets: Mapping[Buffer, int]) -> None:
        self._staging_offsets = staging_offsets

    def address_of(self, buffer: Buffer) -> str:
        return f"(staging + {self._staging_offsets[buffer]})"

    def call(self, node: e.Unary | e.Binary | e.Fma | e.Shuffle, operands: list[str]) -> str:
        single = "f" * (node.type.scalar is F32)
        listed = ", ".join(operands)
        match node:
            case e.Shuffle():
                return f"({self.type_of(node)})__shfl_sync(0xffffffff, {listed})"
            case e.Binary(Op.MIN | Op.MAX as op):
                return f"{op.value}_{node.type.name}({listed})"
            case e.Binary(op):
                return f"{op.value}{single}({listed})"
            case e.Unary(Function.ANY):
                return f"(bool)__any_sync(0xffffffff, {listed})"
            case e.Unary(Function.TF32):
                return f"to_tf32({listed})"
            case e.Unary(function) if function in _ESTIMATES:
                return f"{_ESTIMATES[function]}_f32({listed})"
            case e.Unary(function):
                return f"{_LIBRARY_NAMES.get(function, function.value)}{single}({listed})"
        return f"fma{single}({listed})"

    def _to_integer(self, text: str, source: Type, target: Type) -> str:
        low, high = target.limits
        if source.kind is Kind.FLOAT:
            if target is U64:
                return f"({text} == {text} ? __double2ull_rn({text}) : 0)"
            if source is F32 and target.limits[1] <= S32.limits[1]:
                return self.convert(f"__float2int_rn({text})", S32, target)
            return self.convert(f"({text} == {text} ? __double2ll_rn({text}) : 0)", S64, target)
        name = _TYPE_NAMES[(source if source.bits >= 32 else S32).name]
        if source.kind is not Kind.BOOL and source.limits[0] < low:
            text = f"max(({name})({text}), ({name})({low}LL))"
        if source.kind is not Kind.BOOL and source.limits[1] > high:
            text = f"min(({name})({text}), ({name})({high}ULL))"
        return self._as(target, text)

    def convert(self, text: str, source: Type, target: Type) -> str:
        if source is target:
            return text
        if source.kind is Kind.FLOAT and source.bits < 32:
            return self.convert(f"from_{source}({text})", F32, target)
        if target.kind is Kind.BOOL:
            return f"({text} != 0)"
        if target.is_integer:
            return self._to_integer(text, source, target)
        if target in (F32, F64):
            return self._as(target, text)
        if source is S32 and target.bits == 16:  # by way of a double, it would outlast the products
            return f"s32_to_{target}({text})"
        exact_in_single = source is F32 or source.bits < 32
        return f"to_{target}({text if exact_in_single else f'to_odd({text})'})"

    def reinterpret(self, text: str, source: Type, target: Type) -> str:
        names = {F32: ("__float_as_uint", "__uint_as_float")}
        names[F64] = ("__double_as_longlong", "__longlong_as_double")
        if source in names:
            text = f"{names[source][0]}({text})"
        return f"{names[target][1]}({text})" if target in names else self._as(target, text)

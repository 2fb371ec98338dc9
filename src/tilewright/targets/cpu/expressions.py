"""Expressions as LLVM values. A per-lane expression stays a scalar while its lanes are alike."""

from __future__ import annotations

import math
import operator

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import (
    Address,
    Advance,
    Binary,
    Bitcast,
    Broadcast,
    Cast,
    Const,
    Expr,
    Fma,
    Function,
    LoadedIndex,
    Op,
    Product,
    Select,
    Shuffle,
    Slot,
    Sum,
    Unary,
    Var,
    Zeros,
)
from tilewright.ir.kernel import Kernel
from tilewright.ir.types import F64, Kind, Space
from tilewright.targets.cpu.casts import Casts
from tilewright.targets.cpu.indices import Indices, Term, fold
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.representation import element_holding, element_of
from tilewright.targets.cpu.ssa import (
    FunctionWriter,
    Value,
    constant,
    constants,
    known_lanes,
    undefined,
)

STAGING = Value("%staging", "ptr")
ZEROS = Value("@zeros", "ptr")

_FLOAT_OPCODES = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv"}
_FLOAT_PREDICATES = {Op.LT: "olt", Op.LE: "ole", Op.EQ: "oeq", Op.NE: "une"}
_FLOAT_INTRINSICS = {Function.ABS: "fabs", Function.ROUND: "rint", Function.SQRT: "sqrt"}
_LOGIC = {Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor}
_EXP2 = (1.0, 0.6931513, 0.2401646, 0.055799514, 0.009017481, 0.0018669525)  # for 0 <= x < 1
_QUIETLY_DOWN, _USUAL_ROUNDING = constant(9, "i32"), constant(4, "i32")


class Expressions:
    """Writes the LLVM instructions for an expression.

    `variables` and `slots` hold what each has at the point being written.
    """

    def __init__(self, code: FunctionWriter, isa: InstructionSet, kernel: Kernel) -> None:
        self.code = code
        self.isa = isa
        self.kernel = kernel
        self.casts = Casts(code, isa)
        self.indices = Indices(code)
        self.variables: dict[Var, Value] = {}
        # The terms of named per-lane sums, so that an address still shows its lanes' spacing.
        self.named_sums: dict[Expr, tuple[list[Term], int]] = {}
        self.slots: dict[Slot, Value] = {}
        self.zero_bytes = 0

    def __call__(self, node: Expr) -> Value:
        return self._visit(node, {})

    def zeros(self, size_bytes: int) -> Value:
        self.zero_bytes = max(self.zero_bytes, size_bytes)
        return ZEROS

    def terms(self, index: Expr) -> tuple[list[Term], int]:
        atoms, offset = arith.terms_of(index)
        terms = []
        for atom, factor in atoms.items():
            inner, constant_part = self.named_sums.get(atom) or ([Term(atom, self(atom), 1)], 0)
            terms += [term._replace(factor=term.factor * factor) for term in inner]
            offset += constant_part * factor
        return terms, offset

    def _visit(self, node: Expr, done: dict[Expr, Value]) -> Value:
        if not node.operands:
            return self._leaf(node)
        if node not in done:
            done[node] = self._operation(node, [self._visit(x, done) for x in node.operands])
        return done[node]

    def _leaf(self, node: Expr) -> Value:
        match node:
            case Slot():
                return self.slots.get(node) or undefined(element_holding(node, 1), 1)
            case Var() if node in self.variables:
                return self.variables[node]
            case Const(value, type_):
                if type_.kind is Kind.FLOAT and type_.bits < 32:
                    return self.casts.convert(constant(value, "double"), F64, type_)
                return constant(value, element_of(type_))
            case Address(buffer) if buffer in self.kernel.staging_offsets:
                return self.code.advance(STAGING, self.kernel.staging_offsets[buffer])
            case Zeros(size_bytes):
                return self.zeros(size_bytes)
        raise KernelError(f"{self.kernel.name} uses {node} where it is not defined")

    def _operation(self, node: Expr, operands: list[Value]) -> Value:
        code, first = self.code, operands[0]
        match node:
            case Fma():
                return self._fma(*operands)
            case Sum(terms, offset):
                pairs = zip(terms, operands, strict=True)
                return self.indices.sum(node, [Term(a, x, c) for (a, c), x in pairs], offset)
            case Product():
                return self.indices.product(node, operands)
            case Binary():
                return self._binary(node, *operands)
            case Unary(function):
                return self._unary(function, first)
            case Select():
                return self._select(node, *operands)
            case Cast():
                return self._cast(node, first)
            case Bitcast(_, target):
                return code.convert("bitcast", first, element_of(target))._replace(known=None)
            case Broadcast():
                return first
            case Shuffle():
                return self._shuffle(node, *operands)
            case Advance():
                return code.advance(*operands)
            case LoadedIndex():
                return self._loaded_index(node, *operands)
        raise KernelError(f"the CPU target cannot compute {node}")

    def _loaded_index(self, node: LoadedIndex, pointer: Value, offset: Value) -> Value:
        code, element = self.code, element_of(node.element)
        addresses = [
            code.advance(code.extract(pointer, lane), code.extract(offset, lane))
            for lane in range(max(pointer.lanes, offset.lanes))
        ]
        x = code.assemble(
            [code.pure(f"load {element}, {at}, align 1", element) for at in addresses]
        )
        is_signed = node.element.kind is Kind.SIGNED
        return code.resize(x, element_holding(node, x.lanes), signed=is_signed)

    def _fma(self, a: Value, b: Value, c: Value) -> Value:
        code = self.code
        if self.isa.fuses_multiply_add or a.element == "double":
            return code.intrinsic("fma", a, b, c)
        # The product is exact in float64, and this is far quicker than the C library's fmaf.
        a, b, c = (code.convert("fpext", x, "double") for x in (a, b, c))
        return code.convert("fptrunc", code.binary("fadd", code.binary("fmul", a, b), c), "float")

    def _binary(self, node: Binary, a: Value, b: Value) -> Value:
        op, kind = node.op, node.left.type.kind
        if kind is Kind.INDEX:
            return self.indices.binary(node, a, b)
        if kind is Kind.BOOL:
            return self.logic(op, a, b)
        if kind is not Kind.FLOAT:
            return self._integer_binary(op, a, b, "s" if kind is Kind.SIGNED else "u")
        if op in _FLOAT_OPCODES:
            return self.code.binary(_FLOAT_OPCODES[op], a, b)
        if op in _FLOAT_PREDICATES:
            return self.code.compare(_FLOAT_PREDICATES[op], a, b)
        if op is Op.FMOD and a.element == "float":
            return self._float32_remainder(a, b)
        if op in (Op.FMOD, Op.POW):
            return self._library_call(op.value, a, b)
        return self._float_extreme(node, a, b)

    def _float32_remainder(self, a: Value, b: Value) -> Value:
        """Exact in float64 while the quotient has few bits, which spares the library's loop."""
        code = self.code
        x, y = (code.convert("fpext", side, "double") for side in (a, b))
        quotient = code.intrinsic("trunc", code.binary("fdiv", x, y))
        rest = code.convert(
            "fptrunc", code.binary("fsub", x, code.binary("fmul", quotient, y)), "float"
        )
        is_large = code.compare("ugt", code.intrinsic("fabs", quotient), 2.0**28)
        is_hard = code.binary("or", is_large, code.compare("uno", rest, rest))
        (result,) = code.choose(
            self._unary(Function.ANY, is_hard) if is_hard.lanes > 1 else is_hard,
            lambda: [self._library_call("fmod", a, b)],
            lambda: [code.intrinsic("copysign", rest, a)],
        )
        return result

    def logic(self, op: Op, a: Value, b: Value) -> Value:
        if truths := fold(_LOGIC[op], (a, b)):
            return constants(truths, "i1")
        return self.code.binary(op.name.lower(), a, b)

    def _integer_binary(self, op: Op, a: Value, b: Value, sign: str) -> Value:
        code, name = self.code, op.name.lower()
        if op in (Op.MIN, Op.MAX):
            return code.intrinsic(sign + name, a, b)
        if op in (Op.LT, Op.LE, Op.EQ, Op.NE):
            return code.compare(name if op in (Op.EQ, Op.NE) else sign + name, a, b)
        if op is Op.QUOTIENT:
            name = "sdiv"
        if op is Op.SHR:
            name = "ashr" if sign == "s" else "lshr"
        return code.binary(name, a, b)

    def _float_extreme(self, node: Binary, a: Value, b: Value) -> Value:
        """x86 has `a > b ? a : b` as one instruction, which already passes on a NaN in `b`."""
        code, is_max = self.code, node.op is Op.MAX
        if self.isa.minimum_keeps_nan:
            return code.intrinsic("maximum" if is_max else "minimum", a, b)
        if _is_number(node.right):
            a, b = b, a
        result = code.select(code.compare("ogt" if is_max else "olt", a, b), a, b)
        if _is_number(node.left) or _is_number(node.right):
            return result
        return code.select(code.compare("uno", a, a), a, result)

    def _unary(self, function: Function, x: Value) -> Value:
        code = self.code
        if function is Function.NOT:
            return self.logic(Op.XOR, x, constant(True, "i1"))
        if function is Function.ANY:
            return code.compare("ne", code.as_bits(x), 0)
        if function is Function.NEG:
            return code.pure(f"fneg {x}", x.element, x.lanes)
        if function in _FLOAT_INTRINSICS:
            return code.intrinsic(_FLOAT_INTRINSICS[function], x)
        if function is Function.EXP2 and x.element == "float":
            return self._exp2(x)
        return self._library_call(function.value, x)

    def _exp2(self, x: Value) -> Value:
        """AVX-512 has one instruction for a number's fraction, and one to scale by the rest."""
        code, lanes = self.code, self.kernel.lanes
        wide = code.spread(x, lanes)
        zero = code.spread(constant(0, "float"), lanes)

        def call(name: str, *operands: Value, mask: Value) -> Value:
            arguments = [*operands, zero, mask, _USUAL_ROUNDING]
            text = code.call_text(f"llvm.x86.avx512.mask.{name}.ps.512", wide.type, arguments)
            return code.pure(text, "float", lanes)

        fraction = call("reduce", wide, _QUIETLY_DOWN, mask=constant(-1, "i16"))
        power = constant(_EXP2[-1], "float")
        for coefficient in reversed(_EXP2[:-1]):
            power = code.intrinsic("fma", power, fraction, coefficient)
        is_normal = code.as_bits(code.compare("uge", wide, -126.0))
        result = call("scalef", power, wide, mask=is_normal)
        return result if x.lanes > 1 else code.extract(result, 0)

    def _library_call(self, name: str, *operands: Value) -> Value:
        """A function of the C library, lane by lane."""
        code, element = self.code, operands[0].element
        c_name = name + ("f" if element == "float" else "")
        lanes = (
            [code.extract(x, i) for x in operands] for i in range(max(x.lanes for x in operands))
        )
        return code.assemble(
            [code.pure(code.call_text(c_name, element, x), element) for x in lanes]
        )

    def _select(self, node: Select, condition: Value, a: Value, b: Value) -> Value:
        if numbers := fold(lambda holds, x, y: x if holds else y, (condition, a, b)):
            return self.indices.of(node, numbers)
        element = element_holding(node, max(condition.lanes, a.lanes, b.lanes))
        a, b = self.code.resize(a, element), self.code.resize(b, element)
        return self.code.select(condition, a, b)

    def _cast(self, node: Cast, x: Value) -> Value:
        code, source, target = self.code, node.operand.type.scalar, node.target.scalar
        # The address of staging memory counts from the start of the group's own.
        if target.kind is Kind.POINTER:
            if target.space is Space.STAGING:
                return code.advance(STAGING, x)
            return code.convert("inttoptr", code.resize(x, "i64"), "ptr")
        if source.kind is Kind.POINTER:
            result = code.convert("ptrtoint", x, "i64")
            if source.space is Space.STAGING:
                result = code.binary("sub", result, code.convert("ptrtoint", STAGING, "i64"))
        elif source.kind is Kind.INDEX:
            result = self.casts.convert(x, source, target, _bounds_within(node.operand, x.bits))
        else:
            result = self.casts.convert(x, source, target)
        return code.resize(result, element_holding(node, x.lanes))

    def _shuffle(self, node: Shuffle, x: Value, source: Value) -> Value:
        code, element = self.code, element_holding(node, min(x.lanes, source.lanes))
        if x.lanes == 1:
            return x
        sources = known_lanes(source, x.lanes)
        if sources and x.known:
            return self.indices.of(node, [x.known[lane] for lane in sources])
        if sources:
            return code.permute(x, sources)
        picked = [code.extract(x, code.extract(source, lane)) for lane in range(source.lanes)]
        return code.resize(code.assemble(picked), element)


def _is_number(node: Expr) -> bool:
    if isinstance(node, Broadcast):
        return _is_number(node.operand)
    return isinstance(node, Const) and not math.isnan(node.value)


def _bounds_within(index: Expr, bits: int) -> tuple[int, int]:
    return max(index.low, -(1 << bits - 1)), min(index.high, (1 << bits - 1) - 1)

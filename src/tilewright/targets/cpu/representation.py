"""Which LLVM type holds a value of ours.

Floats narrower than 32 bits travel as their bits, since LLVM would call a support library for
them. A uniform index has 64 bits; one that differs by lane has 32 if its bounds allow.
"""

from __future__ import annotations

from tilewright.errors import KernelError
from tilewright.ir.expr import Expr
from tilewright.ir.types import Kind, Type
from tilewright.targets.cpu.ssa import FunctionWriter, Value

_BY_NAME = {"bool": "i1", "f32": "float", "f64": "double"}


def element_of(type_: Type) -> str:
    if type_.bits < 8:
        raise KernelError(f"the CPU target has no values of type {type_.scalar}")
    return "ptr" if type_.kind is Kind.POINTER else _BY_NAME.get(type_.name, f"i{type_.bits}")


def index_element(lanes: int, low: int, high: int) -> str:
    return "i32" if lanes > 1 and low >= -(2**31) and high < 2**31 else "i64"


def element_holding(node: Expr, lanes: int) -> str:
    if node.type.kind is Kind.INDEX:
        return index_element(lanes, node.low, node.high)
    return element_of(node.type)


def in_full(code: FunctionWriter, x: Value, node: Expr) -> Value:
    """The value of `node` in the one form that all its values share, as a phi needs."""
    lanes = node.type.lanes
    return code.spread(code.resize(x, element_holding(node, lanes)), lanes)

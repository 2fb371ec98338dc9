"""A second version of some code, without its masks, for where none of them can fail.

    load(mask=0 <= x - 1 < n); load(mask=0 <= x + 1 < n)

becomes those loads unmasked if `x >= 1` and `x + 1 < n`, and otherwise as they were.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.builder.kernel import Builder
from tilewright.ir import arith, values
from tilewright.ir.expr import FALSE, TRUE, Binary, Buffer, Expr, Op, Var
from tilewright.ir.stmt import For, Let, Send, Stmt
from tilewright.ir.types import Kind
from tilewright.ir.walk import statements_of, transform


def _margins(test: Expr) -> list[Expr]:
    """The test holds if none of these is negative. Empty if it is of another kind."""
    if not isinstance(test, Binary) or test.left.type.kind is not Kind.INDEX:
        return []
    upper = test.right - test.left - 1
    return {Op.LT: [upper], Op.WITHIN: [test.left, upper]}.get(test.op, [])


def _least(margin: Expr, inner: set[Var]) -> Expr | None:
    """Over all values of the `inner` variables, if that can be said outside their scope."""
    terms, constant = arith.terms_of(margin)
    for atom, factor in list(terms.items()):
        if isinstance(atom, Var) and atom in inner:
            constant += min(atom.low * factor, atom.high * terms.pop(atom))
    least = arith.from_terms(terms, constant)
    is_fixed = not any(leaf in inner or isinstance(leaf, Buffer) for leaf in least.free)
    return least if is_fixed and least.type.lanes == 1 else None


def with_interior(k: Builder, write: Callable[[], None]) -> None:
    """`write` is called once for each version. Tests that differ between lanes stay in both."""
    body: list[Stmt] = []
    with k.writing_to(body):
        write()
    statements = statements_of(tuple(body))
    inner = {
        s.index if isinstance(s, For) else s.var for s in statements if isinstance(s, For | Let)
    }
    masks = (s.mask for s in statements if isinstance(s, Send))
    settled: set[Expr] = set()
    tightest: dict[Expr, int] = {}
    for test in dict.fromkeys(test for mask in masks for test in arith.split_on(Op.AND, mask)):
        margins = [_least(margin, inner) for margin in _margins(test)]
        known = [margin for margin in margins if margin is not None and margin.high >= 0]
        if known and len(known) == len(margins):
            settled.add(test)
            for terms, constant in map(arith.terms_of, known):
                varying = arith.from_terms(terms)
                tightest[varying] = min(constant, tightest.get(varying, constant))
    is_inside = values.all_of(arith.less(-1, x + constant) for x, constant in tightest.items())

    def unmasked(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Send):
            return [stmt]
        tests = arith.split_on(Op.AND, stmt.mask)
        return [replace(stmt, mask=values.all_of(t for t in tests if t not in settled))]

    if is_inside is TRUE or is_inside is FALSE:
        k.body += body
        return
    with k.when(is_inside):
        k.body += transform(tuple(body), unmasked)
    with k.otherwise():
        write()

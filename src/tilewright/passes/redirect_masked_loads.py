"""Takes the masks out of an innermost loop, by pointing masked-off loads at zeros.

    for c: load(p + row + 4*c, mask=inside)   ->   for c: load((inside ? p + row : zeros) + 4*c)

The choice of pointer is invariant, so it is made once, before the loop.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilewright.ir import values
from tilewright.ir.expr import TRUE, Const, Expr, Zeros
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Action, Block, For, Send, Stmt
from tilewright.ir.types import Space
from tilewright.ir.walk import statements_of, transform
from tilewright.passes.analysis import Leaf, has_loop, split_invariant, varying_in
from tilewright.plan.capabilities import Capabilities


def redirect_masked_loads(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    if not capabilities.zero_page_bytes:
        return kernel
    zeros = Zeros(capabilities.zero_page_bytes)

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, For) and not has_loop(stmt.body):
            stmt = _redirect(stmt, zeros, kernel.lanes)
        return (stmt,)

    return replace(kernel, body=transform(kernel.body, visit))


def _can_redirect(load: Send, varying: set[Leaf]) -> bool:
    fill = load.fill
    return (
        load.action is Action.LOAD
        and load.mask is not TRUE
        and load.mask.type.lanes == 1
        and load.pointer.type.space is Space.GLOBAL
        and varying.isdisjoint(load.mask.free | load.pointer.free)
        and (fill is None or (isinstance(fill, Const) and repr(fill.value) in ("0", "0.0")))
    )


def _redirect(loop: For, zeros: Zeros, lanes: int) -> For:
    varying = varying_in(loop)
    rows: defaultdict[tuple[Expr, Expr, Expr], list[tuple[Expr, Send]]] = defaultdict(list)
    for stmt in statements_of(loop.body):
        if isinstance(stmt, Send) and _can_redirect(stmt, varying):
            row, along = split_invariant(stmt.offset, varying)
            rows[stmt.mask, stmt.pointer, row].append((along, stmt))

    redirected: dict[int, Send] = {}
    for (mask, pointer, row), loads in rows.items():
        first = min(along.low for along, _ in loads)
        chosen = values.select(mask, pointer + (row + first), zeros)
        for along, load in loads:
            size_bytes = load.count * (lanes if load.is_block else 1) * load.type.bits // 8
            if along.high - first + size_bytes <= zeros.size_bytes:
                redirected[id(load)] = replace(
                    load, pointer=chosen, offset=along - first, mask=TRUE, fill=None
                )
    return replace(loop, body=transform(loop.body, lambda s: (redirected.get(id(s), s),)))

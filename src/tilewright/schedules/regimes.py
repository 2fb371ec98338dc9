"""The sizes for which a product over symbols is planned.

A symbol's example is only the first size that was met. If that had one row, the best kernel for it
would be slow on the thousands that may follow, so a product is planned for a fair number at least.
"""

from __future__ import annotations

from tilewright.ir import arith
from tilewright.ir.estimate import supposing, typical
from tilewright.ir.expr import Index, Var
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import significant

_FEWEST_ROWS, _FEWEST_WINDOWS, _FEWEST_TERMS = 192, 48, 64


def grown(size: Index, least: int) -> dict[Var, int]:
    """Values of its symbols, within their ranges, at which the size is `least` or a little more.

    The symbol that can grow most is doubled first, so that a length grows and not a batch.
    """
    symbols = sorted((v for v in arith.as_index(size).free if isinstance(v, Var)), key=str)
    examples = {symbol: typical(symbol) for symbol in symbols}
    while True:
        with supposing(examples):
            room = [v for v in symbols if 2 * max(1, examples[v]) <= v.high]
            if typical(size) >= least or not room:
                return examples
        symbol = max(room, key=lambda v: v.high / max(1, examples[v]))
        examples[symbol] = 2 * max(1, examples[symbol])


def planned_sizes(step: Contraction) -> dict[Var, int]:
    """Windows cost so much more for each row that fewer rows fill a kernel."""
    has_windows = len(significant(step.k)) > 1
    terms = grown(step.k.elements, _FEWEST_TERMS)
    with supposing(terms):
        return terms | grown(step.m.elements, _FEWEST_WINDOWS if has_windows else _FEWEST_ROWS)

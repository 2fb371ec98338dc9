"""Dealing a staged kernel's work out evenly, where its sizes are known only at launch.

A `Blocking` then gives only the most that a group can take. With blocks of up to 16 rows and 8
panels, on 2 threads:

    10 rows:  1 block of 10, whose panels go 4 to each thread
    40 rows:  4 blocks of 10, and not two of 16 and one of 8
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ir import arith, values
from tilewright.ir.expr import Index
from tilewright.schedules.cpu.staged.form import Form, with_rows
from tilewright.tensor.tile import Coord, Tile, index_of

_BLOCK = "row_block"


class Deal(NamedTuple):
    """A group takes one of so many `blocks`, each of `rows`, and so many `panels`."""

    blocks: Index
    rows: Index
    panels: Index


def _between(low: int, value: Index, high: Index) -> Index:
    return arith.plain(values.maximum(values.minimum(value, high), low))


def panels_for_each(threads: int, groups: Index, panels: Index, most: int) -> Index:
    """Fewer than the `most`, if threads would otherwise be idle."""
    return _between(1, arith.ceil_div(panels, _between(1, threads // groups, threads)), most)


def dealt(threads: int, products: Index, sizes: Tile, most: Tile, grain: int = 1) -> Deal:
    """`sizes` has the `rows` and `panels` of each of the products, and `most` those of a group."""
    fewest = arith.ceil_div(sizes["rows"], most["rows"])
    panels = panels_for_each(threads, products * fewest, sizes["panels"], most.extent("panels"))
    wave = _between(1, threads // (products * arith.ceil_div(sizes["panels"], panels)), threads)
    blocks = values.maximum(arith.ceil_div(fewest, wave) * wave, 1)
    rows = arith.ceil_div(arith.ceil_div(sizes["rows"], blocks), grain) * grain
    rows = _between(1, values.minimum(rows, sizes["rows"]), most["rows"])
    return Deal(_between(1, arith.ceil_div(sizes["rows"], rows), sizes["rows"]), rows, panels)


def varying_rows(form: Form) -> str | None:
    """The one dimension of the rows whose size varies, if no window slides along it."""
    dims = [dim for dim, size in form.problem.m.items() if not isinstance(size, int)]
    return dims[0] if len(dims) == 1 and all(w.row not in dims for w in form.windows) else None


def in_even_blocks(form: Form, dim: str, deal: Deal) -> Form:
    """With a dimension that counts the blocks, and `dim` only as long as one of them."""
    rows = Tile({_BLOCK: deal.blocks}) | form.problem.m | {dim: deal.rows}
    return with_rows(form, rows, Coord({dim: index_of(_BLOCK) * deal.rows + index_of(dim)}))

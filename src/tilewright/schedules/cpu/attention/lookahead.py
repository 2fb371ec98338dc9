"""What a thread will need next, which its products prefetch while they multiply."""

from __future__ import annotations

from tilewright.ir import values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Index
from tilewright.ir.rewrite import substitute
from tilewright.schedules.cpu.attention.blocks import Coming
from tilewright.schedules.cpu.attention.strips import STRIP, StripScoring
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View
from tilewright.tiles.nest import TILE_NUMBER, Nest, origin_of, step_of

_QUERY, _LEFT = "first_query", "blocks_left"


def next_tile(tiles: Nest, stride: Index = 1) -> Coord:
    """The origin of the one that a thread is most likely to take after the current one."""
    step = tiles.counts.unravel(values.minimum(TILE_NUMBER + stride, tiles.counts.elements - 1))
    steps = {step_of(counter): x for counter, x in step.items()}
    return Coord(
        (dim, substitute(x, steps) * tiles.extents[dim]) for dim, x in tiles.positions.items()
    )


class Lookahead:
    """For strips inside a loop over `key_blocks`. The next block of queries starts `there`."""

    def __init__(self, scoring: StripScoring, key_blocks: Nest, there: Coord) -> None:
        self._views, self._block, self._there = scoring.views, scoring.block, there
        self._strips = scoring.columns // scoring.config.width
        self._here = Coord((dim, origin_of(dim)) for dim in there) | {"i": origin_of(_QUERY)}
        left = key_blocks.counts["j"] - 1 - step_of("j")
        self.key_blocks = key_blocks.placing(**{_LEFT: left, _QUERY: origin_of("i")})

    def rows(self, view: View, dim: str, is_next: bool = True) -> Coming:
        """Of the next block of queries or of this one. The last keys' products fetch the first."""
        queries = min(typical(self._views.rows["i"]), self._block.extent("i"))
        blocks = -(-typical(self._views.keys) // self._block.extent("j"))
        number = origin_of(_LEFT) * self._strips + origin_of(STRIP)
        block, corner = (
            Tile({"i": queries, dim: view.sizes[dim]}),
            self._there if is_next else self._here,
        )
        return Coming(view, block, corner, number, blocks * self._strips)

    def keys(self, view: View, dim: str = "") -> Coming:
        """Of the next block of keys, along `dim`; or with no `dim`, of its scores."""
        extent, is_last = self._block["j"], origin_of(_LEFT) < 1
        moves = {origin_of(dim): x for dim, x in self._there.items()} | {step_of("j"): 0}
        there = self._there | {"j": substitute(self.key_blocks.positions["j"], moves) * extent}
        here = self._here | {"j": origin_of("j") + extent}
        corner = Coord((x, values.select(is_last, there[x], here[x])) for x in there)
        block = Tile({"j": extent, dim: view.sizes[dim]}) if dim else self._block
        return Coming(view, block, corner, origin_of(STRIP), self._strips)

    def own_keys(self, view: View, dim: str) -> Coming:
        """Of this block of keys, in a view that has only them and `dim`."""
        block = Tile({"j": self._block["j"], dim: view.sizes[dim]})
        return Coming(view, block, Coord(j=origin_of("j")), origin_of(STRIP), self._strips)

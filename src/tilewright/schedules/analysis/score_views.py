"""Attention's arrays as views over the dimensions that its tile programs share.

    b0, b1, ...   the batch                  i   queries          d   the size of q and k
    h             key heads                  j   keys             e   the size of v
    g             the heads that share one

Where the heads are `packed`, `i` counts through each query's `g` too, so that a few queries still
fill a product's rows, and their keys are read once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Function, Index
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F32, F64, S32
from tilewright.problems.arithmetic import draws
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.score_function import Indices, broadcast_positions, evaluator, view_at
from tilewright.problems.scores import Scores
from tilewright.problems.stored import Stored
from tilewright.tensor.layout import Layout
from tilewright.tensor.loaded import clamped, index_in
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.nest import origin_of

LOG2_E = 1 / math.log(2)


class ScoreViews:
    def __init__(self, scores: Scores, packed: bool = False) -> None:
        self.scores, self.type = scores, scores.q.type
        self.real = F64 if self.type is F64 else F32
        *batch, heads, queries, self.keys = scores.shape
        key_heads = scores.k.shape[-3]
        sharing = Tile(g=arith.plain(heads // key_heads)) if heads != key_heads else Tile()
        self.batch = Tile((f"b{n}", size) for n, size in enumerate(batch) if size != 1)
        self.key_heads = self.batch | {"h": key_heads}
        self._rows = (Tile(query=queries) if queries != 1 else Tile()) | sharing if packed else None
        self.heads = self.key_heads if packed else self.key_heads | sharing
        self.rows = self.heads | {"i": self._rows.elements if self._rows else queries}
        self._parts = self.key_heads | sharing | (self._rows or {"i": queries}) | {"j": self.keys}

        def at(dim: str) -> Index:
            return index_of(dim) if dim in self._parts else 0

        self._batch_axes = [at(f"b{n}") for n in range(len(batch))]
        head, query = at("h") * sharing.elements + at("g"), at("query") + at("i")
        self._axes = [*self._batch_axes, head, query, at("j")]

    def _fused(self, view: View) -> View:
        return view.fuse("i", self._rows) if self._rows else view

    def _with_size(self, tensor: Stored, positions: Sequence[Index], dim: str | None) -> View:
        size = Tile({dim: tensor.shape[-1]}) if dim else Tile()
        return self._fused(view_at(tensor, [*positions, *map(index_of, size)], self._parts | size))

    def of_queries(self, tensor: Stored, dim: str | None = None) -> View:
        """For an array shaped as `q` is, with its last axis as `dim`, or with no such axis."""
        return self._with_size(tensor, self._axes[:-1], dim)

    def of_keys(self, tensor: Stored, dim: str, hiding: bool = False) -> View:
        """For one shaped as `k` is. If `hiding`, it is zero past the key lengths."""
        batch = zip(self._batch_axes[::-1], tensor.shape[-4::-1], strict=False)
        positions = [x if size != 1 else 0 for x, size in batch][::-1]
        view = self._with_size(tensor, [*positions, index_of("h"), index_of("j")], dim)
        is_cut = hiding and self.scores.key_lengths
        return view.where("length", index_of("j"), self.length) if is_cut else view

    def of_scores(self, tensor: Stored) -> View:
        """For one that broadcasts against the scores."""
        return self._fused(view_at(tensor, broadcast_positions(tensor, self._axes), self._parts))

    def of_results(self, tensor: Stored, size: Index) -> View:
        """For one that broadcasts against the result, whose last axis has this size."""
        positions = broadcast_positions(tensor, [*self._axes[:-1], index_of("e")])
        return self._fused(view_at(tensor, positions, self._parts | {"e": size}))

    @cached_property
    def length(self) -> Index:
        """The keys of the current tile's sequence, of which a tile has only one."""
        if (lengths := self.scores.key_lengths) is None:
            return self.keys
        view = view_at(lengths, broadcast_positions(lengths, self._batch_axes), self._parts)
        loaded = substitute(index_in(view), {index_of(b): origin_of(b) for b in self.batch})
        return clamped(loaded, 0, self.keys)

    @cached_property
    def visible(self) -> View:
        """The scores as a view with no memory, masked wherever the band or a length hides one."""
        layout = Layout.dense(self.real, self._parts.without(self.heads))
        view = View.of("scores", self.scores.q.pointer, layout)
        (before, after, from_end), queries = self.scores.band, self.scores.shape[-2]
        key = index_of("j")
        behind = self._axes[-2] + (self.length - queries if from_end else 0) - key
        if self.scores.key_lengths:
            view = view.where("length", key, self.length)
        if after is not None:
            reach = queries + self.keys if before is None else before + 1
            view = view.where("band", behind + after, reach + after)
        elif before is not None:
            view = view.where("band", before - behind, before + queries + self.keys)
        return self._fused(view)

    @cached_property
    def indices(self) -> Indices:
        assert self.scores.function
        return Indices(self.scores.function, self.scores.shape, self._axes, self._parts)

    def lookups(self) -> dict[int, View]:
        """What the score function reads, by each lookup's position in its formula."""
        function = self.scores.function
        return {n: self._fused(self.indices.view(n)) for n in function.lookups} if function else {}

    @property
    def scale(self) -> Expr:
        usual = values.constant(int(self.scores.q.shape[-1]) ** -0.5, self.real)
        return usual if self.scores.scale is None else convert(self.scores.scale, self.real)

    def function_of(self, score: Expr, loaded: Callable[[int], Expr]) -> Callable[[int], Expr]:
        """See `score_function.evaluator`."""
        return evaluator(self.indices, score, loaded, self.visible.indexing.over_dims, self.real)

    def exp(self, x: Expr, factor: Expr | float = 1.0) -> Expr:
        """`exp(x * factor)`, for an `x` that is not far above zero."""
        if self.real is F64:
            return values.unary(Function.EXP, x * factor)
        return values.unary(Function.EXP2, x * (factor * LOG2_E))

    def dropout_keys(self) -> tuple[Expr, Expr]:
        """Two words for each row of the scores, from which its draws follow."""
        assert self.scores.dropout
        seed, shape = self.scores.dropout.seed, self.scores.shape
        first, second = (values.cast(index_in(view_at(seed, [n], Tile())), S32) for n in (0, 1))
        row = sum(x * arith.product(shape[n + 1 : -1]) for n, x in enumerate(self._axes[:-1]))
        return draws.row_keys(self.visible.indexing.over_dims(arith.as_index(row)), first, second)

    def is_kept(self, keys: Sequence[Expr]) -> Expr:
        """Whether dropout leaves a weight. Any tiling draws the same for it."""
        assert self.scores.dropout
        least = values.cast(convert(self.scores.dropout.probability, F32) * 2.0**draws.BITS, S32)
        return draws.draw(index_of("j"), keys) >= least

    @property
    def kept_gain(self) -> Expr:
        """What makes up for the weights that were dropped."""
        assert self.scores.dropout
        kept = 1 - convert(self.scores.dropout.probability, self.real)
        return values.select(kept > 0, 1 / kept, 0)

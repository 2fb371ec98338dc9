"""The launch that stores a scatter's elements into a tensor which holds the rest already.

Its rows are the axes that the two tensors share, and it goes along the others in order. Where that
leaves too few rows, one indexed axis is divided among owners, and each skips what is not its own.
"""

from __future__ import annotations

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import Scatter, computed, position
from tilewright.graph.partition.launches import Launch, Placement, stored_type
from tilewright.graph.partition.sweeps import Sweeps, rows
from tilewright.graph.partition.terms import Load, Point, Store, Walk, to_store
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.rewrite import loaded_indices
from tilewright.problems.arithmetic.numbers import convert


def scatter_launch(store: Store, node: Scatter, home: Placement, busy_rows: int) -> Launch:
    """So many `busy_rows` keep the whole machine at work."""
    dims, (_, source, *lookups) = Dims(), node.inputs
    at = Point(tuple(map(dims.new, source.shape)), tuple(dims), is_whole=False)
    walk = Walk(store, source, dims)
    indices = [*map(walk.binder(lookups, at), node.indices)]
    bounds = [pair for pair in zip(indices, node.shape, strict=True) if loaded_indices(pair[0])]
    own = {leaf for x in node.indices for leaf in x.free}
    walk.outer = dims.used_by(x for axis, x in enumerate(at.indices) if position(axis) in own)
    if len(walk.outer) < len(dims):
        index, size = max(bounds, key=lambda pair: typical(pair[1]))
        owners = min(typical(size), busy_rows // typical(dims.elements(walk.outer)))
        if owners > 1 or not walk.outer:
            owner, share = dims.new(max(owners, 2)), arith.ceil_div(size, max(owners, 2))
            bounds.append((index - owner * share, share))
            walk.outer = dims.used_by([owner, *walk.outer])
    place = Load(home.buffer, stored_type(node.type), home.offset(indices), (*bounds,))
    term = walk.term(source, at._replace(bounds=place.bounds))
    if node.adds:
        term = convert(walk.loaded(place), computed(node.type)) + term
    step = Sweeps(walk, [(place, to_store(term, node.type))], is_ordered=True).rows()
    return Launch(rows, (step,), (*walk.arrays.given,), (home.buffer,), (node,))

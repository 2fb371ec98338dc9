"""Matmuls of one input with constant matrices, such as Q, K and V, as a single wider one.

Each may add a constant row and then multiply by a number. One that does not adds zeros or
multiplies by one, so that a single epilogue serves them all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import Map, Matmul, NarrowMatmul, Node, Product, View, computed, operand
from tilewright.graph.ops import maps, views
from tilewright.graph.partition.chains import Chain
from tilewright.ir import values
from tilewright.ir.expr import Binary, Const, Op

_MOST = 4  # so that one kernel joins their matrices
_GRAIN = 16  # columns, so that each one's part is aligned


class Sibling(NamedTuple):
    """The end of its chain is `(product + bias) * factor`, whose rows may have several axes."""

    chain: Chain
    bias: Node | None
    factor: float


def _constant_row(x: Node, constants: Container[Node]) -> Node | None:
    """The one that a matrix repeats, if that is all that it does."""
    dims = Dims()
    source, indices = dims.source_of(x, axes := [*map(dims.new, x.shape)])
    is_row = source in constants and indices[-1:] == (axes[1],) and source.elements == x.shape[1]
    return views.reshape(source, (1, x.shape[1])) if is_row else None


def _as_sibling(chain: Chain, constants: Container[Node]) -> Sibling | None:
    product, *rest = chain.members
    if not isinstance(product, Matmul | NarrowMatmul) or product.rank != 2 or product in constants:
        return None
    is_fixed = all(x in constants for x in product.inputs[1:]) and not product.zero_points
    if not is_fixed or product.shape[1] % _GRAIN != 0 or product.type.is_integer:
        return None
    bias, factor = None, 1.0
    for node in rest:
        if isinstance(node, Map) and node.type is product.type and factor == 1:
            own = {operand(n, x.type): x for n, x in enumerate(node.inputs)}
            match node.term:
                case Binary(Op.ADD, a, b) if node is rest[0] and {a, b} == own.keys():
                    other = next((x for x in node.inputs if x is not product), product)
                    if not (bias := _constant_row(other, constants)):
                        return None
                case Binary(Op.MUL, a, Const(number)) | Binary(Op.MUL, Const(number), a) if {
                    a
                } == own.keys():
                    factor = number
                case _:
                    return None
        elif not (
            isinstance(node, View) and node.is_reshape and node.shape[-1] == product.shape[1]
        ):
            return None
    return Sibling(chain, bias, factor)


def groups_of(chains: Iterable[Chain], constants: Container[Node]) -> list[list[Sibling]]:
    """The chains are in the graph's order."""
    found = defaultdict[object, list[Sibling]](list)
    for sibling in filter(None, (_as_sibling(x, constants) for x in chains)):
        product = sibling.chain.product
        assert isinstance(product, Product)
        a, *others = product.inputs
        kind = [(x.shape[0], x.type) for x in others]
        if isinstance(product, NarrowMatmul):
            kind.append((product.parameters, product.group_size, product.nibble))  # type: ignore[arg-type]
        found[a, product.reduced_precision, product.largest_weight, *kind].append(sibling)
    groups = (each[n : n + _MOST] for each in found.values() for n in range(0, len(each), _MOST))
    return [group for group in groups if group[1:]]


def merged(group: Sequence[Sibling], given: Callable[[Node], Node]) -> Node:
    """Their ends side by side, as a function of what is `given` for each node that they read."""
    products = [x.chain.product for x in group]
    first, wide = products[0], computed(products[0].type)

    def filled(number: float, like: Node) -> Node:
        return maps.mapped(lambda: values.constant(number, wide), shape=(1, like.shape[1]))

    columns = zip(*(x.inputs[1:] for x in products), strict=True)
    matrices = [views.join([*map(given, parts)], 1) for parts in columns]
    shape = (first.shape[0], matrices[0].shape[1])
    whole: Node = replace(first, shape=shape, inputs=(given(first.inputs[0]), *matrices))
    pairs = [*zip(group, products, strict=True)]
    if any(x.bias for x in group):
        rows = [maps.retyped(given(x.bias), wide) if x.bias else filled(-0.0, p) for x, p in pairs]
        whole = maps.mapped(lambda y, b: y + b, whole, views.join(rows, 1), type=first.type)
    if any(x.factor != 1 for x in group):
        factors = views.join([filled(x.factor, p) for x, p in pairs], 1)
        whole = maps.mapped(lambda y, by: y * by, whole, factors, type=first.type)
    return whole

"""A product stores a map of its result too, where both are needed, as an activation and its input
are in training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.graph.partition.launches import Array, Buffer, Launch, Role
from tilewright.ir import arith
from tilewright.ir.rewrite import substitute
from tilewright.problems import convolution
from tilewright.problems.matmul import matmul
from tilewright.problems.rows import Rows
from tilewright.problems.stored import Stored, pointer_to
from tilewright.problems.twins import with_twin
from tilewright.tensor.tile import index_of
from tilewright.tiles.twins import Twin, stored_value

_PRODUCTS = matmul, convolution.forward, convolution.transposed


def _joined(product: Launch, follower: Launch) -> Launch | None:
    """If the follower maps all of the product's buffer to another that is laid out alike."""
    step = follower.arguments[0]
    if product.make not in _PRODUCTS or product.is_constant:
        return None
    if not (isinstance(step, Rows) and len(step.dims) == len(step.loads) == len(step.stores) == 1):
        return None
    ((dim, size),), ((value, source),), ((target, term),) = step.dims, step.loads, step.stores
    output: Stored = product.arguments[2].output
    buffers = {x.pointer: x.buffer for x in follower.arrays}
    if not (
        (buffers[source.pointer],) == product.written
        and all(x[1:] == (output.type, index_of(dim), ()) for x in (source, target))
        and step.outer == step.sizes
        and term.free == {value}
        and size == arith.product(output.shape)
        and arith.plain(size * output.type.bytes) == product.written[0].size_bytes
        and buffers[target.pointer].alignment_bytes % output.pointer.multiple == 0
    ):
        return None
    pointer = pointer_to("twin", output.pointer.multiple)
    twin = Twin(output.pointer, pointer, substitute(term, {value: stored_value(output.type)}))
    return replace(
        product,
        make=with_twin,
        arguments=(*product.arguments, product.make, twin),
        arrays=(*product.arrays, Array(pointer, buffers[target.pointer], 0)),
        written=product.written + follower.written,
        nodes=product.nodes + follower.nodes,
    )


def twinned(launches: Sequence[Launch]) -> list[Launch]:
    kept: list[Launch] = []
    places: dict[Buffer, int] = {}  # of the launches that wrote them
    for launch in launches:
        place, written = places.get(launch.arrays[0].buffer), launch.written[0]
        is_new = written.role in (Role.TEMPORARY, Role.RESULT) and written not in places
        if place is not None and is_new and (both := _joined(kept[place], launch)):
            kept[place], places[written] = both, place
        else:
            places |= dict.fromkeys(launch.written, len(kept))
            kept.append(launch)
    return kept

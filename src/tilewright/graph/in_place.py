"""Storing a launch's result over a temporary that it is the last to read.

    y = relu(conv(h) + x)       y takes the place of x, if nothing later reads x

That is safe where each element is read only by the subgroup that then stores to its address. Every
schedule of a product promises this for an epilogue's operand that lies as the result does, since a
caller's `out` may be such an operand. Any kind of launch that is not named here stores elsewhere.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tilewright.graph.memory import lifetimes
from tilewright.graph.partition.launches import Array, Buffer, Launch, Role, strides_in
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Var
from tilewright.ir.rewrite import split_linear, substitute
from tilewright.ir.types import Kind
from tilewright.problems import convolution
from tilewright.problems.chained import chained_matmuls, joint_products
from tilewright.problems.matmul import matmul
from tilewright.problems.result import Result
from tilewright.problems.rows import Elements, Rows, Sweep
from tilewright.problems.tallied import with_tally
from tilewright.tensor.tile import index_of


def taken_places(launches: Sequence[Launch]) -> dict[Buffer, Buffer]:
    """For each temporary that is stored over an earlier one, the first to have had that place."""
    lives = lifetimes([[x.buffer for x in launch.arrays] for launch in launches])
    taken: dict[Buffer, Buffer] = {}
    for step, launch in enumerate(launches):
        if launch.is_beside:  # those before it may still be reading
            continue
        own = [x for x in launch.arrays if x.buffer.role is Role.TEMPORARY]
        # A second pointer could read other elements, or read them after the store.
        reads, writes = Counter(x.buffer for x in own), Counter(launch.written)
        ending = (x for x in own if lives[x.buffer][1] == step and not writes[x.buffer])
        spent = [x for x in ending if reads[x.buffer] == 1]
        for new in (x for x in own if lives[x.buffer][0] == step and writes[x.buffer] == 1):
            if old := next((x for x in spent if _may_overwrite(launch, x, new)), None):
                taken[new.buffer] = taken.get(old.buffer, old.buffer)
                spent.remove(old)
    return taken


def _may_overwrite(launch: Launch, old: Array, new: Array) -> bool:
    if (old.offset_bytes, old.buffer.size_bytes) != (new.offset_bytes, new.buffer.size_bytes):
        return False
    if isinstance(step := launch.arguments[0], Rows):
        return _rows_may_overwrite(step, old.pointer, new.pointer)
    results = (x for x in _results(launch) if x.output.pointer is new.pointer)
    return any(
        y.pointer is old.pointer and y.lies_as(x.output) for x in results for y in x.operands
    )


def _results(launch: Launch) -> Sequence[Result]:
    """A twin's are not among them, as its second store reads the operands again."""
    if launch.make in (matmul, convolution.forward, convolution.transposed, with_tally):
        return [launch.arguments[2]]
    if launch.make is joint_products:
        return [launch.arguments[2][2]]
    return [launch.arguments[2], launch.arguments[4]] if launch.make is chained_matmuls else []


def _rows_may_overwrite(step: Rows, old: Var, new: Var) -> bool:
    """Earlier sweeps may read the row too, as a norm's do: one lane has an element in them all."""
    sweeps = step.sweeps
    stores = [(n, x) for n, sweep in enumerate(sweeps) for x in sweep.stores if x[0].pointer is new]
    if step.is_ordered or len(stores) != 1:
        return False
    ((number, (target, term)),) = stores
    # Integers may also be read as indices, which are not among the loads.
    if target.type.kind is not Kind.FLOAT or not _is_dense(step, sweeps[number], target):
        return False
    loads = [(value, x) for value, x in step.loads if x.pointer is old]
    return bool(loads) and all(
        (n < number or (n == number and value in term.free))
        and source._replace(pointer=new) == _in_sweep(step, target, sweeps[number], sweeps[n])
        for value, source in loads
        for n in _readers(sweeps, value)
    )


def _readers(sweeps: Sequence[Sweep], value: Var) -> Iterator[int]:
    for number, sweep in enumerate(sweeps):
        if any(value in term.free for term in sweep.terms):
            yield number


def _is_dense(step: Rows, sweep: Sweep, target: Elements) -> bool:
    """Whether the sweep's turns in all the rows store to a run of elements, once to each."""
    sizes, strides = step.outer | step.sizes.only(sweep.dims), []
    for dim in sizes:
        if (linear := split_linear(target.offset, index_of(dim))) is None:
            return False
        strides.append(linear[0])
    order = sorted(range(len(strides)), key=lambda axis: -typical(strides[axis]))
    dense = strides_in(order, (*sizes.values(),))
    return not target.bounds and strides == [*map(arith.plain, dense)]


def _in_sweep(step: Rows, place: Elements, own: Sweep, other: Sweep) -> Elements | None:
    """The same elements in the other sweep's dimensions, if it has the same loops."""
    if [step.sizes[dim] for dim in own.dims] != [step.sizes[dim] for dim in other.dims]:
        return None
    names = dict(zip(map(index_of, own.dims), map(index_of, other.dims), strict=True))
    return place._replace(offset=substitute(place.offset, names))

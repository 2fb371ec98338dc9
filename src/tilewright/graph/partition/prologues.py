"""The maps before a narrow product that it applies itself, as it reads its first operand.

That suits a function of one stored tensor and of a few small ones, such as an activation after a
norm, or the gate of a squeeze-and-excitation block. The product must meet each element only a few
times: it is pointwise, or it stages its windows as a halo.
"""

from __future__ import annotations

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import Convolution, Map, Matmul, Node, Product, View
from tilewright.graph.partition.launches import Arrays, Placement
from tilewright.graph.partition.terms import Point, Store, Walk, has_sum, to_store
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Index
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import BF16, F16
from tilewright.problems import convolution
from tilewright.problems.factors import Factor, Function
from tilewright.problems.geometry import PaddingMode
from tilewright.problems.result import epilogue_input

_FEWEST_ROWS, _MOST_COLUMNS = 1024, 1024  # each tile of columns computes the operand again
_FEWEST_POSITIONS = 8192  # so that a halo's tiles fill a GPU
_FEWEST_USES = 16  # of each element of a small tensor
_MOST_OPERANDS = 3


def _has_halo(product: Convolution) -> bool:
    """Whether it is dense, and its windows overlap as those of a box that is staged once do."""
    geometry, positions = product.geometry, product.typical_elements // typical(product.shape[1])
    is_plain = all(x.stride == 1 and x.mode is PaddingMode.ZEROS for x in geometry.slides)
    has_taps = arith.product(product.inputs[1].shape[2:]) != 1
    return is_plain and has_taps and geometry.groups == 1 and positions >= _FEWEST_POSITIONS


def _is_narrow(product: Product) -> bool:
    a, b = product.inputs[:2]
    if isinstance(product, Convolution):
        is_usual = product.geometry.is_pointwise(b.shape[2:]) or _has_halo(product)
        if not (product.problem is convolution.forward and is_usual):
            return False
    elif not (isinstance(product, Matmul) and product.rank == 2):
        return False
    columns = typical(product.shape[1])
    is_tall = product.typical_elements >= _FEWEST_ROWS * columns
    return is_tall and columns <= _MOST_COLUMNS and a.type in (BF16, F16)


def _sources(store: Store, node: Node, elements: int) -> set[Node] | None:
    """The large tensors that it is a map of. None if something has to be stored on the way."""
    if node.typical_elements * _FEWEST_USES <= elements:
        return None if has_sum(node, store) else set()
    if node in store.placed or store.must_store(node, node):
        return {node}
    is_simple = node.is_plain if isinstance(node, View) else isinstance(node, Map)
    if not is_simple or (isinstance(node, Map) and (node.reads_positions or store.is_shared(node))):
        return None
    found = [_sources(store, x, elements) for x in node.inputs]
    return None if None in found else {source for each in found for source in each or ()}


def computed_factor(store: Store, product: Product, arrays: Arrays) -> Factor | None:
    """The product's first factor, if it is to compute that."""
    a, dims = product.inputs[0], Dims()
    if not _is_narrow(product):
        return None
    axes = tuple(map(dims.new, a.shape))
    last, _ = dims.source_of(a, axes, store.placed)
    sources = _sources(store, a, a.typical_elements) or ()
    if len(sources) != 1 or last in sources or any(x.type is not a.type for x in sources):
        return None
    walk = Walk(store, a, dims, product)
    term, tensors = walk.computed(a, Point(axes, tuple(dims))), []
    for load, value in walk.loads.items():
        if not (linear := dims.strides_of(dims.tightened(load.offset), axes)):
            return None
        strides, start = linear
        shape: list[Index] = [n if s != 0 else 1 for n, s in zip(a.shape, strides, strict=True)]
        tensors.append(((*shape,), load.type, Placement(load.buffer, (*strides,), start), value))
    tensors.sort(key=lambda x: x[0] != a.shape)
    (whole, type_, at, _), *others = tensors
    is_alone = whole == a.shape and type_ is a.type and all(x[0] != a.shape for x in others)
    if not is_alone or at.strides[1] != 1 or len(others) > _MOST_OPERANDS:
        return None
    values, *operands = (
        arrays.tensor(f"inputs_{number}", type_, shape, at)
        for number, (shape, type_, at, _) in enumerate(tensors)
    )
    renamed = {x[3]: epilogue_input(number, x[1]) for number, x in enumerate(tensors)}
    return Factor(
        values, function=Function(substitute(to_store(term, a.type), renamed), (*operands,))
    )

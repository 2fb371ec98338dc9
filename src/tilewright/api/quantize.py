"""`tw.quantize`, which runs the same graph as `weights=` does."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from tilewright.api import options
from tilewright.api.dispatch import usable
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import Kind, Type
from tilewright.runtime.arguments import framework_for
from tilewright.runtime.arrays import Array, Shape, dense_strides
from tilewright.runtime.composites import Quantized
from tilewright.runtime.launching import Place

if TYPE_CHECKING:
    from tilewright.graph.dequantised import Codes
    from tilewright.runtime.graph_runners import GraphRunner

_REMEMBERED_SHAPES = 64


@lru_cache(_REMEMBERED_SHAPES)
def _compiled(
    place: Place, shape: Shape, strides: Shape, type_: Type, dtype: str, group_size: int | None
) -> tuple[GraphRunner, Codes]:
    from tilewright.graph.nodes import Input
    from tilewright.graph.quantizing import quantized
    from tilewright.runtime.graph_runners import Given, GraphRunner, Wanted, compile_runners

    codes = quantized(w := Input(shape, type_, ()), dtype, group_size)
    order = (1, 0) if strides[0] < strides[1] and place.framework.has_strides else (0, 1)
    results = [Wanted(x, dense_strides([*map(int, x.shape)], order)) for x in codes[:3] if x]
    runner = GraphRunner([Given(w, strides, is_aligned=False)], results, (), place)
    compile_runners([runner], 1)
    return runner, codes


def quantize(w: Array, dtype: str, *, group_size: int | None = None) -> Quantized:
    """Rounds the weights of a matmul to 8 or 4 bits, for `tw.Matmul`.

    Args:
        w: `(K, N)`, of any float type with 16 bits or more. The result's arrays are of its kind,
            on its device.
        dtype: `"int8"` and `"float8"` (e4m3) are symmetric, with a float32 scale for each column.
            `"int4"` has a scale and a uint8 zero point for each group, and two codes in each byte
            if `K` is even.
        group_size: So many consecutive k share a scale; the last group may be short. By default it
            is 128 for `"int4"`, and otherwise all of `K`.
    """
    from tilewright.graph.quantizing import checked_format

    dtype = checked_format("dtype", dtype)
    size = None if group_size is None else options.integer("group_size", group_size, 1)
    array = usable({"w": w})["w"]
    facts = (framework := framework_for(array, "w")).facts(array, "w")
    if facts.type.kind is not Kind.FLOAT or facts.type.bits < 16 or facts.device is None:
        raise ArgumentTypeError(
            f"w must hold floats of 16 bits or more, not {facts.type.numpy_name}"
        )
    if len(facts.shape) != 2 or facts.is_empty:
        raise ArgumentError(f"w must have shape (K, N) and not be empty, but it is {facts.shape}")
    if min(facts.strides) < 0:
        facts = framework.facts(array := framework.copy(array), "w")
    assert facts.device
    place = Place(framework, facts.device)
    with BUILD_LOCK:
        runner, codes = _compiled(place, facts.shape, facts.strides, facts.type, dtype, size)
        constants = runner.plan.constants([facts.address], None)
    sized, deliver = runner.sized(()), framework.deliverer(place.device) or (lambda x: x)
    assert sized
    made = runner.run(sized, [facts.address], [x.address for x in constants])
    values, scale, zero_point = (*map(deliver, made), 0)[:3]
    has_groups = codes.group_size > 1 or size
    packed_axis = -2 if codes.nibble else None
    return Quantized(
        values, scale, zero_point, codes.group_size if has_groups else None, packed_axis
    )

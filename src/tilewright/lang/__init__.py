"""The kernel language: declare views, cut them into tiles, and load, multiply, reduce and store.

    @lang.kernel
    def add(x, y, out):
        (i,) = lang.dims(i=x.shape[0])
        for tile in lang.tiles(i):
            lang.store(out[i][tile], lang.load(x[i][tile]) + lang.load(y[i][tile]))

The planner supplies the masks, the offsets and the instructions, for whichever target is used.
"""

from tilewright.lang.indices import Index, dims
from tilewright.lang.kernels import Kernel, kernel
from tilewright.lang.loops import pipeline, tiles
from tilewright.lang.values import Accumulator, load, multiply, reduce, store
from tilewright.lang.views import Array, Tile, View

__all__ = [
    "Accumulator",
    "Array",
    "Index",
    "Kernel",
    "Tile",
    "View",
    "dims",
    "kernel",
    "load",
    "multiply",
    "pipeline",
    "reduce",
    "store",
    "tiles",
]

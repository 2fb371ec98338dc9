"""Arrays, and the views that indexing them gives."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.api import options
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, KernelError
from tilewright.ir import expr
from tilewright.ir.estimate import typical
from tilewright.lang.gathers import Gather, index_from
from tilewright.lang.indices import Index, IndexLike, as_index, dims, merged
from tilewright.lang.record import RECORDING, Loop, Window, recording
from tilewright.problems.dimensions import anonymous
from tilewright.problems.reorder import named_layout
from tilewright.problems.stored import Stored, pointer_to
from tilewright.report import pictures
from tilewright.report.advice import PLAN_NAMES
from tilewright.runtime.arrays import (
    ALIGNMENT_BYTES,
    Placeholder,
    dense_strides,
    element_type,
    name_of_dtype,
)
from tilewright.runtime.composites import Tensor
from tilewright.tensor.tile import Coord


def _shown(size: expr.Index) -> Any:
    return size if isinstance(size, int) else Index(size)


class Tile:
    """One turn of a loop over `tiles`, or of a `pipeline` over dimensions. `view[tile]` is that
    tile of the view."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop


class Array:
    """An array's shape, type and layout. A kernel's function gets one for each array argument.

    Index it with one expression of dimensions for each axis, as in `x[i, 2 * p + r]`, to get a
    `View`. One made by hand has no memory: it draws its layout in a notebook, and can stand for
    an argument of a kernel in `tw.explain`.

    Args:
        shape: In logical order.
        dtype: Any framework's type, or its NumPy name.
        layout: A tag such as `"nhwc"`, `"ba"` or `"aB8b"`; row-major by default.
    """

    _fill: float | None = None

    def __init__(
        self, shape: Sequence[int], dtype: Any = "float32", layout: str | None = None
    ) -> None:
        sizes = options.shape("shape", options.frozen(shape))
        type_ = element_type(name_of_dtype(dtype, "dtype"), "the array")
        with BUILD_LOCK:
            pointer = pointer_to("array", ALIGNMENT_BYTES)
            if layout is None:
                self._stored = Stored.strided("array", pointer, type_, sizes, dense_strides(sizes))
                self._stand_in: Any = Placeholder(sizes, type_.numpy_name)
            else:
                laid = named_layout(options.text("layout", layout), type_, sizes)
                self._stored = Stored.laid_out("array", pointer, laid, sizes)
                buffer = Placeholder((int(laid.tile.elements),), type_.numpy_name)
                self._stand_in = Tensor(buffer, layout, sizes)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints, or an `Index` for an axis that is `dynamic`."""
        return tuple(map(_shown, self._stored.shape))

    @property
    def dtype(self) -> str:
        """The NumPy name of its type."""
        return self._stored.type.numpy_name

    def padded(self, fill: float = 0) -> Array:
        """The same array, which views may leave: outside it loads give `fill`, and stores nothing.

        Without this, a view that may leave its array is an error, and a loaded index that does
        leave it is reported.
        """
        if not isinstance(fill, int | float | np.integer | np.floating | np.bool_):
            raise KernelError(f"fill must be a Python number, not {fill!r}")
        padded = copy.copy(self)
        padded._fill = fill.item() if isinstance(fill, np.generic) else fill
        return padded

    def __getitem__(self, where: IndexLike | int | tuple[IndexLike | int, ...]) -> View:
        given = where if isinstance(where, tuple) else (where,)
        name, shape = self._stored.name, self._stored.shape
        if any(isinstance(x, Tile) for x in given):
            raise KernelError(f"index {name} with dimensions first, as in {name}[m, n][tile]")
        if len(given) != len(shape):
            raise KernelError(f"{name} has {len(shape)} axes, but {len(given)} indices were given")
        indices = [as_index(x) for x in given]
        dimensions = merged(d for index in indices for d in index._dimensions).values()
        positions = tuple(index._value for index in indices)
        window = Window(self._stored, positions, tuple(dimensions), self._fill)
        with BUILD_LOCK:
            if any(index._sources for index in indices):
                window = Gather.of(window, indices)
            if self._fill is None and all(record.checks_bounds for record in RECORDING):
                _check_bounds(window, indices)
        return View(window)

    def __repr__(self) -> str:
        strides = (":".join(str(step) for _, step in axis.blocks) for axis in self._stored.axes)
        return f"{self._stored.name}: {self.dtype} {self.shape}, strides ({', '.join(strides)})"

    def _repr_html_(self) -> str:
        whole = self[dims(**dict(zip(anonymous(len(self.shape)), self.shape, strict=True)))]
        return whole._picture(repr(self))


def argument(stored: Stored) -> Array:
    array = Array.__new__(Array)
    array._stored = stored
    return array


def _check_bounds(window: Window, indices: Sequence[Index]) -> None:
    name, shape = window.array.name, window.array.shape
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if index._part and (own := index._dimensions[0].parts[index._part]) != size:
            raise KernelError(
                f"axis {axis} of {name} has {size} elements, but {index} counts {own}; "
                f"to use a part of the axis, write {index} + 0"
            )
    for mask in window.view.indexing.masks if window.sizes.elements != 0 else ():
        axis = int(mask.name.removeprefix("axis_"))
        if indices[axis]._sources:  # checked when the kernel runs
            continue
        raise KernelError(
            f"{indices[axis]} may be out of bounds for axis {axis} of {name}, which has "
            f"{shape[axis]} elements; to read zeros there, index {name}.padded()"
        )


class View(IndexLike):
    """An array as a function of dimensions, made by indexing an `Array`.

    `view[tile]` is the part of it that one turn of `tiles` works on. A view is constant along any
    dimension that it lacks. In a notebook it draws the offset of each element.

    A view of integers can index another array, as in `embedding[ids[i], d]`. An index that is out
    of range reads zero, stores nothing, and is reported as a `tw.LoadedIndexError`.
    """

    def __init__(self, window: Window, loops: tuple[Loop, ...] = ()) -> None:
        self._window, self._loops = window, loops

    @property
    def sizes(self) -> dict[str, Any]:
        """The whole size of each dimension, by name."""
        return {name: _shown(size) for name, size in self._window.sizes.items()}

    def offset(self, **point: int) -> int | None:
        """Where an element lies in the array's memory, in elements; None if it is padding."""
        sizes = self._window.sizes
        if set(point) != set(sizes):
            raise ArgumentError(f"{self._window} needs a position for each of {', '.join(sizes)}")
        with BUILD_LOCK:
            at = Coord(
                (d, options.integer(d, x, 0, typical(sizes[d]) - 1)) for d, x in point.items()
            )
            view = self._window.view
            return int(view.offset(at)) if view.test(at) else None

    def demand(self, plan: str) -> View:
        """The same view, for which any other plan is an error that says what this one lacked.

        Args:
            plan: `"tma"` (Hopper), `"async"` (`cp.async`), `"2d"` (Xe's 2D block messages) or
                `"block"` (whole vectors on a CPU, block messages on Xe).
        """
        return View(
            replace(self._window, demand=options.choice("plan", plan, tuple(PLAN_NAMES))),
            self._loops,
        )

    def __getitem__(self, tile: Tile) -> View:
        if not isinstance(tile, Tile):
            raise KernelError(f"a view takes a tile from lang.tiles, not {tile!r}")
        for dim, size in tile._loop.sizes.only(self._window.sizes).items():
            if self._window.sizes[dim] != size:
                raise KernelError(f"{self} has another size along {dim} than the loop's {size}")
        return View(self._window, (*self._loops, tile._loop))

    def _as_index(self) -> Index:
        if self._loops or not self._window.array.type.is_integer:
            raise KernelError(
                f"a view is not a value: read {self._window} with lang.load. To be an index, "
                "it must hold integers, and not be cut by a tile"
            )
        with BUILD_LOCK:
            return index_from(self._window)

    def _uncut(self) -> list[str]:
        if any(loop not in recording().open_loops for loop in self._loops):
            raise KernelError(f"this tile of {self._window} is used after its loop has ended")
        return [d for d in self._window.sizes if all(d not in loop.sizes for loop in self._loops)]

    def __repr__(self) -> str:
        return f"{self._window} over {self._window.sizes}"

    def _picture(self, caption: str) -> str:
        with BUILD_LOCK:
            return pictures.offsets(self._window.view, caption)

    def _repr_html_(self) -> str:
        return self._picture(repr(self))


def checked_view(view: object) -> View:
    if isinstance(view, Array):
        raise KernelError(f"index {view._stored.name} with dimensions, to make a view of it")
    if not isinstance(view, View):
        raise KernelError(f"expected a view, not {type(view).__name__}")
    return view


def tile_of(view: object) -> Window:
    """The window of a view whose every dimension is cut by a loop that is running."""
    checked = checked_view(view)
    if uncut := checked._uncut():
        raise KernelError(
            f"{checked._window} is not a tile yet: cut {', '.join(uncut)} "
            "with [tile] or lang.pipeline"
        )
    return checked._window

"""Random kernels, as source text that runs both as a kernel and on a NumPy model of the language.

In the model every loop has one turn, and a value is a float64 array with an axis for each
dimension. The data are small whole numbers, so the order of a sum does not matter.
"""

import random
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

import tilewright as tw
from tests.lang.support import BF16, aligned
from tilewright import lang

_NAMES = (
    "m",
    "n",
    "k",
    "g",
    "i",
    "j",
    "row",
    "split",
    "band",
    "tile",
    "step",
    "c",
    "own",
    "copies",
    "lane",
)
_SIZES = (1, 2, 3, 7, 8, 16, 16, 24, 32, 33, 40, 64, 72, 136)
_TYPES = (BF16, BF16, BF16, np.float16, np.float32, np.float32, np.float64, np.int8)
_MOST_DIMS = 7
_START = {"sum": "0", "max": "-1e4", "min": "1e4"}


class Program:
    def __init__(self, seed, largest=136, pins=0.1):
        self._chance = chance = random.Random(seed)
        self._data, self._largest = np.random.default_rng(seed), largest
        self._pins = pins
        self._unused = chance.sample(_NAMES, _MOST_DIMS)
        self.dtype = chance.choice(_TYPES)
        self._tf32 = self.dtype is np.float32 and chance.random() < 0.4
        self.sizes, self.arrays, self.written, self.dynamic = {}, {}, [], {}
        self._varying, self._lines, self._loops, self._known = [], [], [], []
        self._products, self._is_tidy = chance.choice([0, 1, 1, 2, 2, 2, 3]), chance.random() < 0.5
        self._batch = [self._dim(chance.choice([1, 2, 3]))] if chance.random() < 0.3 else []
        self._write([*self._batch, self._dim(), self._dim()])
        sizes = (
            f"{dim}=like_{dim}.shape[0]" if dim in self._varying else f"{dim}={size}"
            for dim, size in self.sizes.items()
        )
        head = f"def program({', '.join(self.arrays)}):"
        dims = f"    {', '.join(self.sizes)} = lang.dims({', '.join(sizes)})"
        self.source = "\n".join([head, dims, *self._lines])

    def _maybe(self, share):
        return self._chance.random() < share

    def _dim(self, size=None):
        dim = self._unused.pop()
        sizes = [n for n in _SIZES if n <= self._largest and not (self._is_tidy and n % 8)]
        is_late = len(self.sizes) > 3
        self.sizes[dim] = size or self._chance.choice(sizes[: len(sizes) - 3 * is_late])
        if self._maybe(0.12):
            self._varying.append(dim)
            self.arrays[f"like_{dim}"] = np.zeros(self.sizes[dim], np.float32)
            self.dynamic[f"like_{dim}"] = (0,)
        return dim

    def _say(self, line):
        self._lines.append("    " * (len(self._loops) + 1) + line)

    def _named(self, text, dims=None):
        self._say(f"{(name := f'v{len(self._lines)}')} = {text}")
        if dims is not None:
            self._known.append((name, set(dims)))
        return name

    @contextmanager
    def _loop(self, kind, dims):
        pins = "".join(
            f", {d}={self._chance.choice([32, 64])}" for d in dims[-2:] if self._maybe(self._pins)
        )
        if self._maybe(self._pins):
            choices = ["warps=4", "warps=8"] if kind == "tiles" else ["stages=2", "stages=3"]
            pins += f", {self._chance.choice(choices)}"
        self._say(f"for t{len(self._loops)} in lang.{kind}({', '.join(dims)}{pins}):")
        self._loops.append(dims)
        known = len(self._known)
        yield
        self._loops.pop()
        del self._known[known:]

    def _view(self, dims, dtype, is_written=False, fill=0):
        """Of a new array, whose axes lie in any order."""
        chance, name = self._chance, f"x{len(self.arrays)}"
        dims, is_odd = chance.sample(dims, len(dims)), not self._is_tidy and self._maybe(0.3)
        shape, indices, padded = [self.sizes[dim] for dim in dims], list(dims), ""
        if dims and dims[0] not in self._varying and not is_written and self._maybe(0.2):
            forms = [
                f"{shape[0] - 1} - {dims[0]}",
                f"{dims[0]} // 2",
                f"{dims[0]} - 1",
                f"{dims[0]} + 8",
            ]
            indices[0], padded = chance.choice(forms), f".padded({fill})"
        whole = [n + is_odd for n in shape[:-1]] + [n * (1 + is_odd) for n in shape[-1:]]
        items = [0, 1] if dtype is bool else [77] if is_written else [-2, -1, 1, 2]
        array = aligned(self._data.choice(items, whole), dtype)
        self.arrays[name] = array[..., :: 1 + is_odd][tuple(map(slice, shape))] if dims else array
        self.written += [name] * is_written
        if axes := tuple(axis for axis, dim in enumerate(dims) if dim in self._varying):
            self.dynamic[name] = axes
        cuts = "".join(f"[t{depth}]" for depth in range(len(self._loops)))
        return f"{name}{padded}[{', '.join(indices) or '()'}]{cuts}"

    def _some(self, dims):
        return [dim for dim in dims if self._maybe(0.6)] or dims[-1:]

    def _load(self, dims):
        dtype = self.dtype if self._maybe(0.7) else np.float32
        if self._maybe(0.15):  # infinite past the end
            return self._named(f"2 / lang.load({self._view(dims, dtype, fill=1)})", dims)
        return self._named(
            f"lang.load({self._view(dims, dtype, fill=self._chance.choice([0, 3]))})", dims
        )

    def _value(self, dims, depth):
        """The name of a value that has just these dimensions."""
        own = [dim for dim in dims if dim not in self._batch]
        if self._products and len(own) == 2 and self._unused and self._maybe(0.85 if depth else 0):
            value = self._product(dims, own, depth)
        elif (known := [name for name, has in self._known if has == set(dims)]) and self._maybe(
            0.4
        ):
            value = self._chance.choice(known)
        elif depth and len(self._unused) > self._products and self._maybe(0.15):
            value = self._reduction(dims, depth)
        else:
            value = self._load(dims)
        while depth and self._maybe(0.4):
            value = self._named(self._changed(value, dims, depth - 1), dims)
        return value

    def _changed(self, value, dims, depth):
        chance = self._chance
        match chance.randrange(7):
            case 0:
                return f"tw.where(lang.load({self._view(self._some(dims), bool)}), {value}, 1)"
            case 1:
                return f"tw.where({chance.choice(dims)} <= {chance.choice(dims)} + 2, {value}, -1)"
            case 2:
                return f"tw.maximum({value}, {self._value(self._some(dims), depth)})"
            case 3:
                return f"{value} * {self._load(self._some(dims))}"
            case 4:
                return f"tw.clip({value}, -9, 9)"
        return f"{value} + {self._value(self._some(dims), depth)}"

    def _accumulator(self, dims, start):
        return self._named(f"lang.Accumulator(({', '.join(dims)},), {start})")

    def _reduction(self, dims, depth):
        is_open = {dim for loop in self._loops for dim in loop}
        ended = [dim for dim in self.sizes if dim not in is_open]
        dim = self._chance.choice(ended) if ended and self._maybe(0.5) else self._dim()
        op = self._chance.choice(list(_START))
        total = self._accumulator(dims, _START[op])
        with self._loop("pipeline", [dim]):
            self._gather(total, self._value([*self._some(dims), dim], depth - 1), dim, op)
        return self._named(f"{total} + 0", dims)

    def _gather(self, total, value, dim, op):
        part = f"lang.reduce({value}, {dim}, op='{op}')"
        both = f"{total} + {part}" if op == "sum" else f"tw.{op}imum({total}, {part})"
        self._say(f"{total}[...] = {both}")

    def _operand(self, dims, dtype, depth):
        if dtype is np.int8 or self._maybe(0.4 if self._products and depth else 0.7):
            return self._view(dims, dtype), None
        value = self._value(dims, depth)
        return f"tw.clip({value}, -99, 99)", (value, dims)  # which every type holds exactly

    def _product(self, dims, own, depth):
        self._products -= 1
        summed = [self._dim()]
        if len(self._unused) > self._products and self._maybe(0.12):
            summed.insert(0, self._dim(self._chance.choice([1, 2, 3])))
        sums = self._accumulator(dims, self._load(self._some(dims)) if self._maybe(0.2) else 0)
        rows = [dim for dim in dims if dim != own[1]]
        side = self._accumulator(rows, 0) if self._maybe(0.25) else None
        with self._loop("pipeline", summed):
            for _ in range(1 + self._maybe(0.15)):
                dtype = self.dtype if self._maybe(0.9) else self._chance.choice(_TYPES)
                batch = [dim for dim in dims if dim not in own]
                sides = ([*batch[: self._maybe(0.7)], dim, *summed] for dim in own)
                pair = [self._operand(each, dtype, depth - 1) for each in sides]
                if side and pair[0][1]:
                    self._gather(side, pair[0][1][0], ", ".join(summed), "sum")
                if pair[0][1] and self._maybe(0.2):
                    self._store(pair[0][1][0], [dim for loop in self._loops for dim in loop])
                if self._maybe(0.15):
                    self._say(f"{sums}[...] = tw.maximum({sums}, -1e6)")
                a, b = (text for text, _ in self._chance.sample(pair, 2))
                precision = "tf32" if self._tf32 and self._maybe(0.9) else None
                self._say(f"lang.multiply({sums}, {a}, {b}, precision={precision!r})")
        return self._named(f"{sums} + {side or 0}", dims)

    def _store(self, value, dims):
        if np.prod([self.sizes[dim] for dim in dims]) < 50_000:
            dtype = self._chance.choice([np.float32, np.float32, BF16, np.int32])
            self._say(f"lang.store({self._view(dims, dtype, True)}, {value})")

    def _write(self, dims):
        with self._loop("tiles", dims):
            value = self._value(dims, 3)
            if not (only_reduces := self._maybe(0.1)):
                self._store(value, dims)
            if self._maybe(0.2):
                self._store(self._value(dims, 2), dims)
            if only_reduces or self._maybe(0.15) or not self.written:
                over, op = self._some(dims), self._chance.choice(list(_START))
                total = f"lang.reduce({value}, {', '.join(over)}, op='{op}')"
                self._store(total, [dim for dim in dims if dim not in over])

    def _function(self, **names):
        exec(self.source, names)
        return names["program"]

    def kernel(self):
        function = self._function(lang=lang, tw=tw)
        return lang.kernel(writes=self.written, dynamic=self.dynamic)(function)

    def expected(self):
        """The written arrays, by name."""
        arrays = {name: _Array(x.astype(np.float64)) for name, x in self.arrays.items()}
        functions = {name: getattr(np, name) for name in ("where", "clip", "maximum", "minimum")}
        self._function(lang=_MODEL, tw=SimpleNamespace(**functions))(**arrays)
        return {name: arrays[name].data for name in self.written}


class _Array:
    def __init__(self, data, fill=0, at=None):
        self.data, self.shape, self._fill, self.at = data, data.shape, fill, at

    def padded(self, fill):
        return _Array(self.data, fill)

    def __getitem__(self, at):
        return self if at is None else _Array(self.data, self._fill, np.index_exp[at])

    def load(self):
        pairs = list(zip(self.at, self.shape, strict=True))
        outside = sum((i < 0) | (i >= n) for i, n in pairs)
        return np.where(outside, self._fill, self.data[tuple(i % n for i, n in pairs)])


class _Dim(np.ndarray):
    axis = None


def _dims(**sizes):
    dims = [x.view(_Dim) for x in np.ix_(*map(range, sizes.values()))]
    for axis, dim in enumerate(dims):
        dim.axis = axis
    return dims


def _store(view, value):
    view.data[view.at] = value if view.at else value.item()


def _multiply(sums, a, b, precision=None):
    a, b = (x.load() if isinstance(x, _Array) else np.asarray(x) for x in (a, b))
    axes = list(range(sums.ndim))
    kept = [axis for axis in axes if sums.shape[axis] > 1]
    product = np.einsum(a, axes, b, axes, kept, optimize=True)
    sums += np.expand_dims(product, [axis for axis in axes if axis not in kept])


_MODEL = SimpleNamespace(
    dims=_dims,
    tiles=lambda *_, **pins: [None],
    pipeline=lambda *_, **pins: [None],
    Accumulator=lambda dims, start: np.asarray(0.0 * sum(dims) + start),
    load=_Array.load,
    store=_store,
    reduce=lambda x, *dims, op: getattr(np, op)(x, tuple(d.axis for d in dims), keepdims=True),
    multiply=_multiply,
)

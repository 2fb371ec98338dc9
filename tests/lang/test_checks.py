"""What lies outside a kernel's text: shared memory, captured values, and Python's own variables."""

import collections
import functools
import itertools
import types

import numpy as np
import pytest

import tilewright as tw
from examples.matmul import matmul
from tests.api.support import every_device, on, to_numpy
from tests.lang.kernels import softmax, transpose
from tests.lang.support import assert_close, normal, unwritten, wide
from tilewright import lang
from tilewright.runtime import arguments

OFFSET = 1.0


@lang.kernel
def apply(x, function, y):
    (i,) = lang.dims(i=x.shape[0])
    for tile in lang.tiles(i):
        lang.store(y[i][tile], function(lang.load(x[i][tile])))


def double(x):
    return x * 2


@every_device
def test_arguments_are_read_as_they_were_before_the_call(device):
    x = normal(70, 70)
    square, turned, line = (on(device, each) for each in (x.copy(), x.copy(), x.ravel().copy()))
    for _ in range(2):  # the second call of each finds its entry
        matmul(square, square, square)
        transpose(turned, turned)
        apply(line[:-1], double, line[1:])
    assert_close(to_numpy(square), np.linalg.matrix_power(*wide(x), 4))
    np.testing.assert_array_equal(to_numpy(turned), x)
    np.testing.assert_array_equal(to_numpy(line)[2:], 4 * x.ravel()[:-2])


def test_work_in_place_or_between_other_elements_copies_nothing(monkeypatch):
    monkeypatch.delattr(arguments, "copied")
    x = normal(80)
    want = np.repeat(2 * x[::2], 2) * np.tile([1, 2], 40)
    apply(x, double, x)
    apply(x[::2], double, x[1::2])
    np.testing.assert_array_equal(x, want)


def test_written_arrays_may_interleave_but_not_overlap():
    x, both = normal(3, 20), unwritten(3, 21)
    with pytest.raises(tw.ArgumentError, match="y and top are both written, but they overlap"):
        softmax(x, both[:, :20], both[:, 19])
    assert np.isnan(both).all()
    softmax(x, both[:, :20], both[:, 20])
    np.testing.assert_array_equal(both[:, 20], x.max(1))


def test_torch_compile_sees_overlaps_and_captures():
    torch = pytest.importorskip("torch")
    gain = 2.0

    @lang.kernel
    def turn(x, y):
        i, j = lang.dims(i=x.shape[0], j=x.shape[1])
        for tile in lang.tiles(i, j):
            lang.store(y[j, i][tile], gain * lang.load(x[i, j][tile]))

    def model(x):
        x = x + 1
        turn(x, x)
        return x

    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), torch.randn(40, 40)
    for gain in (2.0, 5.0):
        torch.testing.assert_close(compiled(x), gain * (x + 1).T)


@lang.kernel
def scatter(places, sizes, y):
    p, r = lang.dims(p=sizes[0], r=sizes[1])
    for tile in lang.tiles(p, r):
        for place in places(p, r):
            lang.store(y.padded()[place][tile], 1)


@pytest.mark.parametrize(
    ("places", "stored"),
    [
        (lambda p, r: [(3 * p + r, 0)], 12),
        (lambda p, r: [(3 * p + 4 * r, 0)], 12),
        (lambda p, r: [(p + r, p - r + 2)], 12),
        (lambda p, r: [((3 * p + r) // 5, (3 * p + r) % 5)], 12),
        (lambda p, r: [(p, 2 * r), (p, 2 * r + 1)], 24),
        (lambda p, r: [(6 * p + r, 1), (6 * p + r + 3, 1)], 24),
        (lambda p, r: [(p + r - 5, 0)], 1),  # all that coincide are outside
        (lambda p, r: [(2 * p + r, 0)], None),
        (lambda p, r: [(p // 2, r)], None),
        (lambda p, r: [(p % 3, r)], None),
        (lambda p, r: [(p, r), (p + 1, r)], None),
    ],
)
def test_an_element_is_stored_at_most_once(places, stored):
    y = np.zeros((30, 8), np.float32)
    if stored:
        scatter(places, (4, 3), y)
    else:
        with pytest.raises(tw.KernelError, match=r"stored twice|the same element"):
            scatter(places, (4, 3), y)
    assert y.sum() == (stored or 0)


def test_a_large_view_is_settled_without_listing_its_elements():
    def places(p, r):
        return [((2**15 * p + r) // 1000, (2**15 * p + r) % 1000)]

    y = lang.Array((2**20, 1000))
    assert "store y" in str(tw.explain(scatter, places, (2**14, 2**15), y))


def shifted(x):
    return x + OFFSET


class Shifter:
    offset = 1.0

    def shift(self, x):
        return x + self.offset


def changing_functions(monkeypatch):
    """Each adds 1 at first, and 2 after its change."""
    box, items, table = types.SimpleNamespace(offset=1.0), [1.0], {"inner": [1]}
    array, shifter, step = np.ones(1), Shifter(), 1
    bound, counter = functools.partial(lambda x, by: x + by, by=1), itertools.count(1)

    def with_default(x, by=1):
        return x + by

    def rebind():
        nonlocal step
        step = 2

    def replace_helper():
        monkeypatch.setitem(globals(), "shifted", lambda x: x + 2)

    return {
        "global": (shifted, lambda: monkeypatch.setitem(globals(), "OFFSET", 2.0)),
        "helper": (lambda x: shifted(+x), replace_helper),
        "closure": (lambda x: x + step, rebind),
        "attribute": (lambda x: x + box.offset, lambda: setattr(box, "offset", 2.0)),
        "list": (lambda x: x + sum(items), lambda: items.append(1.0)),
        "nested": (lambda x: x + table["inner"][0], lambda: table["inner"].insert(0, 2)),
        "array": (lambda x: x + array[0], lambda: array.fill(2)),
        "method": (
            lambda x: shifter.shift(+x),
            lambda: monkeypatch.setattr(Shifter, "offset", 2.0),
        ),
        "default": (with_default, lambda: setattr(with_default, "__defaults__", (2,))),
        "partial": (lambda x: bound(+x), lambda: bound.keywords.update(by=2)),
        "iterator": (lambda x: x + int(repr(counter)[6:-1]), lambda: next(counter)),
    }


@pytest.mark.parametrize("kind", changing_functions(None))
def test_a_change_outside_the_arguments_is_seen(kind, monkeypatch):
    function, change = changing_functions(monkeypatch)[kind]
    x, y = normal(6), unwritten(6)
    for _ in range(2):
        apply(x, function, y)
    np.testing.assert_array_equal(y, x + 1)
    change()
    apply(x, function, y)
    np.testing.assert_array_equal(y, x + 2)


def test_a_function_whose_captures_are_plain_is_not_run_again(capsys):
    sizes, box = collections.namedtuple("Sizes", "gain")(3), types.SimpleNamespace(offset=1.0)

    def function(x):
        print("traced")
        return tw.relu(shifted(x)) * sum(sizes) + box.offset

    x, y = normal(6), unwritten(6)
    apply(x, function, y)
    assert "traced" in capsys.readouterr().out
    apply(x, function, y)
    assert not capsys.readouterr().out


def running_maximum(parts, total, j):
    best = total
    for part in parts:
        best = tw.maximum(best, lang.reduce(lang.load(part), j, op="max"))
        total += best


def counting(parts, total, j):
    count = 0
    for part in parts:
        total += lang.reduce(lang.load(part), j)
        count += 1
    total /= count


def enumerating(parts, total, j):
    for turn, part in enumerate(parts):
        total += lang.reduce(lang.load(part), j) * (turn < 3)


def keeping_the_first(parts, total, j):
    first = None
    for part in parts:
        own = lang.reduce(lang.load(part), j)
        first = own if first is None else first
        total += own - first


def counting_in_an_object(parts, total, j):
    state = types.SimpleNamespace(turns=[])
    for part in parts:
        state.turns.append(part)
    total += len(state.turns)


@lang.kernel
def rows(x, body, y):
    i, j = lang.dims(i=x.shape[0], j=x.shape[1])
    for tile in lang.tiles(i):
        total = lang.Accumulator(tile)
        body(lang.pipeline(x[i, j][tile]), total, j)
        lang.store(y[i][tile], total)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (running_maximum, "best"),
        (counting, "count"),
        (enumerating, "turn"),
        (keeping_the_first, "first"),
        (counting_in_an_object, "state"),
    ],
)
def test_a_variable_that_is_carried_between_turns_is_refused(body, name):
    y = unwritten(2)
    with pytest.raises(tw.KernelError, match=f": {name} is changed by one turn"):
        rows(normal(2, 300), body, y)
    assert np.isnan(y).all()


@pytest.mark.parametrize("carries", [False, True])
def test_a_name_may_pass_from_an_array_to_its_parts(carries):
    @lang.kernel
    def row_sums(x, y):
        i, j = lang.dims(i=x.shape[0], j=x.shape[1])
        x, weight = x[i, j], 1
        for tile in lang.tiles(i):
            total = lang.Accumulator(tile)
            for x in lang.pipeline(x[tile]):  # noqa: B020
                x = lang.load(x)
                total += lang.reduce(x * weight, j)
                weight += carries
            lang.store(y[i][tile], total)

    x, y = normal(2, 300), unwritten(2)
    if carries:
        with pytest.raises(tw.KernelError, match="weight is changed by one turn"):
            row_sums(x, y)
    else:
        row_sums(x, y)
        assert_close(y, wide(x)[0].sum(1))

"""Spec items B1 to B5 and B9: kernels written with the builder, run by the interpreter."""

import operator
from dataclasses import replace

import numpy as np
import pytest

from tests.spec.planning import XE_1D, multiple
from tilewright.bench.arrays import numpy_dtype
from tilewright.builder import access
from tilewright.builder.fragment import allocate, filled, reduce, reorder, zeros
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import Odometer, nest
from tilewright.builder.pipeline import pipeline
from tilewright.errors import KernelError
from tilewright.ir import values
from tilewright.ir.expr import size_symbol, variable
from tilewright.ir.kernel import Program
from tilewright.ir.stmt import Action, Alloc, Send, Set
from tilewright.ir.types import BF16, F32, S8, S32, Space, pointer_type
from tilewright.ir.walk import statements_of
from tilewright.passes.pipeline import lower_program
from tilewright.passes.remove_dead_code import remove_dead_code
from tilewright.plan.access import plan_access
from tilewright.plan.copy import Feed
from tilewright.targets.interpreter.target import InterpreterTarget
from tilewright.tensor.fragment import LANE, SLOT, SUBGROUP, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

ACROSS = FragmentLayout.of(("n", 16, LANE), ("m", 16, SLOT))
DOWN = FragmentLayout.of(("m", 16, LANE), ("n", 16, SLOT))
NUMBERS = np.arange(256).reshape(16, 16)


class Rig:
    """A builder of one group, and the arrays that its views are of."""

    def __init__(self, consumers=1):
        self.k, self._arrays = Builder("test", XE_1D, 1, consumers), {}

    def view(self, contents, dims="mn", type_=F32):
        """The view, and the array behind it."""
        raw = np.zeros(contents.size * type_.bytes + 64, np.uint8)
        array = np.ndarray(
            contents.shape, numpy_dtype(type_.numpy_name), raw, -raw.ctypes.data % 64
        )
        array[...] = contents
        name = "pqrs"[len(self._arrays)]
        pointer = variable(name, pointer_type(Space.GLOBAL), multiple=64)
        self._arrays[pointer] = array
        layout = Layout.dense(type_, Tile(zip(dims, array.shape, strict=True)))
        return View.of(name, pointer, layout), array

    def log(self, count):
        """A function that appends an index to an array, and that array."""
        k, (view, array) = self.k, self.view(np.full(count, -1), "i", S32)
        end = k.mutable("end", 0, 0, count)

        def append(index):
            value = filled(k, "entry", FragmentLayout(), values.cast(index, S32))
            access.store(k, view.tile({}, {"i": end}), value)
            k.assign(end, end + 1)

        return append, array

    def run(self, kernel=None):
        program = Program(tuple(self._arrays), (kernel or self.k.finish(),))
        extents = [(0, array.nbytes) for array in self._arrays.values()]
        code = InterpreterTarget(XE_1D).load(lower_program(program, XE_1D), extents)
        code([array.ctypes.data for array in self._arrays.values()])
        return code.counts

    def statements(self, kind):
        return [stmt for stmt in statements_of(self.k.finish().body) if isinstance(stmt, kind)]


def test_b1_scopes_nest():
    rig = Rig()
    k, (append, log) = rig.k, rig.log(8)
    x = k.mutable("x", 6, 1, 100)
    with k.while_(x > 1):
        half = k.let("half", x // 2)
        with k.when(values.equal(x % 2, 0)):
            k.assign(x, half)
        with k.otherwise(), k.loop("i", 2):
            k.assign(x, x + 2)
            k.assign(x, values.select(values.equal(x, 7), 4, x))
        append(x)
    rig.run()
    assert list(log[:4]) == [3, 4, 2, 1]


def test_b1_assignments_are_type_checked():
    k = Rig().k
    with pytest.raises(KernelError, match="cannot assign f32"):
        k.assign(k.mutable("count", 0), values.constant(1, F32))
    with pytest.raises(KernelError, match="must come straight after a when"):
        k.otherwise()


def test_b1_assigning_one_mutable_to_another_copies_its_value():
    rig = Rig()
    k, (append, log) = rig.k, rig.log(2)
    first, second = k.mutable("first", 1, 0, 9), k.mutable("second", 2, 0, 9)
    k.assign(second, first)
    k.assign(first, 7)
    append(first)
    append(second)
    rig.run()
    assert list(log) == [7, 1]


def test_b1_the_result_can_be_replaced_after_a_pass():
    rig = Rig()
    view, array = rig.view(NUMBERS)
    zeros(rig.k, "unused", ACROSS, F32)
    access.store(rig.k, view, zeros(rig.k, "nothing", ACROSS, F32))
    kernel = rig.k.finish()
    cleaned = remove_dead_code(kernel)
    assert len(cleaned.body) < len(kernel.body)
    rig.run(cleaned)
    assert not array.any()


def test_b2_names_are_made_unique():
    k = Rig().k
    names = [k.registers(name, F32, 1).name for name in ("x", "x", "x_1", "x 1", "x_1_1")]
    assert len(set(names)) == len(names)


def test_b2_a_buffer_can_be_looked_up_and_made_on_demand():
    rig = Rig()
    k = rig.k
    with k.loop("i", 2):
        first = k.named_buffer("scratch", lambda: k.registers("scratch", F32, 1))
    assert k.named_buffer("scratch", lambda: k.registers("scratch", F32, 1)) is first
    assert rig.statements(Alloc) == [Alloc(first)] == [k.finish().body[0]]


@pytest.mark.parametrize("type_", [S8, BF16, F32], ids=str)
def test_b2_load_targets_are_whole_registers(type_):
    rig = Rig()
    loaded = access.load(rig.k, rig.view(NUMBERS[:3], type_=type_)[0])
    assert loaded.slots[0].buffer.bytes % 64 == 0
    assert rig.k.registers("three", type_, 3).bytes == -(-3 * 16 * type_.bytes // 64) * 64


def test_b3_a_tile_goes_straight_from_one_view_to_another():
    rig = Rig()
    (source, _), (target, array) = rig.view(NUMBERS), rig.view(np.zeros((16, 16)))
    access.store(rig.k, target, access.load(rig.k, source))
    rig.run()
    assert (array == NUMBERS).all()


def test_b3_masked_loads_give_the_fill_and_masked_stores_do_nothing():
    rig = Rig()
    (source, _), (target, array) = rig.view(NUMBERS[:3, :5]), rig.view(np.zeros((4, 7)))
    source, tile = replace(source, fill=values.constant(-np.inf, F32)), ACROSS.tile
    access.store(rig.k, target.tile(tile), access.load(rig.k, source.tile(tile), ACROSS))
    rig.run()
    assert (array == np.pad(NUMBERS[:3, :5] * 1.0, ((0, 1), (0, 2)), constant_values=-np.inf)).all()


def test_b3_a_prefetch_has_no_buffer():
    rig = Rig()
    access.prefetch(rig.k, rig.view(NUMBERS)[0])
    assert {(send.action, send.slots) for send in rig.statements(Send)} == {(Action.PREFETCH, ())}
    assert not rig.statements(Alloc)


def test_b3_a_store_insists_on_its_plans_layout():
    rig = Rig()
    k = rig.k
    plan = plan_access(access.request(k, Action.STORE, rig.view(NUMBERS)[0], ACROSS), k.caps)
    for wrong in (zeros(k, "transposed", DOWN, F32), zeros(k, "integers", ACROSS, S32)):
        with pytest.raises(KernelError, match="the store needs f32 in"):
            access.store_planned(k, plan, wrong)


def test_b3_part_of_a_plan_can_be_emitted_alone():
    rig = Rig()
    k, (source, _), (target, array) = rig.k, rig.view(NUMBERS), rig.view(NUMBERS * 0)
    plan = plan_access(access.request(k, Action.LOAD, source, DOWN), k.caps)
    loading, region = access.Loading(k, plan), Region(Tile(m=16, n=4), Coord(n=8))
    part = loading.fragment.part(region)
    loading.need(part.slots.values())
    assert len(rig.statements(Send)) == len(plan.messages) // 4
    access.store(k, target.sub(region), part)
    rig.run()
    assert (array == NUMBERS * (np.arange(16) // 4 == 2)).all()


@pytest.mark.parametrize("divisor", [1, 16])
def test_b3_a_view_needs_no_facts_but_uses_those_that_there_are(divisor):
    n = size_symbol("n")
    k = Builder("test", XE_1D, 1, known=multiple(n, divisor) or None)
    pointer = variable("p", pointer_type(Space.GLOBAL), multiple=64)
    access.load(k, View.of("p", pointer, Layout.dense(F32, Tile(n=n))).tile(Tile(n=16)))
    assert k.finish().requirements == multiple(n, divisor)


def test_b4_a_reorder_changes_the_order_and_the_type():
    rig = Rig()
    k, (source, _), (target, array) = rig.k, rig.view(NUMBERS), rig.view(NUMBERS * 0, "mn", S32)
    transposed = reorder(
        k, access.load(k, source, ACROSS), DOWN, allocate(k, "transposed", DOWN, S32)
    )
    access.store(k, target, transposed)
    rig.run()
    assert (array == NUMBERS).all()


def test_b4_a_reorder_between_subgroups_is_staged():
    rig = Rig(consumers=2)
    k, (source, _), (target, array) = rig.k, rig.view(NUMBERS), rig.view(NUMBERS * 0)
    rows = FragmentLayout.of(("n", 16, LANE), ("m", 8, SLOT), ("m", 2, SUBGROUP))
    columns = rows.renamed({"m": "n", "n": "m"})
    loaded = access.load(k, source, rows)
    with pytest.raises(KernelError, match="exchange"):
        reorder(k, loaded, columns)
    access.store(k, target, access.exchange(k, loaded, columns))
    rig.run()
    assert (array == NUMBERS).all()


def test_b4_equal_layouts_are_free_unless_a_destination_is_given():
    rig = Rig()
    source = zeros(rig.k, "source", ACROSS, F32)
    assert reorder(rig.k, source, ACROSS) is source
    target = allocate(rig.k, "target", ACROSS, F32)
    assert reorder(rig.k, source, ACROSS, target) is target
    copies = {stmt.slot: stmt.value for stmt in rig.statements(Set)[16:]}
    assert copies == {target.slots[i]: source.slots[i] for i in range(16)}


@pytest.mark.parametrize("layout", [ACROSS, DOWN], ids=["within lanes", "across lanes"])
def test_b4_a_fragment_sums_over_chosen_dimensions(layout):
    rig = Rig()
    k, (source, _), (target, array) = rig.k, rig.view(NUMBERS), rig.view(np.zeros(16), "n")
    access.store(k, target, reduce(k, access.load(k, source, layout), ["m"], operator.add))
    rig.run()
    assert (array == NUMBERS.sum(0)).all()


def test_b5_a_nest_runs_its_last_dimension_fastest():
    rig = Rig()
    append, log = rig.log(6)
    with nest(rig.k, Tile(i=2, one=1, j=3)) as at:
        append(10 * at["i"] + at["j"])
    rig.run()
    assert list(log) == [0, 1, 2, 10, 11, 12]


def test_b5_a_flat_loop_counts_like_an_odometer_from_any_start():
    rig = Rig()
    append, log = rig.log(5)
    odometer = Odometer(rig.k, Tile(i=2, j=2, k=3), Coord(j=1, k=1))
    with rig.k.loop("step", 5):
        append(100 * odometer.position["i"] + 10 * odometer.position["j"] + odometer.position["k"])
        odometer.advance()
    rig.run()
    assert list(log) == [11, 12, 100, 101, 102]


def test_b9_a_prefetch_runs_ahead_of_the_load_of_the_same_tile():
    rig = Rig()
    k, (source, _), (target, array) = rig.k, rig.view(NUMBERS), rig.view(NUMBERS * 0)
    append, log = rig.log(8)

    def feeds(at):
        append(at["m"])
        return [Feed(source.tile(Tile(m=4), {"m": 4 * at["m"]}))]

    with pipeline(k, Tile(m=4), feeds, depth=3) as (at, (tile,)):
        access.store(k, target.tile(Tile(m=4), {"m": 4 * at["m"]}), access.load(k, tile))
    rig.run()
    assert list(log) == [0, 1, 2, 0, 3, 1, 2, 3]
    assert Action.PREFETCH in {send.action for send in rig.statements(Send)}
    assert (array == NUMBERS).all()

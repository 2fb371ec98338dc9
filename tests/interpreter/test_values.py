"""Expressions, variables, control flow and the host program."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.interpreter.machines import (
    GROUP,
    HOPPER,
    XE,
    Machine,
    X,
    Y,
    aligned,
    index,
    load,
    rejected,
    staged,
    store,
)
from tilewright.ir import types as t
from tilewright.ir import values
from tilewright.ir.expr import Function, Op, size_symbol, variable
from tilewright.ir.kernel import Derived, Program, Workspace
from tilewright.ir.requirements import Requirements
from tilewright.ir.stmt import Alloc, For, If, Let, Role, Set, SetRegisterBudget, While
from tilewright.targets.interpreter.values import dtype_of

NAN, INF = math.nan, math.inf


def mapped(function, inputs, type_, uniform=False):
    """`function` of each input, computed in the lanes or one uniform value at a time."""
    machine = Machine()
    (x,) = machine.registers(type_, uniform=uniform)
    result = function(x)
    (y,) = machine.registers(result.type.scalar, uniform=uniform)
    source = aligned(np.resize(np.array(inputs).astype(dtype_of(type_)), 32))
    out = aligned(np.zeros(32, dtype_of(y.type)))
    i = variable("i", low=0, high=31) if uniform else machine.lane
    body = load([x], X, i * type_.bytes), Set(y, result), store([y], Y, i * y.type.bytes)
    machine.run([For(i, *map(index, (0, 32, 1)), body)] if uniform else body, source, out)
    return out[: len(inputs)]


def to(type_):
    return lambda x: values.cast(x, type_)


def applying(function):
    return lambda x: values.unary(function, x)


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize(
    ("function", "type_", "inputs", "expected"),
    [
        (to(t.S8), t.F32, [0.5, 1.5, -2.5, 300, -INF, NAN], [0, 2, -2, 127, -128, 0]),
        (to(t.S64), t.F64, [1e30, -1e30], [2**63 - 1, -(2**63)]),
        (to(t.U8), t.S32, [-1, 7, 256], [0, 7, 255]),
        (to(t.U32), t.INDEX, [-1, 2**40], [0, 2**32 - 1]),
        (to(t.E4M3), t.F32, [1000, -INF, 17, NAN], [448, -448, 16, NAN]),
        (to(t.E5M2), t.F32, [1e9], [57344]),
        (to(t.F16), t.F32, [1e9, 2049], [INF, 2048]),
        (to(t.BF16), t.F32, [257, 259], [256, 260]),
        (to(t.F32), t.BF16, [1.5], [1.5]),
        (lambda x: values.cast(~(x < 1.0), t.F32), t.F32, [0, 2], [0, 1]),
        (lambda x: values.bitcast(x, t.U32), t.F32, [1], [0x3F800000]),
        (lambda x: x + 1, t.S32, [2**31 - 1], [-(2**31)]),
        (lambda x: values.binary(Op.SHR, x, 1), t.S32, [-3], [-2]),
        (lambda x: x // 4 * 10 + x % 4, t.INDEX, [-1, 5], [-7, 11]),
        (lambda x: values.minimum(x * x, 10), t.INDEX, [-3, 4], [9, 10]),
        (lambda x: values.maximum(x, 0.0), t.F32, [-1, NAN], [0, NAN]),
        (lambda x: values.select(x < 0.0, 1 / x, x), t.F32, [-4, 3], [-0.25, 3]),
        (lambda x: values.fma(x, x, -1.0), t.F32, [1 + 2**-12], [2**-11 + 2**-24]),
        (applying(Function.ROUND), t.F32, [2.5, -0.6], [2, -1]),
        (applying(Function.SQRT), t.F64, [4, -1], [2, NAN]),
        (applying(Function.ERF), t.F32, [0, INF], [0, 1]),
    ],
)
def test_an_expression_has_its_stated_meaning(function, type_, inputs, expected, uniform):
    result = mapped(function, inputs, type_, uniform)
    np.testing.assert_array_equal(result, np.array(expected).astype(result.dtype))


def test_a_shuffle_reads_another_lane():
    lane = Machine().lane
    result = mapped(lambda x: values.shuffle(x, lane ^ 1), [1, 2, 3, 4], t.F32)
    assert result.tolist() == [2, 1, 4, 3]


def test_a_shared_subexpression_is_not_computed_once_for_each_path():
    def doubled_often(x):
        for _ in range(60):
            x = x + x
        return x

    assert mapped(doubled_often, [1], t.F64) == [2.0**60]


def test_loops_and_branches_run_and_are_counted():
    machine, out = Machine(), aligned([0], np.int64)
    (total,), (x,) = machine.registers(t.INDEX, uniform=True), machine.registers(t.F32)
    i = variable("i")
    branch = If(i < 5, (Set(total, total + i),), (Set(x, values.fma(x, x, x)),))
    body = [Set(total, index(0)), Set(x, values.constant(1, t.F32))]
    body += [
        For(i, *map(index, (1, 10, 3)), (branch,)),
        While(total < 30, (Set(total, total * 2),)),
    ]
    counts = machine.run([*body, store([total], X)], out)
    assert out == [40]
    assert (counts["If"], counts["Set"], counts["multiplications"]) == (3, 8, 32)


def test_a_register_must_be_written_after_its_allocation():
    machine = Machine()
    a, b = machine.registers(t.INDEX, 2)
    write, read = Set(a, index(1)), Set(b, a)
    machine.run([write, read])
    with rejected(r"subgroup 0, at `r0\[1\] <- r0\[0\]`: reads r0\[0\], which was never written"):
        machine.run([write, Alloc(a.buffer), read])


def test_a_variable_reaches_only_to_the_end_of_its_block():
    a, b = variable("a"), variable("b")
    with rejected("a is not in scope"):
        Machine().run([If(GROUP < 1, (Let(a, index(1)),)), Let(b, a)])


@pytest.mark.parametrize(("value", "cause"), [(12, "declared range"), (6, "declared multiple")])
def test_an_index_must_keep_to_what_it_declares(value, cause):
    machine, bounds = Machine(), {"low": 0, "high": 8, "multiple": 4}
    i, (slot,) = variable("i", **bounds), machine.registers(t.INDEX, uniform=True, **bounds)
    machine.run([Let(i, index(8)), Set(slot, index(value)), Set(slot, i), Let(variable("j"), slot)])
    for body in (
        [Let(i, index(value))],
        [For(i, index(0), index(value + 1), index(value), ())],
        [Set(slot, index(value)), Let(i, slot)],
    ):
        with rejected(cause):
            machine.run(body)


def test_a_loop_must_step_forward():
    with rejected("step 0 is not positive"):
        Machine().run([For(variable("i"), index(0), index(1), GROUP, ())])


def test_roles_must_be_split_first():
    with rejected("Role must be lowered"):
        Machine().run([Role(())])


def test_a_kernel_must_fit_the_machine():
    Machine().run([SetRegisterBudget(40, grows=False)])
    with rejected("does not support a budget"):
        Machine(XE).run([SetRegisterBudget(40, grows=False)])
    with rejected("does not support 33 subgroups"):
        Machine(subgroups=33).run([])
    with rejected("bytes of staging memory"):
        Machine().run([], staging_offsets={staged("s", 16).buffer: HOPPER.staging_bytes})


class TestHostProgram:
    """Group `g` of `n` puts `scale * (g // d)` in a workspace, which a second kernel copies."""

    n, d, scale = size_symbol("n"), size_symbol("d"), variable("scale", t.F32)

    def program(self):
        machine, magic = Machine(), variable("d_magic")
        (x,) = machine.registers(t.F32, uniform=True)
        quotient = values.cast(values.binary(Op.DIV_MAGIC, GROUP, magic), t.F32)
        fill = machine.kernel(
            [Set(x, quotient * self.scale), store([x], Y, 4 * GROUP)],
            (Y, self.scale, magic),
            self.n,
            derived=(Derived(magic, self.d, is_magic=True),),
            requirements=Requirements([self.d < 10]),
        )
        copy = machine.kernel([load([x], Y, 4 * GROUP), store([x], X, 4 * GROUP)], (X, Y), self.n)
        workspaces = (Workspace(Y, 4 * self.n),)
        return Program((X,), (fill, copy), (self.n, self.d), (self.scale,), workspaces)

    def run(self, program, d=3, extents=((0, 28), (0, 28))):
        out, workspace = np.zeros((2, 7), np.float32)
        executable = Machine().target.load(program, extents)
        executable([out.ctypes.data, workspace.ctypes.data], [7, d], [0.5])
        return out

    def test_sizes_scalars_and_derived_values_reach_the_kernels(self):
        assert self.run(self.program()).tolist() == [0, 0, 0, 0.5, 0.5, 0.5, 1]
        assert "workspace y: 4*n bytes" in Machine().target.source(self.program())

    def test_a_workspace_starts_unwritten(self):
        program = self.program()
        with rejected("of y, which was never written"):
            self.run(replace(program, kernels=program.kernels[1:]))

    def test_requirements_are_checked(self):
        with rejected("break the requirement d < 10"):
            self.run(self.program(), d=10)

    def test_extents_are_required(self):
        with rejected("needs 2 extents"):
            self.run(self.program(), extents=())

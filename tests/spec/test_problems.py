"""Named dimensions and tensor roles (P1-P3), and inserted axes (L14)."""

from tests.problems.evaluation import stored
from tilewright.ir.expr import TRUE
from tilewright.ir.requirements import Requirements
from tilewright.problems import convolution
from tilewright.problems.access import Access
from tilewright.problems.dimensions import Role, Spatial, anonymous, family_of, size_of
from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry, Slide
from tilewright.problems.matmul import matmul
from tilewright.problems.result import Result
from tilewright.problems.steps import views_of
from tilewright.tensor.tile import Coord, Tile, index_of


def step_of(operation, x, w, y, *arguments, bias=None):
    result = Result(stored("y", y), bias and stored("bias", bias))
    (step,) = operation(Factor(stored("x", x)), Factor(stored("w", w)), result, *arguments).steps
    return step


def test_p1_convolution_and_gemm_use_the_shared_names():
    cube = Geometry((Slide(),) * 3)
    step = step_of(convolution.forward, (2, 3, 5, 5, 5), (4, 3, 2, 2, 2), (2, 4, 4, 4, 4), cube)
    loops = [list(tile) for tile in (step.batch, step.m, step.n, step.k)]
    assert loops == [["g"], ["mb", "od", "oh", "ow"], ["oc"], ["kd", "kh", "kw", "ic"]]
    assert list(step.a.indexing.axes) == ["mb", "g", "ic", "id", "ih", "iw"]
    step = step_of(matmul, (2, 3, 4), (2, 4, 5), (2, 3, 5))
    assert list(step.batch | step.m | step.n | step.k) == ["b", "m", "n", "k"]
    assert anonymous(3) == ("a", "b", "c")
    assert len(set(anonymous(60))) == 60


def test_p1_each_name_has_one_index_variable_and_one_size_symbol():
    assert index_of("ow") is index_of("ow")
    assert size_of("ow") is size_of("ow")
    assert len({index_of("ow"), size_of("ow"), index_of("oh"), size_of("oh")}) == 4


def test_p2_families_are_told_apart():
    families = [family_of(dim) for dim in ("id", "oh", "kw", "sd", "dh", "pw")]
    assert families == list(Spatial)[:6]
    assert [family_of(dim) for dim in ("mb", "g", "ic", "oc", "k")] == [None] * 5


def test_p2_only_dilation_and_padding_may_be_zero():
    known = Requirements()
    assert all(known.proves(size_of(dim) >= 1) for dim in ("mb", "ic", "iw", "ow", "kw", "sw"))
    for dim in (*Spatial.DILATION.names(), *Spatial.PADDING.names()):
        assert (size_of(dim) >= 0) is TRUE
        assert not known.proves(size_of(dim) >= 1)


def test_p2_a_window_can_be_all_symbols():
    mb, ic, oc = map(size_of, ("mb", "ic", "oc"))
    iw, ow, kw, sw, dw, pw = (size_of(letter + "w") for letter in "ioksdp")
    geometry = Geometry((Slide(sw, dw + 1, pw),))
    step = step_of(convolution.forward, (mb, ic, iw), (oc, ic, kw), (mb, oc, ow), geometry)
    assert step.a.indexing.axes["iw"] is index_of("ow") * sw + index_of("kw") * (dw + 1) - pw
    assert [(mask.name, mask.bound) for mask in step.a.indexing.masks] == [("iw", iw)]


def test_p3_a_convolution_is_a_gemm_whose_roles_all_print():
    assert [str(role) for role in Role] == ["src", "wei", "dst", "bias", "a", "b", "c"]
    line = Geometry((Slide(),))
    conv = step_of(convolution.forward, (2, 3, 5), (4, 3, 2), (2, 4, 4), line, bias=(4, 1))
    gemm = step_of(matmul, (2, 3), (3, 4), (2, 4), bias=(4,))
    printed = [[str(view).partition("[")[0] for view in views_of(step)] for step in (conv, gemm)]
    assert printed == [["src", "wei", "bias", "dst"], ["a", "b", "bias", "c"]]


def test_l14_axes_of_size_one_are_inserted_where_the_caller_chooses():
    x = stored("x", (2, 6, 5))
    assert x.arranged([0, 1, None, None, 2]).shape == (2, 6, 1, 1, 5)
    assert x.arranged([0, 1, 2, None, None]).shape == (2, 6, 5, 1, 1)
    axes, wide = ("mb", "ic", "id", "ih", "iw"), x.arranged([0, 1, None, None, 2])
    plain = Access("src", axes, Tile(zip(axes, wide.shape, strict=True))).view(wide)
    assert plain.offset(Coord(mb=1, ic=4, iw=3)) == 30 + 20 + 3
    grouped = Access("src", axes, plain.sizes | {"g": 2, "ic": 3}, grouped="ic").view(wide)
    assert grouped.offset(Coord(mb=1, g=1, ic=1, iw=3)) == 30 + 20 + 3

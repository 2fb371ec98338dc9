"""Calls of a loaded model: sizes that vary or depend on data, arrays of each kind, and mistakes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.export.models import BAD_SIZE, OK, Built, aligned
from tests.onnx.support import assert_close, builds, checked, normal, reference, saved

# As PyTorch's exporters write a layer of attention, with its sizes read from tensors.
LAYER = """net (int64[batch, length] ids, float[batch, length] mask)
=> (float[batch, length, 32] y) {
    x = Gather(table, ids)
    outer = Shape<end = 2>(x)
    apart = Concat<axis = 0>(outer, heads)
    q0 = MatMul(x, wq)  q1 = Add(bias, q0)  q2 = Reshape(q1, apart)
    k0 = MatMul(x, wk)  k1 = Add(bias, k0)  k2 = Reshape(k1, apart)
    v0 = MatMul(x, wv)  v1 = Add(bias, v0)  v2 = Reshape(v1, apart)
    q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k = Transpose<perm = [0, 2, 3, 1]>(k2)
    v = Transpose<perm = [0, 2, 1, 3]>(v2)
    width = Shape<start = 3>(q)  real = Cast<to = 1>(width)  root = Sqrt(real)
    s0 = MatMul(q, k)  s1 = Div(s0, root)  m = Unsqueeze(mask, middle)  s = Add(s1, m)
    p0 = Softmax(s)  lost = IsNaN(p0)  p = Where(lost, zero, p0)
    o0 = MatMul(p, v)  o1 = Transpose<perm = [0, 2, 1, 3]>(o0)  o = Reshape(o1, merged)
    r = Add(o, x)
    y = LayerNormalization(r, bias, bias)
}"""
WEIGHTS = {
    **{name: normal(32, 32, seed=n) / 6 for n, name in enumerate(("wq", "wk", "wv"))},
    "table": normal(50, 32),
    "bias": normal(32),
    "heads": [2, 16],
    "middle": [1, 2],
    "merged": [0, 0, -1],
    "zero": np.float32(0),
}
DOUBLE = """net (float[n, 6] x, float[n, 6] b) => (float[n, 6] y, float[n, 6] z) {
    y = Add(x, x)
    z = Sub(x, b)
}"""
X, B = normal(4, 6), normal(4, 6, seed=1)


def tokens(batch, length):
    mask = np.zeros((batch, length), np.float32)
    mask[1:, length // 2 :] = -np.inf  # with one token, a query then sees no key
    return np.random.default_rng(length).integers(-50, 50, (batch, length)), mask


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("layer"), LAYER, WEIGHTS)


@pytest.fixture
def double(tmp_path):
    return tw.load(saved(tmp_path, DOUBLE))


def test_no_size_compiles_once_two_have_run(layer):
    model, theirs = checked(layer, tokens(1, 9), tokens(1, 12)), reference(layer)
    before = builds()
    for sizes in [(3, 40), (2, 1), (1, 1), (17, 5), (1, 700), (1, 9)]:
        assert_close(model(*tokens(*sizes)), theirs(*tokens(*sizes)))
    assert builds() == before


def test_a_layer_is_a_few_kernels_and_its_shape_arithmetic_is_none(layer):
    explanation = tw.explain(tw.load(layer), *tokens(2, 9))
    products = [x for x in explanation.kernels if x.schedule != "rows"]
    assert [x.schedule == "attention" for x in products] == [False, True]
    assert not explanation.left
    assert not any("Shape" in x.operations or "Sqrt" in x.operations for x in explanation.kernels)


def test_inputs_and_outputs_are_described(layer):
    model = tw.load(layer, shapes={"ids": (1, None)})
    assert model.inputs == (("ids", np.int64, (1, "length")), ("mask", "f", ("batch", "length")))
    assert model.outputs[0].shape == ("batch", "length", 32)
    with pytest.raises(
        tw.ArgumentError, match=r"'ids' must have shape \(1, 'length'\), not \(2, 3\)"
    ):
        model(*tokens(2, 3))


def test_an_index_out_of_range_names_its_node(layer):
    ids, mask = tokens(1, 9)
    ids[0, 4] = 50
    with pytest.raises(tw.LoadedIndexError, match="in 'x'"):
        tw.load(layer)(ids, mask)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-2), ("float16", 5e-3)])
def test_a_model_is_computed_in_a_narrower_type(layer, dtype, tolerance):
    model, given = checked(layer, tokens(2, 9), dtype=dtype, tolerance=tolerance), tokens(2, 9)
    assert np.abs(model(*given) - reference(layer)(*given)[0]).max() > 1e-4


@pytest.mark.one_in(3)
@pytest.mark.parametrize("format_", ["int8", "int4", "float8"])
def test_weights_are_rounded_as_quantize_rounds_them(format_, tmp_path):
    w, x, bias = normal(256, 32), normal(2, 3, 256), normal(32)
    graph = "net (float[2, 3, 256] x) => (float[2, 3, 32] y) { p = MatMul(x, w)  y = Add(p, b) }"
    result = tw.load(saved(tmp_path, graph, {"w": w, "b": bias}), weights=format_)(x)
    assert_close(result, [tw.Matmul(tw.quantize(w, format_))(x) + bias])
    assert 1e-3 < np.abs(result - (x @ w + bias)).max() / np.abs(result).max() < 0.2


def test_a_float16_model(tmp_path):
    graph = """net (float16[n, 4, 8, 8] x) => (float16[n, 8] y) {
        a = Conv(x, w)  b = Relu(a)  c = GlobalAveragePool(b)  y = Flatten(c)
    }"""
    path = saved(tmp_path, graph, {"w": normal(8, 4, 3, 3, dtype="e")})
    checked(path, [normal(2, 4, 8, 8, dtype="e")], tolerance=2e-3)


def test_threads_share_a_model_from_its_first_call(layer):
    model, theirs, calls = (
        tw.load(layer),
        reference(layer),
        [tokens(1 + n % 3, 5 + n) for n in range(24)],
    )
    with ThreadPoolExecutor(4) as pool:
        for given, result in zip(calls, pool.map(lambda x: model(*x), calls), strict=True):
            assert_close(result, theirs(*given))


def test_an_image_of_any_size_goes_down_and_up_again(tmp_path):
    graph = """net (float[n, 4, h, w] x) => (float[n, 8, k] y) {
        a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, filter)
        b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        sizes = Shape(x)
        up = Resize<mode = "linear">(b, , , sizes)
        both = Concat<axis = 1>(x, up)
        y = Reshape(both, flat)
    }"""
    path = saved(tmp_path, graph, {"filter": normal(4, 4, 3, 3), "flat": [0, 0, -1]})
    model, theirs = checked(path, [normal(1, 4, 8, 8)], [normal(1, 4, 13, 10)]), reference(path)
    before = builds()
    for x in (normal(2, 4, 21, 34), normal(1, 4, 3, 4)):
        assert_close(model(x), theirs(x))
    assert builds() == before
    with pytest.raises(
        tw.ArgumentError, match=r"MaxPool node 'b': its window is larger than \(1, 4, 1, 1\)"
    ):
        model(normal(1, 4, 2, 2))


def test_a_decision_about_sizes_is_made_again_where_it_fails(tmp_path):
    graph = """net (float[n] x, float[m] b) => (float[k] y) {
        head = Slice(x, start, end)
        y = Add(head, b)
    }"""
    sizes = [(2, 2), (3, 3), (9, 5), (9, 1), (1, 4), (4, 4), (0, 1)]
    path = saved(tmp_path, graph, {"start": [0], "end": [5]})
    model = checked(path, *([normal(n), normal(m, seed=1)] for n, m in sizes))
    with pytest.raises(tw.ArgumentError, match=r"Add node 'y': shape \(\d,\) does not broadcast"):
        model(normal(4), normal(3))


def test_a_cache_grows_from_nothing(tmp_path):
    graph = """net (float[1, n, 4] past, float[1, m, 4] x) => (float[1, k, 4] all, float[1, 4] y) {
        all = Concat<axis = 1>(past, x)
        y = ReduceMax<keepdims = 0>(all, axes)
    }"""
    calls = ([normal(1, n, 4), normal(1, m, 4, seed=1)] for n, m in [(0, 3), (3, 1), (4, 1)])
    checked(saved(tmp_path, graph, {"axes": [1]}), *calls)


def test_a_size_that_depends_on_data_starts_another_graph(tmp_path):
    graph = """net (float[n] x) => (float[k] y, float[j] z) {
        e = Exp(x)  is_large = Greater(e, one)
        [search] found = NonZero(is_large)  places = Transpose(found)
        y = GatherND(e, places)
        total = ReduceSum<keepdims = 0>(y)  whole = Ceil(total)  count = Cast<to = 7>(whole)
        steps = Range(first, count, step)  real = Cast<to = 1>(steps)
        z = Mul(real, total)
    }"""
    path = saved(tmp_path, graph, {"one": np.float32(1), "first": 0, "step": 1})
    model, theirs = checked(path, [normal(9)], [normal(20)], [-abs(normal(20))]), reference(path)
    before = builds()
    for x in (normal(31), normal(7, seed=3), -abs(normal(3))):
        assert_close(model(x), theirs(x))
    assert builds() == before
    explanation = tw.explain(model, normal(9))
    assert explanation.left == ["NonZero in search: NumPy runs it"]


def test_a_branch_follows_the_data(tmp_path):
    graph = """net (float[4] x) => (float[k] y) {
        e = Tanh(x)  total = ReduceSum<keepdims = 0>(x)  test = Greater(total, zero)
        y = If(test) <
            then_branch = yes () => (float[4] a) { a = Neg(e) },
            else_branch = no () => (float[8] b) { t = Neg(e)  b = Concat<axis = 0>(t, x) }
        >
    }"""
    x = abs(normal(4))
    checked(saved(tmp_path, graph, {"zero": np.float32(0)}), [x], [-x], [2 * x])


def test_a_branchs_weight_hides_an_outer_one_only_inside_it(tmp_path):
    graph = """net (float[2] x, bool test) => (float[2] y) <float[2] w = {1, 2}> {
        inner = If(test) <
            then_branch = yes () => (float[2] a) <float[2] w = {30, 40}> { a = Add(x, w) },
            else_branch = no () => (float[2] b) { b = Add(x, w) }
        >
        y = Mul(inner, w)
    }"""
    model, x = tw.load(saved(tmp_path, graph)), np.zeros(2, np.float32)
    assert [model(x, np.array(test)).tolist() for test in (True, False)] == [[30, 80], [1, 4]]


def test_sequences_inside_a_model(tmp_path):
    graph = """net (float[5, 3] x) => (float[a, b, c] y, float[1, 3] z, int64 n) {
        parts = SplitToSequence(x, two)
        n = SequenceLength(parts)
        z = SequenceAt(parts, last)
        rows = SequenceEmpty()  a = SequenceInsert(rows, x)
        e = Exp(x)  b = SequenceInsert(a, e, last)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(b)
    }"""
    checked(saved(tmp_path, graph, {"two": 2, "last": -1}), [normal(5, 3)])


def test_random_numbers_have_their_distributions_and_differ_between_calls(tmp_path):
    graph = """net (float[n, 500] x) => (float[n, 500] a, float[n, 500] b, float[200, 500] u) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        u = RandomUniform<shape = [200, 500], low = -1.0, high = 3.0>()
    }"""
    model, statistics = tw.load(saved(tmp_path, graph)), pytest.importorskip("scipy.stats")
    (a, b, u), (later, *_) = model(normal(200, 500)), model(normal(200, 500))
    assert statistics.kstest(a.ravel(), statistics.norm(3, 2).cdf).statistic < 0.015
    assert statistics.kstest(u.ravel(), statistics.uniform(-1, 4).cdf).statistic < 0.015
    correlations = np.corrcoef([x.ravel() for x in (a, b, u, later, np.roll(a, 1))])
    assert np.abs(correlations - np.eye(5)).max() < 0.03


def test_an_output_may_be_an_input_a_weight_or_another_output(tmp_path):
    graph = """net (float[3] x) => (float[3] a, float[3] b, float[3] c, float[3] d) {
        a = Identity(x)  b = Identity(w)  c = Neg(x)  d = Neg(x)
    }"""
    model = checked(saved(tmp_path, graph, {"w": normal(3, seed=1)}), [x := normal(3)])
    for result in (results := model(x)):
        assert sum(np.shares_memory(result, other) for other in (x, *results)) == 1
        result[:] = 0
    assert_close(model(x)[1], [normal(3, seed=1)])


@pytest.mark.parametrize(
    "arranged",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.append(x[0, 0], x)[1:].reshape(x.shape),
    ],
    ids=["columns", "gaps", "reversed", "big-endian", "offset"],
)
def test_an_input_may_lie_in_any_way(double, arranged):
    assert_close(double(b=arranged(B), x=arranged(X)), [2 * X, X - B])


@pytest.mark.parametrize("name", ["torch", pytest.param("jax.numpy", marks=pytest.mark.slow)])
def test_results_are_of_the_inputs_kind(double, name):
    library = pytest.importorskip(name)
    results = double(library.asarray(X), b=library.asarray(B))
    assert {type(x) for x in results} == {type(library.asarray(X))}
    assert_close(tuple(map(np.asarray, results)), [2 * X, X - B])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_model_runs_on_a_gpu(layer, kind):
    torch = pytest.importorskip("torch")
    model, theirs = tw.load(layer, target="cuda"), reference(layer)
    for given in (tokens(1, 9), tokens(3, 40)):
        result = model(*(torch.asarray(x, device="cuda") if kind == "torch" else x for x in given))
        assert_close(result.cpu().numpy() if kind == "torch" else result, theirs(*given))


def test_an_export_keeps_the_dynamic_axes(layer, tmp_path):
    tw.explain(tw.load(layer), *tokens(2, 9)).export(tmp_path / "net")
    built, given = Built(tmp_path / "net"), tokens(3, 14)
    assert "size1: length" in built.header
    status, (result,) = built(*(aligned(x.tobytes()) for x in given), sizes=(3, 14))
    assert status == OK
    assert_close(result.view(np.float32).reshape(3, 14, 32), reference(layer)(*given))
    assert built(*(aligned(x.tobytes()) for x in given), sizes=(0, 14))[0] == BAD_SIZE


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda m: m(X),
            tw.ArgumentTypeError,
            "inputs are 'x', 'b', but it was given 1 by position",
        ),
        (lambda m: m(X, B, x=X), tw.ArgumentTypeError, "given 2 by position, 'x'"),
        (lambda m: m(X, B.tolist()), tw.ArgumentTypeError, "'b' must be a NumPy.*, not list"),
        (lambda m: m(X, B.astype("d")), tw.ArgumentTypeError, "'b' must be float32, not float64"),
        (lambda m: m(X, B[0]), tw.ArgumentError, r"'b' must have shape \('n', 6\), not \(6,\)"),
        (lambda m: m(X, B[:3]), tw.ArgumentError, "Sub node 'z'"),
    ],
)
def test_a_wrong_call_is_refused(double, call, error, words):
    double(X, B), double(X, B)  # which are then remembered
    with pytest.raises(error, match=words):
        call(double)


def test_a_repeated_call_reads_its_own_arrays(double):
    for turn in range(3):
        wide, b = normal(4, 12, seed=turn), normal(4, 6, seed=turn + 5)
        for x in (wide[:, :6].copy(), wide[:, ::2], np.asfortranarray(wide[:, 6:])):
            y, z = double(x, b=b)
            assert (y == 2 * x).all()
            assert (z == x - b).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"weights": "int3"}, "weights must be"),
        ({"target": "tpu"}, "target 'tpu'"),
        ({"shapes": {"y": (1, 6)}}, "among the inputs: 'x', 'b'"),
        ({"shapes": {"x": (1, 7)}}, "must have shape"),
        ({"shapes": {"x": "1x6"}}, "a shape has sizes"),
    ],
)
def test_a_wrong_option_is_refused(options, words, tmp_path):
    with pytest.raises(tw.ArgumentError, match=words):
        tw.load(saved(tmp_path, DOUBLE), **options)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("MatMul(x, w)", "cannot be multiplied"),
        ("Conv(x, w)", "do not fit input"),
        ("Reshape(x, numbers)", "cannot become"),
        ("Gather(x, numbers)", "out of range"),
        ("Concat<axis = 0>(x, w)", "is needed"),
        ("Transpose<perm = [0, 0, 1]>(x)", "repeat"),
        ("Softmax<axis = 3>(x)", "no axis 3"),
        ("Add(x, numbers)", "mix float32 and int64"),
        ("BatchNormalization(x, w, w, w, w)", "is needed"),
        ("ScatterND(x, numbers, w)", "is needed"),
    ],
)
def test_a_node_whose_inputs_do_not_fit_is_named(node, words, tmp_path):
    graph = f"net (float[2, 3, 4] x) => (float[n] y) {{ [culprit] y = {node} }}"
    model = tw.load(saved(tmp_path, graph, {"w": normal(2, 5, 3), "numbers": [5, 7]}))
    with pytest.raises(tw.ArgumentError, match=f"node 'culprit': .*{words}"):
        model(normal(2, 3, 4))


def test_onnxs_own_attention_is_one_kernel(tmp_path):
    graph = """net (float[2, 4, 5, 16] q, float[2, 2, 7, 16] k, bool[5, 7] seen)
    => (float[2, 4, 5, 16] y) {
        y = Attention(q, k, k, seen)
    }"""
    given = normal(2, 4, 5, 16), normal(2, 2, 7, 16), np.tri(5, 7, -1, bool)
    model = tw.load(saved(tmp_path, graph, opset=23))
    assert_close(model(*given), [tw.attention(*given[:2], given[1], mask=given[2])])
    assert {x.schedule for x in tw.explain(model, *given).kernels} == {"rows", "attention"}

"""What `tw.load` makes of files: old opsets, functions, external weights, and damage."""

import subprocess
import sys
from random import Random

import numpy as np
import pytest

import tilewright as tw
from tests.onnx.support import assert_close, checked, normal, onnx, saved

LINEAR = "net (float[n, 64] x) => (float[n, 80] y) { y = MatMul(x, w) }"
X, W = normal(3, 64), normal(64, 80)


def refusal(path):
    with pytest.raises(tw.ArgumentError) as caught:
        tw.load(path)
    return str(caught.value)


def edited(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())
    return path


def with_external_weights(folder, **fields):
    path = saved(folder, LINEAR, {"w": W}, save_as_external_data=True, location="w.bin")

    def change(model):
        for entry in model.graph.initializer[0].external_data:
            entry.value = str(fields.get(entry.key, entry.value))

    return edited(path, change)


def test_everything_unsupported_is_in_one_error_with_its_nodes(tmp_path):
    graph = """net (float[1, 1, 4, 4] x, uint64[2] big) => (float[1, 1, 4, 4] y) {
        [first] a = Det(x)
        [second] b = Det(a)
        [custom] c = own.Mystery(b)
        [unknown] d = Frobnicate(c)
        [smooth] e = Resize<antialias = 1>(d, , scales)
        [text] y = Cast<to = 8>(e)
    }"""
    assert refusal(saved(tmp_path, graph, {"scales": np.ones(4, "f")})).splitlines()[1:] == [
        "  Cast with type string: 'text'",
        "  Det: 'first', 'second'",
        "  Frobnicate: 'unknown'",
        "  Resize with antialias='1': 'smooth'",
        "  own.Mystery: 'custom'",
        "  type uint64: 'big'",
    ]


def test_an_opset_11_softmax_flattens_the_axes_from_its_own(tmp_path):
    graph = """net (float[n, 3, 4] x) => (float[n, 1, 3, 4] y) {
        p = Softmax<axis = 1>(x)
        y = Unsqueeze<axes = [1]>(p)
    }"""
    checked(saved(tmp_path, graph, opset=11), [normal(2, 3, 4)])


FUNCTION = '<domain: "own", opset_import: ["": 18, "own": 1]>\n'


def test_functions_are_inlined_with_their_attributes(tmp_path):
    graph = f"""net (float[5] x) => (float[5] y) {{ y = own.Twice<slope = 0.5>(x) }}
    {FUNCTION} Twice<slope>(a) => (c) {{ b = own.Once<s: float = @slope>(a)  c = Add(b, b) }}
    {FUNCTION} Once<s>(a) => (b) {{ b = LeakyRelu<alpha: float = @s>(a) }}"""
    x = normal(5)
    assert_close(tw.load(saved(tmp_path, graph))(x), [np.where(x > 0, 2 * x, x)])


def test_a_function_that_calls_itself_is_refused(tmp_path):
    graph = f"""net (float[5] x) => (float[5] y) {{ y = own.Ping(x) }}
    {FUNCTION} Ping(a) => (b) {{ b = own.Pong(a) }}
    {FUNCTION} Pong(a) => (b) {{ b = own.Ping(a) }}"""
    assert "calls itself" in refusal(saved(tmp_path, graph))


def test_functions_that_double_sixty_times_are_refused(tmp_path):
    doubling = "".join(
        f"{FUNCTION} F{n}(a) => (c) {{ b = own.F{n + 1}(a)  c = own.F{n + 1}(b) }}\n"
        for n in range(60)
    )
    graph = f"""net (float[5] x) => (float[5] y) {{ y = own.F0(x) }}
    {doubling} {FUNCTION} F60(a) => (b) {{ b = Relu(a) }}"""
    assert "expand to over 1,000,000 nodes" in refusal(saved(tmp_path, graph))


def test_a_cycle_is_refused(tmp_path):
    graph = "net (float[5] x) => (float[5] y) { a = Add(x, y)  y = Relu(a) }"
    assert "topologically sorted" in refusal(saved(tmp_path, graph))


@pytest.mark.parametrize(
    ("dims", "words"),
    [
        ([2**40, 2**40], "at most 2**40 elements"),
        ([-64, 80], "has shape"),
        ([2**30, 80], "reshape"),
    ],
)
def test_a_weight_of_an_absurd_size_is_refused(dims, words, tmp_path):
    def change(model):
        model.graph.initializer[0].dims[:] = dims

    assert words in refusal(edited(saved(tmp_path, LINEAR, {"w": W}), change))


@pytest.mark.parametrize(("side", "error"), [(2**30, tw.ArgumentError), (2**19, MemoryError)])
def test_a_result_of_an_absurd_size_is_refused_before_it_compiles(side, error, tmp_path):
    graph = "net (float[1] x) => (float[a, b] y) { [huge] y = Expand(x, shape) }"
    model = tw.load(saved(tmp_path, graph, {"shape": [side, side]}))
    with pytest.raises(error, match="Expand node 'huge'"):
        model(normal(1))


@pytest.mark.parametrize(
    "contents", [b"", b"not a model\n" * 9, b"\x3a\xff\xff\xff\xff\x0f", b"\x08\x07"]
)
def test_a_file_of_another_kind_is_refused(contents, tmp_path):
    (path := tmp_path / "other.onnx").write_bytes(contents)
    assert "is not an ONNX" in refusal(path)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    assert "no such file" in refusal(tmp_path / "none.onnx")
    assert "no such file" in refusal(tmp_path)


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    whole = (path := saved(tmp_path, LINEAR, {"w": W})).read_bytes()
    for length in (5, 60, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert "damaged or cut short" in refusal(path)


DAMAGED = """net (float[n, 2, 6, 6] x, int64[n] ids) => (float[n, k] y) {
    a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b)
    p = MaxPool<kernel_shape = [2, 2]>(a)
    s = Shape<end = 1>(p)
    t = Concat<axis = 0>(s, rest)
    r = Reshape(p, t)
    e = Gather(table, ids)
    m = Gemm<transB = 1>(r, table)
    c = Concat<axis = 1>(m, e)
    d = Slice(c, one, rest, one)
    y = Softmax(d)
}"""


@pytest.mark.one_in(8)
@pytest.mark.parametrize("seed", range(16))
def test_a_file_with_a_changed_byte_runs_or_is_refused(seed, tmp_path):
    weights = {
        "w": normal(1, 2, 3, 3),
        "b": normal(1),
        "table": normal(2, 4),
        "rest": [-1],
        "one": [1],
    }
    whole, random = (path := saved(tmp_path, DAMAGED, weights)).read_bytes(), Random(seed)
    refused = 0
    for _ in range(40):
        data = bytearray(whole)
        data[random.randrange(len(data))] = random.choice([0, 1, 2, 3, 127, random.randrange(256)])
        path.write_bytes(data)
        try:
            tw.load(path)(normal(2, 2, 6, 6), np.int64([1, 0]))
        except tw.TilewrightError:
            refused += 1
    assert refused > 10


def test_external_weights_are_read(tmp_path):
    assert_close(tw.load(with_external_weights(tmp_path))(X), [X @ W])


def test_a_download_cache_may_link_both_files_into_one_folder(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    with_external_weights(blobs)
    for name in ("model.onnx", "w.bin"):
        (snapshot / name).symlink_to(blobs / name)
    assert_close(tw.load(snapshot / "model.onnx")(X), [X @ W])


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_weights_outside_the_folder_are_refused(way, tmp_path):
    (folder := tmp_path / "model").mkdir()
    W.tofile(outside := tmp_path / "outside.bin")
    (folder / "link.bin").symlink_to(outside)
    location = {"parent": "../outside.bin", "absolute": outside, "link": "link.bin"}[way]
    assert "outside the model's folder" in refusal(with_external_weights(folder, location=location))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"location": "gone.bin"}, "which is missing"),
        ({"offset": 4}, "at offset 4"),
        ({"offset": -1}, "at offset -1"),
        ({"length": 2**50}, "asks for"),
        ({"length": 16}, "cannot be read"),
        ({"length": "many"}, "cannot be read"),
    ],
)
def test_external_weights_that_do_not_fit_are_refused(fields, words, tmp_path):
    assert words in refusal(with_external_weights(tmp_path, **fields))


def test_a_model_outlives_its_file(tmp_path):
    model = tw.load(path := saved(tmp_path, LINEAR, {"w": W}))
    path.write_bytes(b"")
    assert_close(model(X), [X @ W])


def test_weights_stay_in_memory_where_no_file_can_be_written(tmp_path, monkeypatch):
    path = saved(tmp_path, "net (float[80] x) => (float[64, 80] y) { y = Add(x, w) }", {"w": W})
    with monkeypatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(path / "under a file"))
        model = tw.load(path)
    assert_close(model(W[0]), [W + W[0]])


def test_no_framework_is_imported_and_onnx_only_to_load(tmp_path):
    program = """if True:
        import sys, numpy, tilewright as tw
        tw.conv, tw.load
        assert "onnx" not in sys.modules
        tw.load(sys.argv[1])(numpy.ones((3, 64), "f"))
        assert not {"torch", "jax", "cupy", "onnxruntime"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program, saved(tmp_path, LINEAR, {"w": W})], check=True)

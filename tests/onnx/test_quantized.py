"""Models as ONNX Runtime's quantiser writes them."""

import numpy as np
import pytest
from ml_dtypes import uint4

import tilewright as tw
from tests.onnx.support import assert_close, normal, reference, saved

GRAPH = """net (float[n, 8, 9, 9] x) => (float[n, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
    b = Conv<pads = [0, 1, 2, 1], group = 2>(a, w1)
    c = Add(a, b)  d = Relu(c)  e = GlobalAveragePool(d)  f = Flatten(e)
    g = MatMul(f, w2)
    y = Gemm<transB = 1>(g, w3, b3)
}"""
SHAPES = {
    "w0": (16, 8, 3, 3),
    "b0": (16,),
    "w1": (16, 8, 3, 3),
    "w2": (16, 24),
    "w3": (10, 24),
    "b3": (10,),
}


def products_of(model):
    """The launches of those in a model that has had one call."""
    (choice,) = model._choices.values()
    return [launch for launch in choice._segments[0]._runner.launches if launch.packs]


def quantised(folder, form):
    """With 7-bit weights, as ONNX Runtime saturates on wider ones where a CPU lacks VNNI."""
    tools = pytest.importorskip("onnxruntime.quantization")
    path = saved(folder, GRAPH, {name: normal(*shape) / 5 for name, shape in SHAPES.items()})
    options = {"per_channel": True, "reduce_range": True, "weight_type": tools.QuantType.QInt8}
    if form == "dynamic":
        tools.quantize_dynamic(path, folder / "8.onnx", reduce_range=True)
        return path, folder / "8.onnx"

    class Samples(tools.CalibrationDataReader):
        pending = iter([{"x": normal(4, 8, 9, 9)}])

        def get_next(self):
            return next(self.pending, None)

    format_, activations = form.split("-")
    options |= {
        "quant_format": tools.QuantFormat[format_],
        "activation_type": tools.QuantType[activations],
    }
    tools.quantize_static(path, folder / "8.onnx", Samples(), **options)
    return path, folder / "8.onnx"


@pytest.mark.one_in(2)
@pytest.mark.parametrize("form", ["QDQ-QUInt8", "QDQ-QInt8", "QOperator-QUInt8", "dynamic"])
def test_a_quantised_model_is_multiplied_in_integers(form, tmp_path):
    original, path = quantised(tmp_path, form)
    model, x = tw.load(path), normal(6, 8, 9, 9, seed=1)
    (theirs,), (exact,) = reference(path)(x), reference(original)(x)
    assert np.linalg.norm(model(x) - theirs) < 0.1 * np.linalg.norm(exact - theirs)
    assert [launch.nodes[0].inputs[0].type.bits for launch in products_of(model)] == [8] * 4


def test_weights_alone_may_be_quantised_in_blocks_of_4_bit_integers(tmp_path):
    graph = """net (float[3, 64] x) => (float[3, 32] y) {
        w = DequantizeLinear<axis = 0, block_size = 32>(codes, scale, zero)
        y = MatMul(x, w)
    }"""
    codes, zero = (np.random.default_rng(n).integers(0, 16, (n, 32)) for n in (64, 2))
    weights = {"codes": codes.astype(uint4), "zero": zero.astype(uint4), "scale": normal(2, 32)}
    model, x = tw.load(saved(tmp_path, graph, weights, opset=21)), normal(3, 64)
    exact = x @ ((codes - zero.repeat(32, 0)) * weights["scale"].repeat(32, 0))
    assert_close(model(x), [exact.astype(np.float32)])
    assert [launch.arguments[1].values.type.bits for launch in products_of(model)] == [8]


def bytes_of(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize(("of_a", "of_b"), [((), ()), ((2, 5, 1), (24,)), ((5,), ())])
def test_integer_sums_with_zero_points_are_exact_beyond_float32(of_a, of_b, tmp_path):
    graph = """net (uint8[2, 5, 4099] a) => (int32[2, 5, 24] y, float[2, 5, 24] z) {
        y = MatMulInteger(a, b, of_a, of_b)
        again = MatMulInteger(a, b, of_a, of_b)
        z = Cast<to = 1>(again)
    }"""
    a, b = bytes_of(np.uint8, 2, 5, 4099) | 192, bytes_of(np.int8, 4099, 24) & 63 | 64
    za, zb = np.asarray(bytes_of(np.uint8, *of_a) % 7 + 1), np.asarray(bytes_of(np.int8, *of_b))
    model = tw.load(saved(tmp_path, graph, {"b": b, "of_a": za, "of_b": zb}))
    exact = (a - (za[:, None] if za.ndim == 1 else za).astype(float)) @ (b - zb.astype(float))
    assert_close(model(a), [exact.astype(np.int32), exact.astype(np.float32)], tolerance=0)
    assert len(tw.explain(model, a).kernels) == 2


@pytest.mark.parametrize(("largest", "fill"), [(64, 0), (65, 0), (1, 127)])
def test_pairs_of_products_are_added_in_16_bits_only_where_they_fit(largest, fill, tmp_path):
    graph = f"""net (uint8[7, 64] a) => (int32[7, 32] y) {{
        whole = {"Pad(b, pads, fill)" if fill else "Identity(b)"}
        y = MatMulInteger(a, whole)
    }}"""
    a, b = np.full((7, 64), 255, np.uint8), np.int8([largest, -largest] * 16)[None].repeat(64, 0)
    weights = {"b": b[: 60 if fill else 64], "pads": [0, 0, 4, 0], "fill": np.int8(fill)}
    model = tw.load(saved(tmp_path, graph, weights))
    b = np.concatenate([b[:60], np.full((4, 32), fill)]) if fill else b
    assert (model(a) == a.astype(float) @ b).all()
    assert products_of(model)[0].arguments[1].largest_value == (64 if largest == 64 else None)


@pytest.mark.parametrize("scale", [0.37, 2.0**-140])
def test_only_a_product_is_requantised_by_a_reciprocal_that_exists(scale, tmp_path):
    graph = """net (uint8[9, 32] a, float[255] x) => (int8[9, 16] y, int8[255] z) {
        sums = MatMulInteger(a, b)  real = Cast<to = 1>(sums)  scaled = Mul(real, small)
        y = QuantizeLinear(scaled, scale, zero)
        z = QuantizeLinear(x, scale, zero)
    }"""
    a, b = bytes_of(np.uint8, 9, 32), bytes_of(np.int8, 32, 16)
    scale, small = np.float32(scale), np.float32(scale / 512)
    ties = np.arange(-127.5, 127, dtype=np.float32) * scale
    weights = {"b": b, "scale": scale, "small": small, "zero": np.int8(0)}
    y, z = tw.load(saved(tmp_path, graph, weights))(a, ties)
    exact = (a.astype(float) @ b * float(small) / float(scale)).clip(-128, 127)
    assert abs(y - exact).max() < 0.501
    assert (z == np.rint(ties / scale)).all()

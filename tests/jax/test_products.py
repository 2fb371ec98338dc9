"""Convolutions and matmuls under `jit`, `grad` and `vmap`, beside JAX's own in float64."""

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw
from tests.jax.support import check, compiled_text, count_calls, drawn, jax, jnp, twj
from tests.jax.support import with_gradients as gradients

pytestmark = pytest.mark.usefixtures("device")

LAST = {"channels_last": True}
CONVOLUTIONS = {
    "strided": ("conv", (2, 4, 9, 8), (6, 2, 3, 2), {"stride": (2, 3), "padding": 1, "groups": 2}),
    "same": ("conv", (2, 8, 7, 3), (5, 3, 3, 3), {"stride": 2, "padding": "same", **LAST}),
    "cropped": ("conv", (2, 3, 11), (4, 3, 3), {"dilation": 2, "padding": [(-1, 3)]}),
    "volume": ("conv", (1, 2, 4, 5, 4), (3, 2, 2, 3, 1), {"padding": "valid"}),
    "depthwise": ("conv", (2, 6, 6, 8), (8, 1, 3, 3), {"padding": 1, "groups": 8, **LAST}),
    "reflected": ("conv", (1, 2, 6, 7), (3, 2, 3, 3), {"padding": 2, "padding_mode": "reflect"}),
    "replicated": (
        "conv",
        (2, 8, 3),
        (2, 3, 4),
        {"padding": "same", "stride": 3, "padding_mode": "replicate", **LAST},
    ),
    "circular": ("conv", (2, 3, 5), (2, 3, 3), {"padding": [(3, -1)], "padding_mode": "circular"}),
    "transposed": (
        "conv_transpose",
        (2, 4, 5, 4),
        (4, 3, 3, 2),
        {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2), "groups": 2},
    ),
    "doubled": ("conv_transpose", (2, 5, 3), (3, 4, 5), {"stride": 2, "padding": "same", **LAST}),
    "sparse": ("conv_transpose", (1, 2, 5), (2, 3, 2), {"stride": 3, "padding": "same"}),
}


@pytest.mark.one_in(6)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_and_its_gradients(case):
    name, x, w, options = CONVOLUTIONS[case]
    bias = (w[0] if name == "conv" else w[1] * options.get("groups", 1),)
    check(gradients(lambda f, *a: getattr(f, name)(*a, **options)), drawn(x, w, bias))


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    "shapes",
    [
        ((7, 9), (9, 5), (5,)),
        ((2, 3, 7, 9), (9, 5), (3, 1, 5)),
        ((2, 1, 4, 6), (3, 6, 5), ()),
        ((4, 6), (3, 6, 5), (4, 1)),
        ((6,), (3, 6, 5), (3, 5)),
        ((3, 4, 6), (6,), (3, 1)),
        ((6,), (6,), ()),
        ((1, 6), (6, 1), (1,)),
        ((0, 6), (6, 5), (5,)),
        ((4, 0), (0, 5), (5,)),
    ],
    ids=str,
)
def test_a_matmul_and_its_gradients(shapes):
    check(gradients(lambda f, *a: f.matmul(*a)), drawn(*shapes))


EPILOGUES = {
    "residual": lambda f: lambda y, skip, gain: f.relu(y + skip),
    "linear": lambda f: lambda y, skip, gain: y - skip + gain,
    "gated": lambda f: lambda y, skip, gain: f.silu(0.5 * y) * skip + gain**2,
    "gelu": lambda f: lambda y, skip, gain: f.gelu(y * gain),
    "chosen": lambda f: lambda y, skip, gain: f.where(skip > 0, f.tanh(y), gain),
    "no sum": lambda f: lambda y, skip, gain: f.exp(skip * gain),
}


@pytest.mark.one_in(6)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_and_its_gradients(name, dtype):
    def layer(f, a, b, bias, *operands):
        return f.matmul(a, b, bias, epilogue=EPILOGUES[name](f), operands=operands)

    arrays = drawn((2, 19, 3), (3, 24), (24,), (2, 19, 24), (24,), dtype=dtype)
    got = check(gradients(layer), arrays, slack=2)
    assert {x.dtype.name for x in jax.tree.leaves(got)} == {dtype}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [("float16", "float32"), ("bfloat16", None), ("float64", None)]
)
def test_other_types(dtype, out_dtype):
    def layer(f, x, w):
        return f.conv(x, w, padding=1, epilogue=f.gelu, out_dtype=out_dtype, **LAST)

    with jax.enable_x64(dtype == "float64"):
        y, _ = check(gradients(layer), drawn((2, 9, 9, 16), (32, 16, 3, 3), dtype=dtype), slack=2)
    assert y.dtype == (out_dtype or dtype)


def test_an_epilogue_keeps_exact_integers_in_its_gradient():
    a, b = drawn((4, 5), (5, 6))
    counts = np.full((4, 6), 200, np.uint8)

    def total(b):
        return twj.matmul(a, b, epilogue=lambda y, n: y * (n * n), operands=(counts,)).sum()

    want = 40_000 * a.astype(np.float64).T @ np.ones((4, 6))
    np.testing.assert_allclose(jax.grad(total)(b), want, rtol=1e-5)


def test_a_captured_float_has_the_value_that_it_had_at_the_call():
    def total(a):
        results = []
        for factor in (2.0, 0.0, -0.0):
            results.append(twj.matmul(a, a, epilogue=lambda y: y / factor))  # noqa: B023, PERF401
        return results

    results = jax.jit(total)(np.ones((1, 1), np.float32))
    assert [x.item() for x in results] == [0.5, np.inf, -np.inf]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "matmul"])
def test_second_derivatives_in_both_modes(name):
    def derivatives(f, x, w):
        def loss(x, w):
            return (getattr(f, name)(x / 2, w, epilogue=f.sin) ** 2).sum()

        def penalty(x, w):
            return sum((each**2).sum() for each in jax.grad(loss, (0, 1))(x, w))

        return jax.grad(penalty, (0, 1))(x, w), jax.jvp(jax.grad(loss), (x, w), (w, x))[1]

    check(derivatives, drawn((3, 3, 3), (3, 3, 3)), slack=2)


@pytest.mark.one_in(6)
@pytest.mark.parametrize(
    "axes", [(0, None, None), (2, None, 1), (None, 0, None), (0, 0, 0), (None, None, 0)], ids=str
)
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("conv", [(2, 3, 6), (4, 3, 3), (2, 4, 1)]),
        ("conv_transpose", [(2, 3, 6), (3, 4, 3), (8,)]),
        ("matmul", [(5, 6), (2, 6, 4), (4,)]),
        ("matmul", [(5, 6), (6,), (5,)]),
    ],
    ids=["conv", "conv_transpose", "matmul", "vector"],
)
def test_vmap_inside_and_outside_grad(name, shapes, axes):
    def layer(f, x, w, gain):
        return getattr(f, name)(x, w, epilogue=lambda y, g: f.sin(y * g / 4), operands=(gain,))

    def both(f, *arrays):
        inside = gradients(lambda f, *a: jax.vmap(lambda *a: layer(f, *a), axes)(*a))(f, *arrays)
        return inside, jax.vmap(lambda *a: gradients(layer)(f, *a), axes)(*arrays)

    pairs = zip(shapes, axes, strict=True)
    check(both, drawn(*(x if n is None else (*x[:n], 3, *x[n:]) for x, n in pairs)), slack=2)


def test_examples_under_vmap_are_one_call_with_a_fused_relu():
    def loss(w, images):
        each = jax.vmap(lambda x: twj.conv(x[None], w, epilogue=tw.relu, **LAST)[0])
        return (each(images) ** 2).sum()

    arrays = drawn((4, 3, 3), (5, 9, 3))
    assert "while" not in compiled_text(jax.value_and_grad(loss), *arrays)
    # The convolution, the ReLU's gradient and that of the weights.
    assert count_calls(jax.value_and_grad(loss), *arrays) == 3


def test_transposes_around_a_call_copy_nothing():
    def layer(f, x, w):
        return f.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)).transpose(0, 2, 3, 1)

    check(layer, arrays := drawn((2, 7, 6, 5), (3, 2, 5, 8)))
    text = compiled_text(lambda *x: layer(twj, *x), *arrays)
    assert not [name for name in ("copy(", "transpose(", "fusion(") if name in text]


@pytest.mark.slow
def test_within_scan_and_checkpoint():
    def network(f, x, weights):
        step = jax.checkpoint(lambda x, w: (f.matmul(x, w / 4, epilogue=f.silu), None))
        return jax.lax.scan(step, x, weights)[0]

    check(gradients(network), drawn((5, 8), (3, 8, 8)), slack=2)


def test_quantised_weights():
    (x, scale), codes = drawn((2, 3, 32), (2, 8)), draw((16, 8), "uint8")

    def layer(x, codes=codes):
        return twj.matmul(x, tw.Quantized(codes, scale, 8, group_size=16, packed_axis=-2))

    values = np.stack([codes & 15, codes >> 4], 1).reshape(32, 8)
    want = x @ ((values - 8.0) * scale.repeat(16, 0))
    got = jax.jit(jax.vmap(layer, (0, None)))(x, codes)
    assert np.linalg.norm(got - want) < 1e-5 * np.linalg.norm(want)
    with pytest.raises(tw.ArgumentTypeError, match="has no derivative by a"):
        jax.grad(lambda x: layer(x).sum())(x)


@pytest.mark.slow
def test_the_scale_of_an_integer_product_has_a_gradient():
    a, b, scale = draw((5, 40), "int8"), draw((40, 6), "int8", 1), draw((6,))

    def layer(scale, dtype):
        return twj.matmul(a, b, epilogue=lambda y, s: y * s, operands=(scale,), out_dtype=dtype)

    sums = a.astype(np.int64) @ b
    assert (jax.grad(lambda s: layer(s, "float32").sum())(scale) == sums.sum(0)).all()
    assert not jax.grad(lambda s: layer(s, "int8").astype("float32").sum())(scale).any()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": np.ones((4, 2), "f")}, tw.ArgumentError, r"a of shape \(2, 3\) and b .* 3 and 4"),
        ({"b": np.ones((3, 2), "e")}, tw.ArgumentTypeError, "the inputs must have one type"),
        ({"b": [[1.0]] * 3}, tw.ArgumentTypeError, "b must be a JAX or NumPy array, not list"),
        ({"b": tw.Quantized(np.ones((3, 2), jnp.int4))}, tw.ArgumentTypeError, "JAX packs b"),
        ({"out": np.ones((2, 2), "f")}, tw.ArgumentTypeError, "out cannot be given"),
        ({"out_dtype": "float64"}, tw.ArgumentTypeError, "jax_enable_x64"),
        ({"operands": (np.ones(2, "f"),)}, tw.ArgumentError, "no epilogue"),
        ({"epilogue": jax.nn.relu}, tw.ArgumentTypeError, "epilogue could not be traced"),
        ({"target": "interpreter"}, tw.ArgumentError, "target 'interpreter'"),
        ({"target": "tpu"}, tw.ArgumentError, "target 'tpu' is not one of"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message):
    layer = jax.vmap(lambda a: twj.matmul(a, **{"b": np.ones((3, 2), "f")} | arguments))
    with pytest.raises(error, match=message):
        jax.jit(layer)(np.ones((5, 2, 3), "f"))

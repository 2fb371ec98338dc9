"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx.support import checked, normal, onnx

RNG = np.random.default_rng(0)
X, SCALE, ZERO = normal(2, 5, 32), np.float32(0.02), np.uint8(121)


def integers(low, high, *shape, dtype=np.int32):
    return RNG.integers(low, high, shape).astype(dtype)


def raw(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


def small(*shape):
    """Of 7 bits, whose pairs of products ONNX Runtime adds without saturating on any CPU."""
    return integers(-64, 64, *shape, dtype=np.int8)


def case(operator, inputs, weights=(), outputs=(1,), name="", **attributes):
    """An input that is None is left out. `outputs` are ONNX's numbers of their types."""
    return pytest.param(operator, inputs, weights, outputs, attributes, id=operator + name)


def vectors(count):
    return [normal(32, seed=seed) for seed in range(count)]


def tables(half):
    angles = np.arange(16)[:, None] * 0.7 ** np.arange(half)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def grouped(count, past, lasts, total):
    keys = (normal(2, count, 32, seed=seed) for seed in (1, 2))
    cache = (normal(2, 2, past, 16, seed=seed) for seed in (3, 4))
    return [normal(2, count, 64), *keys, *cache, np.int32(lasts), np.int32(total)]


PROJECTION = [normal(32, 96) / 6, normal(96)]
KEYS = [X, normal(2, 7, 32), normal(2, 7, 32, seed=1)]
FLAGS = np.int32([[1] * 7, [1] * 4 + [0] * 3])
HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": (1, 1, 1)}
IMAGE = [normal(1, 4, 6, 6)], [normal(8, 4, 3, 3), normal(8)]
CASES = [
    case("Gelu", [X]),
    case("BiasGelu", [X], vectors(1)),
    case("FastGelu", [X], vectors(1)),
    case("QuickGelu", [X], alpha=1.5),
    case("FusedMatMul", [X, normal(2, 7, 32)], alpha=0.25, transB=1),
    case("FusedConv", *IMAGE, activation="Clip", activation_params=[0.0, 6.0], pads=[1] * 4),
    case("FusedConv", *IMAGE, name="-leaky", activation="LeakyRelu", activation_params=[0.2]),
    case("FusedGemm", [X[0]], [normal(8, 32), normal(8)], transB=1, activation="Relu"),
    case("SkipLayerNormalization", [X, X[::-1].copy()], vectors(3), (1, 0, 0, 1)),
    case("SkipSimplifiedLayerNormalization", [X, X[::-1].copy()], vectors(1), (1, 0, 0, 1)),
    case("SimplifiedLayerNormalization", [X], vectors(1), epsilon=1e-6),
    case(
        "EmbedLayerNormalization",
        [integers(0, 20, 2, 7), integers(0, 2, 2, 7)],
        [normal(20, 32), normal(9, 32), normal(2, 32), *vectors(2), FLAGS],
        (1, 6),
    ),
    case("Attention", [X], [*PROJECTION, np.int32([5, 3])], name="-lengths", num_heads=2),
    case("Attention", [X], [*PROJECTION, FLAGS[:, :5].copy()], num_heads=4, scale=0.3),
    case(
        "Attention",
        [X],
        [*PROJECTION, None, normal(2, 2, 2, 3, 16)],
        (1, 1),
        "-past",
        num_heads=2,
        unidirectional=1,
    ),
    case("MultiHeadAttention", KEYS, [normal(96), FLAGS, normal(1, 2, 5, 7)], num_heads=2),
    case("MultiHeadAttention", [X, X, X], name="-causal", num_heads=2, unidirectional=1),
    case(
        "MultiHeadAttention",
        [*KEYS, None, None, None, normal(2, 2, 3, 16), normal(2, 2, 3, 16, seed=1)],
        outputs=(1, 1, 1),
        name="-past",
        num_heads=2,
    ),
    case("RotaryEmbedding", [X, integers(0, 16, 2, 5, dtype=np.int64)], tables(8)),
    case(
        "RotaryEmbedding",
        [normal(2, 2, 5, 16), np.int64([3])],
        tables(4),
        name="-part",
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=8,
    ),
    case("GroupQueryAttention", grouped(5, 0, [4, 4], 5), tables(8), do_rotary=1, **HEADS),
    case(
        "GroupQueryAttention",
        grouped(1, 6, [6, 3], 7),
        tables(8),
        name="-step",
        do_rotary=1,
        **HEADS,
    ),
    case(
        "GroupQueryAttention",
        grouped(1, 6, [6, 6], 7),
        name="-window",
        local_window_size=3,
        **HEADS,
    ),
    case("MatMulNBits", [X], [raw(24, 2, 8), normal(48)], K=32, N=24, bits=4, block_size=16),
    case(
        "MatMulNBits",
        [normal(3, 80)],
        [raw(16, 3, 16), normal(16, 3), raw(16, 2), None, normal(16)],
        name="-zeros",
        K=80,
        N=16,
        bits=4,
        block_size=32,
    ),
    case("DynamicQuantizeMatMul", [X], [small(32, 32), abs(normal(32)), small(32), normal(32)]),
    case("MatMulIntegerToFloat", [raw(2, 5, 32)], [small(32, 8), SCALE, abs(normal(8)), ZERO]),
    case(
        "QGemm",
        [raw(5, 32)],
        [SCALE, ZERO, small(8, 32), SCALE, np.int8(0), integers(-99, 99, 8), 7 * SCALE, ZERO],
        (2,),
        transB=1,
    ),
    case(
        "QLinearAdd",
        [raw(4, 9)],
        [SCALE, ZERO, raw(9), SCALE * 0.71, ZERO, SCALE * 1.37, ZERO],
        (2,),
    ),
    case(
        "QLinearMul",
        [raw(4, 9)],
        [SCALE, ZERO, raw(9), SCALE * 0.71, ZERO, SCALE * 1.37, ZERO],
        (2,),
    ),
    case("QLinearGlobalAveragePool", [raw(2, 8, 3, 3)], [SCALE, ZERO, SCALE * 0.71, ZERO], (2,)),
]


@pytest.mark.one_in(5)
@pytest.mark.parametrize(("operator", "inputs", "weights", "outputs", "attributes"), CASES)
def test_a_fused_operator(operator, inputs, weights, outputs, attributes, tmp_path):
    helper, given = onnx.helper, [x for x in inputs if x is not None]
    named = {f"x{n}": x for n, x in enumerate([*inputs, *weights]) if x is not None}
    tensors = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in named.items()]
    node = helper.make_node(
        operator,
        [f"x{n}" * (f"x{n}" in named) for n in range(len(inputs) + len(weights))],
        [f"y{n}" * bool(type_) for n, type_ in enumerate(outputs)],
        domain="" if operator == "SimplifiedLayerNormalization" else "com.microsoft",
        **attributes,
    )
    graph = helper.make_graph(
        [node],
        operator,
        [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in tensors[: len(given)]],
        [helper.make_tensor_value_info(f"y{n}", x, None) for n, x in enumerate(outputs) if x],
        tensors[len(given) :],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "m.onnx")
    checked(tmp_path / "m.onnx", [*map(np.asarray, given)])

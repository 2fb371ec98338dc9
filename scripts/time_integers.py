"""Times 8-bit layers with zero points on a CPU, beside ONNX Runtime and PyTorch's oneDNN.

    python scripts/time_integers.py

Each side takes uint8 activations with channels last, has packed its int8 weights already, and
requantises. The weights have seven bits, as the peers saturate on more where there is no VNNI.
A result may be one step from the exact one.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from model_trials import PAUSE_SECONDS, seconds_each
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tilewright.bench.engines import in_onnx_runtime

X_SCALE, X_ZERO, Y_ZERO = 0.02, 121, 128


class Layer(NamedTuple):
    """A convolution has a `side`. Otherwise it is a matmul, of so many rows as the `batch`."""

    batch: int
    inputs: int
    outputs: int
    side: int = 0
    taps: int = 1
    stride: int = 1


LAYERS = {
    "conv 64x56x56, 3x3": Layer(1, 64, 64, 56, 3),
    "conv 256x14x14, 3x3": Layer(1, 256, 256, 14, 3),
    "conv 256x56x56, 1x1 to 64": Layer(1, 256, 64, 56),
    "conv 8x128x56x56, 3x3 by 2": Layer(8, 128, 128, 56, 3, 2),
    "conv 8x256x14x14, 1x1 to 1024": Layer(8, 256, 1024, 14),
    "matmul 1x4096x4096": Layer(1, 4096, 4096),
    "matmul 128x768x3072": Layer(128, 768, 3072),
    "matmul 1024x1024x1024": Layer(1024, 1024, 1024),
}


def ours(layer: Layer, x: Any, w: Any, scale: Any) -> Callable[[], Any]:
    options = {"epilogue": lambda y: y + Y_ZERO, "out_dtype": np.uint8}
    if layer.side:
        geometry = {"stride": layer.stride, "padding": layer.taps // 2, "channels_last": True}
        run = tw.Conv(tw.Quantized(w, scale[:, None, None, None]), **geometry, **options)
    else:
        run = tw.Matmul(tw.Quantized(w.T, scale), **options)
    given = tw.Quantized(x, X_SCALE, X_ZERO)
    return lambda: run(given)


def by_onnx_runtime(layer: Layer, x: Any, w: Any, scale: Any) -> Callable[[], Any]:
    arrays = [np.float32(X_SCALE), np.uint8(X_ZERO), w if layer.side else w.T, scale]
    arrays += [np.zeros(len(w), np.int8), np.float32(1), np.uint8(Y_ZERO)]
    weights = [numpy_helper.from_array(np.asarray(a), f"w{n}") for n, a in enumerate(arrays)]
    names, options = ["x", *(a.name for a in weights)], {}
    if layer.side:
        options = {"strides": [layer.stride] * 2, "pads": [layer.taps // 2] * 4}
        options |= {"domain": "com.microsoft", "channels_last": 1}
    node = helper.make_node("QLinearConv" if layer.side else "QLinearMatMul", names, "y", **options)
    ends = ([helper.make_tensor_value_info(name, TensorProto.UINT8, None)] for name in "xy")
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", *ends, weights)
    model = helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString()
    run = in_onnx_runtime(model, {"x": x}, tw.get_num_threads(), is_alone=False)
    return lambda: run()[0]


def by_onednn(layer: Layer, x: Any, w: Any, scale: Any) -> Callable[[], Any]:
    ops, (x, w, scale) = torch.ops.onednn, map(torch.from_numpy, (x, w, scale))
    parameters = scale, torch.zeros(len(w), dtype=torch.int64), None
    ending = 1.0, Y_ZERO, None, "none", [], ""
    if not layer.side:
        w = ops.qlinear_prepack(w, [*x.shape])
        return lambda: ops.qlinear_pointwise(x, X_SCALE, X_ZERO, w, *parameters, *ending)
    x, geometry = x.permute(0, 3, 1, 2), ([layer.stride] * 2, [layer.taps // 2] * 2, [1, 1], 1)
    w = ops.qconv_prepack(w, scale, X_SCALE, X_ZERO, *geometry, [*x.shape])
    given = x, X_SCALE, X_ZERO, w, *parameters, *geometry, *ending
    return lambda: ops.qconv2d_pointwise(*given).permute(0, 2, 3, 1)


SIDES = {"ours": ours, "ONNX Runtime": by_onnx_runtime, "oneDNN": by_onednn}


def exact(layer: Layer, x: Any, w: Any, scale: Any) -> Any:
    x, w = torch.from_numpy(x).double() - X_ZERO, torch.from_numpy(w).double()
    if layer.side:
        sums = torch.conv2d(x.movedim(3, 1), w, None, layer.stride, layer.taps // 2).movedim(1, 3)
    else:
        sums = x @ w.T
    return (sums.numpy() * X_SCALE * scale + Y_ZERO).clip(0, 255)


def microseconds(layer: Layer) -> dict[str, float]:
    generator, axes = np.random.default_rng(0), 2 * bool(layer.side)
    x = generator.integers(0, 256, (layer.batch, *[layer.side] * axes, layer.inputs), np.uint8)
    w = generator.integers(-64, 64, (layer.outputs, layer.inputs, *[layer.taps] * axes), np.int8)
    scale = (generator.uniform(0.5, 1, len(w)) / w[0].size ** 0.5).astype(np.float32)
    calls = {name: side(layer, x, w, scale) for name, side in SIDES.items()}
    truth = exact(layer, x, w, scale)
    for name, call in calls.items():
        if (error := abs(np.asarray(call()) - truth).max()) > 1:
            sys.exit(f"{name} is off by {error:.2g} steps")
    return {
        name: t * 1e6 for name, t in seconds_each(calls, lambda: None, 2 * PAUSE_SECONDS).items()
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    gains = []
    for name, layer in LAYERS.items():
        found = microseconds(layer)
        print(f"{name}:", *(f"{side} {t:.0f}" for side, t in found.items()), flush=True)
        own = found.pop("ours")
        gains.append(min(found.values()) / own)
    print(f"over the faster peer: {statistics.geometric_mean(gains):.2f}")


if __name__ == "__main__":
    main()

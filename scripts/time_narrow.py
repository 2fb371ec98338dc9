"""Times `tw.Matmul` with narrow weights beside its peers, and checks each result in float64.

    python scripts/time_narrow.py --device cuda

On a GPU the activations are bfloat16, calls replay from a CUDA graph, and the weights rotate past
the L2 cache. The peers are cuBLAS in bfloat16 and PyTorch's int4 kernel. On a CPU they are float32,
and the peers are our own float32 layer and ONNX Runtime's `MatMulNBits`.
"""

import argparse
import copy
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from model_trials import PAUSE_SECONDS, captured, seconds_each
from torch import Tensor

import tilewright as tw
from tilewright.bench.engines import in_onnx_runtime

SHAPES = ["4096x14336", "4096x4096", "2048x8192"]
ROTATED_BYTES = 130e6

Layer = Callable[[Tensor], Tensor]


def codes_of(q: tw.Quantized) -> Tensor:
    if q.packed_axis is None:
        return q.values.double()
    return torch.stack([q.values & 15, q.values >> 4], 1).flatten(0, 1).double()


def dequantised(q: tw.Quantized) -> Tensor:
    codes = codes_of(q)
    zero_point, scale = (
        x.double().repeat_interleave(len(codes) // len(x), 0) if isinstance(x, Tensor) else x
        for x in (q.zero_point, q.scale)
    )
    return (codes - zero_point) * scale


def by_onnx_runtime(q: tw.Quantized) -> Layer:
    from onnx import TensorProto, helper, numpy_helper

    (groups, columns), zero = q.scale.shape, q.zero_point.T
    arrays = {
        "codes": q.values.T.reshape(columns, groups, -1),
        "scale": q.scale.T.flatten(),
        "zero": (zero[:, 0::2] | zero[:, 1::2] << 4).flatten(),
    }
    sizes = {"K": 2 * len(q.values), "N": columns, "bits": 4, "block_size": q.group_size}
    node = helper.make_node("MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", **sizes)
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    weights = [numpy_helper.from_array(array.numpy(), name) for name, array in arrays.items()]
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "narrow", x, y, weights)
    model = helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString()
    feeds: dict[str, Any] = {}
    run = in_onnx_runtime(model, feeds, tw.get_num_threads(), is_alone=False)

    def layer(x: Tensor) -> Tensor:
        feeds["x"] = x.numpy()
        return torch.from_numpy(run()[0])

    return layer


def by_pytorch(q: tw.Quantized) -> Layer:
    swapped = (q.values << 4 | q.values >> 4).T.contiguous()
    pairs = torch.stack([q.scale, (8.0 - q.zero_point) * q.scale], -1).bfloat16().contiguous()
    packed = torch._convert_weight_to_int4pack(swapped, 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, q.group_size, pairs)


def sides(q: tw.Quantized, w: Tensor) -> Iterator[tuple[str, Callable[[], Layer], int]]:
    """Each one's name, what makes a layer with weights of its own, and their bytes."""
    yield "ours", partial(tw.Matmul, q), q.values.nbytes
    if w.is_cuda:
        yield (
            "cuBLAS",
            lambda: partial(torch.matmul, other=copy.deepcopy(w.bfloat16())),
            2 * w.numel(),
        )
    else:
        yield "float32", partial(tw.Matmul, w.float()), 4 * w.numel()
    if q.packed_axis:
        name, make = ("PyTorch", by_pytorch) if w.is_cuda else ("ONNX Runtime", by_onnx_runtime)
        yield name, partial(make, q), q.values.nbytes


def microseconds(layers: dict[str, list[Layer]], x: Tensor, truth: Tensor) -> dict[str, float]:
    calls: dict[str, Any] = {}
    for name, own in layers.items():
        call = partial(lambda each: [layer(x) for layer in each][-1], own)
        error = (call() - truth).norm() / truth.norm()
        if not error < (1e-2 if x.is_cuda else 1e-5):
            sys.exit(f"{name} is off by {error:.2g}")
        calls[name] = captured(call)[0] if x.is_cuda else call
    wait, pause = (torch.cuda.synchronize, 0) if x.is_cuda else (lambda: None, 5 * PAUSE_SECONDS)
    return {
        name: t / len(layers[name]) * 1e6 for name, t in seconds_each(calls, wait, pause).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="each is KxN")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 64, 256])
    parser.add_argument("--types", nargs="+", default=["int4", "int8", "float8"])
    options = parser.parse_args()
    if is_gpu := options.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    torch.set_default_device(options.device)
    for dtype in options.types:
        gains: dict[int, list[float]] = {rows: [] for rows in options.rows}
        for shape in options.shapes:
            terms, columns = map(int, shape.split("x"))
            q = tw.quantize(torch.randn(columns, terms).T, dtype)
            w = dequantised(q)
            layers = {
                name: [make() for _ in range(math.ceil(ROTATED_BYTES / size) if is_gpu else 1)]
                for name, make, size in sides(q, w)
            }
            for rows in options.rows:
                x = torch.randn(rows, terms, dtype=torch.bfloat16 if is_gpu else torch.float32)
                found = microseconds(layers, x, x.double() @ w)
                print(dtype, shape, f"{rows} rows:", *(f"{n} {t:.1f}" for n, t in found.items()))
                ours = found.pop("ours")
                gains[rows].append(min(found.values()) / ours)
        means = (f"{statistics.geometric_mean(each):.2f} at {rows}" for rows, each in gains.items())
        print(f"{dtype} over the fastest peer:", ", ".join(means), flush=True)


if __name__ == "__main__":
    main()

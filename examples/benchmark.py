"""Times the tutorials beside PyTorch, and the matmul beside `tw.matmul` and Triton too.

python -m examples.benchmark cpu     # float32, or add --dtype bfloat16
python -m examples.benchmark cuda    # bfloat16
"""

import argparse
import importlib.util
from functools import partial

import tilewright as tw
from examples.attention import attention
from examples.convolution import convolution
from examples.matmul import matmul
from examples.mlp import mlp
from examples.pooled_convolution import pooled_convolution
from tilewright.bench.devices import device_for
from tilewright.bench.timing import Contender, pin_threads, time_side_by_side

pin_threads()  # before PyTorch starts its own

import torch  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

# M, N and K: square, ragged, and with a long sum. Then batch, side, channels in and channels out.
PRODUCTS = {
    "cpu": [(1024, 1024, 1024), (1000, 777, 555), (64, 96, 40000)],
    "cuda": [(4096, 4096, 4096), (3000, 5000, 1000), (256, 256, 65536)],
}
CONVOLUTIONS = {"cpu": [(4, 28, 128, 128)], "cuda": [(64, 28, 128, 128), (64, 14, 256, 256)]}
POOLINGS = {
    "cpu": [(8, 56, 256, 128), (8, 28, 512, 256), (8, 112, 64, 64)],
    "cuda": [(64, 56, 256, 128), (64, 28, 512, 256), (64, 112, 64, 64)],
}
# Batch, heads, length and size; then rows, and the widths of the three layers.
ATTENTIONS = {"cpu": [(1, 8, 1500, 64)], "cuda": [(16, 8, 1500, 64), (1, 24, 4608, 128)]}
MLPS = {"cpu": [(25088, 96, 384, 96)], "cuda": [(200704, 96, 384, 96), (50176, 192, 768, 192)]}


def returning(kernel, shape, **constants):
    """Each contender allocates its result."""

    def call(*arrays):
        result = arrays[0].new_empty(shape)
        kernel(*arrays, result, **constants)
        return result

    return call


def torch_convolution(x, w, bias=None, padding=0):
    return functional.conv2d(x.permute(0, 3, 1, 2), w, bias, padding=padding).permute(0, 2, 3, 1)


def torch_pooled(x, w, bias):
    pooled = functional.avg_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    return torch_convolution(pooled, w, bias).relu_()


def our_attention(q, k, v):
    attention(q, k, v, q.shape[-1] ** -0.5, out := torch.empty_like(q))
    return out


def torch_attention(q, k, v):
    """By cuDNN, where that can take it."""
    with sdpa_kernel(
        [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], True
    ):
        return functional.scaled_dot_product_attention(q, k, v)


def torch_mlp(x, w1, bias, w2):
    return functional.gelu(torch.addmm(bias, x, w1)) @ w2


def for_torch(w):
    """From (R, S, C, O), outside the timing."""
    return w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)


def races(target, random):
    """A title, and the contenders: ours, then PyTorch, then any other."""
    for m, n, k in PRODUCTS[target]:
        arrays = random(m, k), random(k, n)
        functions = {"ours": returning(matmul, (m, n)), "PyTorch": torch.matmul}
        functions["tw.matmul"] = tw.matmul
        if target == "cuda" and importlib.util.find_spec("triton"):
            from examples.triton_matmul import triton_matmul

            functions["Triton"] = triton_matmul
        yield (
            f"matmul {m}x{k}:{k}x{n}",
            {name: Contender(f, arrays) for name, f in functions.items()},
        )
    for n, side, c, o in CONVOLUTIONS[target]:
        x, w = random(n, side, side, c), random(3, 3, c, o)
        ours = Contender(returning(convolution, (n, side, side, o), padding=1), (x, w))
        theirs = Contender(partial(torch_convolution, padding=1), (x, for_torch(w)))
        yield f"3x3 convolution {n}x{side}x{side}x{c} to {o}", {"ours": ours, "PyTorch": theirs}
    for n, side, c, o in POOLINGS[target]:
        x, w, bias = random(n, side, side, c), random(c, o), random(o)
        ours = Contender(returning(pooled_convolution, (n, side // 2, side // 2, o)), (x, w, bias))
        theirs = Contender(torch_pooled, (x, for_torch(w[None, None]), bias))
        yield f"pooled convolution {n}x{side}x{side}x{c} to {o}", {"ours": ours, "PyTorch": theirs}
    for batch, heads, length, size in ATTENTIONS[target]:
        arrays = [random(batch, length, heads, size).transpose(1, 2) for _ in range(3)]
        functions = {"ours": our_attention, "PyTorch": torch_attention}
        contenders = {name: Contender(f, arrays) for name, f in functions.items()}
        yield f"attention {batch}x{heads}x{length}x{size}", contenders
    for m, k, h, n in MLPS[target]:
        arrays = random(m, k), random(k, h), random(h), random(h, n)
        functions = {"ours": returning(mlp, (m, n)), "PyTorch": torch_mlp}
        yield (
            f"MLP {m} rows, {k} to {h} to {n}",
            {name: Contender(f, arrays) for name, f in functions.items()},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=PRODUCTS)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"))
    options = parser.parse_args()
    target = options.target
    dtype = getattr(torch, options.dtype or ("float32" if target == "cpu" else "bfloat16"))
    limit = 1e-5 if dtype is torch.float32 else 5e-3
    device, torch.backends.cudnn.benchmark = device_for(target), True
    print(f"{device.name}, {dtype}, PyTorch {torch.__version__}")

    def random(*shape):
        return torch.randn(shape, dtype=dtype, device=target)

    for title, contenders in races(target, random):
        peer = contenders["PyTorch"]
        want = peer.function(*(x.double() for x in peer.arrays))
        size_bytes = sum(x.nbytes for x in peer.arrays) + want.numel() * dtype.itemsize
        timings = time_side_by_side(list(contenders.values()), device, size_bytes)
        print(title)
        for name, timing in zip(contenders, timings, strict=True):
            error = float((timing.result - want).norm() / want.norm())
            speed = f"{timing.seconds * 1e6:10.1f} us, {timing.seconds / timings[0].seconds:.2f}"
            verdict = f"error {error:.1e}" + " WRONG" * (not error <= limit)
            print(f"  {name:10}{speed} of our time, {verdict}", flush=True)


if __name__ == "__main__":
    main()

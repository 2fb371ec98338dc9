"""Classify a photograph with a pretrained ResNet-18, running on tilewright's kernels.

    pip install ".[examples]"
    python examples/classify.py photo.jpg [--device cuda]

Each convolution is one `tw.Conv`: its batch norm is folded into the weights, and the bias, the
residual and the ReLU are fused into the kernel. PyTorch holds the arrays and does the two poolings.
It also runs the unfolded network in float32, and the exit status is 1 if the top fives differ.
Classes are shown by name if timm is installed, and by their ImageNet number otherwise.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

import tilewright as tw

MODEL = "timm/resnet18.a1_in1k"
# How the model was trained to see a picture.
SIDE, CROPPED_SHARE = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORM_EPSILON = 1e-5

Weights = dict[str, Tensor]


class PlainLayers:
    """The layers as PyTorch runs them, in float32 on the CPU."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def convolve(
        self, x: Tensor, conv: str, norm: str, stride: int, relu: bool, skip: Tensor | None = None
    ) -> Tensor:
        w = self.weights[f"{conv}.weight"]
        y = functional.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        y = functional.batch_norm(y, *norm_parameters(self.weights, norm), eps=NORM_EPSILON)
        y = y if skip is None else y + skip
        return y.relu() if relu else y

    def score(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weights["fc.weight"], self.weights["fc.bias"])


class FusedLayers:
    """The same layers, one tilewright call each. A layer is built when it is first reached."""

    def __init__(self, weights: Weights, device: str, dtype: torch.dtype) -> None:
        self.weights, self.device, self.dtype = weights, device, dtype
        self.layers: dict[str, tw.Conv] = {}
        self.schedules: dict[str, str] = {}

    def convolve(
        self, x: Tensor, conv: str, norm: str, stride: int, relu: bool, skip: Tensor | None = None
    ) -> Tensor:
        operands = () if skip is None else (skip,)
        if conv not in self.layers:
            mean, variance, gain, shift = norm_parameters(self.weights, norm)
            scale = gain / (variance + NORM_EPSILON).sqrt()
            w = self.weights[f"{conv}.weight"] * scale[:, None, None, None]
            activation = tw.relu if skip is None else lambda y, skip: tw.relu(y + skip)
            self.layers[conv] = tw.Conv(
                w.to(self.device, self.dtype),
                (shift - mean * scale).to(self.device),
                stride=stride,
                padding=w.shape[-1] // 2,
                epilogue=activation if relu else None,
            )
            self.schedules[conv] = tw.explain(self.layers[conv], x, operands=operands).schedule
        return self.layers[conv](x, operands=operands)

    def score(self, features: Tensor) -> Tensor:
        w = self.weights["fc.weight"].to(self.device, self.dtype).T.contiguous()
        bias = self.weights["fc.bias"].to(self.device)
        self.schedules["fc"] = tw.explain(tw.matmul, features, w, bias).schedule
        return tw.matmul(features, w, bias)


def norm_parameters(weights: Weights, norm: str) -> list[Tensor]:
    return [weights[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias")]


def resnet18(x: Tensor, layers: PlainLayers | FusedLayers) -> Tensor:
    """The probability of each class, for a batch of one."""
    x = layers.convolve(x, "conv1", "bn1", stride=2, relu=True)
    x = functional.max_pool2d(x, 3, stride=2, padding=1)
    for stage in (1, 2, 3, 4):
        for block in (0, 1):
            name = f"layer{stage}.{block}"
            stride = 2 if stage > 1 and block == 0 else 1
            skip = x
            if stride == 2:
                down = f"{name}.downsample"
                skip = layers.convolve(x, f"{down}.0", f"{down}.1", stride, relu=False)
            x = layers.convolve(x, f"{name}.conv1", f"{name}.bn1", stride, relu=True)
            x = layers.convolve(x, f"{name}.conv2", f"{name}.bn2", stride=1, relu=True, skip=skip)
    return layers.score(x.mean((2, 3)))[0].float().softmax(0).cpu()


def load_photograph(path: Path) -> Tensor:
    """The picture's centre, normalised, as (1, 3, 224, 224) with channels last in memory."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    border = (1 - CROPPED_SHARE) / 2
    image = ImageOps.fit(image, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=border)
    pixels = (np.asarray(image) / 255 - MEAN) / DEVIATION
    return torch.from_numpy(pixels).float()[None].permute(0, 3, 1, 2)


def load_weights(path: Path | None) -> Weights:
    if path is None:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(MODEL, "model.safetensors"))
    return {name: tensor.float() for name, tensor in load_file(path).items()}


def class_namer() -> Callable[[int], str]:
    if importlib.util.find_spec("timm") is None:
        return lambda index: f"class {index}"
    from timm.data import ImageNetInfo

    classes = ImageNetInfo()
    return lambda index: f"{index} {classes.index_to_description(index).split(',')[0]}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda is float16")
    parser.add_argument("--weights", type=Path, help=f"a safetensors file, in place of {MODEL}")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, "PyTorch finds no CUDA device\n")
    try:
        x, weights = load_photograph(arguments.photograph), load_weights(arguments.weights)
        theirs = resnet18(x, PlainLayers(weights)).topk(5)
    except (OSError, SafetensorError) as error:
        parser.exit(2, f"cannot load the photograph or the weights: {error}\n")
    except KeyError as error:
        parser.exit(2, f"these are not ResNet-18's weights: {error} is missing\n")

    dtype = torch.float16 if arguments.device == "cuda" else torch.float32
    layers = FusedLayers(weights, arguments.device, dtype)
    ours = resnet18(x.to(arguments.device, dtype), layers).topk(5)

    for name, schedule in layers.schedules.items():
        print(f"{name:24}{schedule}")
    name_of = class_namer()
    print(f"\n{f'tilewright, {dtype} on {arguments.device}':40}PyTorch, {torch.float32} on cpu")
    for rank in range(5):
        left, right = (
            f"{float(top.values[rank]):7.2%}  {name_of(int(top.indices[rank]))}"
            for top in (ours, theirs)
        )
        print(f"{left:40}{right}")
    agree = torch.equal(ours.indices, theirs.indices)
    print("\nThe top five agree." if agree else "\nThe top five DIFFER.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())

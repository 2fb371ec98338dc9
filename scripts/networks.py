"""The six networks that `time_models.py` runs, written as their users would write them."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, max_pool3d, relu

CLASSES = 1000


def conv_norm(
    inputs: int,
    outputs: int,
    taps: int,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] | None = nn.ReLU,
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu" if activation else "linear")
    layers = [conv, nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers, *([activation(inplace=True)] if activation else []))


def classifier(layers: list[nn.Module], width: int, *before: nn.Module) -> nn.Module:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), *before, nn.Linear(width, CLASSES)
    return nn.Sequential(*layers, *head)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, *middle: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*middle)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or inputs != outputs:
            self.shortcut = conv_norm(inputs, outputs, 1, stride, activation=None)

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        y += self.shortcut(x)
        return relu(y, inplace=True)


def resnet50() -> nn.Module:
    layers, inputs = [conv_norm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(depth):
            stride = 2 if block == 0 and width > 64 else 1
            branch = conv_norm(inputs, width, 1), conv_norm(width, width, 3, stride)
            last = conv_norm(width, 4 * width, 1, activation=None)
            layers.append(Bottleneck(inputs, 4 * width, stride, *branch, last))
            inputs = 4 * width
    return classifier(layers, inputs)


class Excitation(nn.Module):
    def __init__(self, width: int, narrow: int) -> None:
        super().__init__()
        self.squeeze, self.expand = nn.Conv2d(width, narrow, 1), nn.Conv2d(narrow, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.expand(relu(self.squeeze(x.mean((2, 3), keepdim=True)))).sigmoid()


def regnet_y_4gf() -> nn.Module:
    layers, inputs = [conv_norm(3, 32, 3, 2)], 32
    for width, depth in ((128, 2), (192, 6), (512, 12), (1088, 2)):
        for block in range(depth):
            stride = 1 if block else 2
            branch = conv_norm(inputs, width, 1), conv_norm(width, width, 3, stride, width // 64)
            last = Excitation(width, inputs // 4), conv_norm(width, width, 1, activation=None)
            layers.append(Bottleneck(inputs, width, stride, *branch, *last))
            inputs = width
    return classifier(layers, inputs)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mobilenet_v2() -> nn.Module:
    layers, inputs = [conv_norm(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, depth, first_stride in stages:
        for block in range(depth):
            wide, stride = inputs * (6 if width > 16 else 1), 1 if block else first_stride
            branch = [conv_norm(inputs, wide, 1, activation=nn.ReLU6)] if wide > inputs else []
            branch.append(conv_norm(wide, wide, 3, stride, wide, nn.ReLU6))
            branch.append(conv_norm(wide, width, 1, activation=None))
            layers.append(Residual(*branch) if block else nn.Sequential(*branch))
            inputs = width
    return classifier([*layers, conv_norm(inputs, 1280, 1, activation=nn.ReLU6)], 1280)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width, eps=1e-6), *wide)
        self.gain = nn.Parameter(torch.full((width, 1, 1), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * self.mlp(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + x


def convnext_tiny() -> nn.Module:
    layers = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96, eps=1e-6)]
    for width, depth in ((96, 3), (192, 3), (384, 9), (768, 3)):
        if width > 96:
            layers += ChannelNorm(width // 2, eps=1e-6), nn.Conv2d(width // 2, width, 2, 2)
        layers += (ConvNeXtBlock(width) for _ in range(depth))
    return classifier(layers, 768, nn.LayerNorm(768, eps=1e-6))


def double_conv(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        conv = nn.Conv3d(channels, outputs, 3, padding=1, bias=False)
        layers += conv, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), labels: int = 4) -> None:
        super().__init__()
        rising = list(pairwise(widths[::-1]))
        self.down = nn.ModuleList(double_conv(*pair) for pair in pairwise((1, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(*pair, 2, 2) for pair in rising)
        self.merge = nn.ModuleList(double_conv(*pair) for pair in rising)
        self.head = nn.Conv3d(widths[0], labels, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(max_pool3d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class HifiGan(nn.Module):
    """The V1 generator, with its weight norm removed."""

    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.first = nn.Conv1d(80, width, 7, padding=3)
        self.up, self.fields = nn.ModuleList(), nn.ModuleList()
        for rate in (8, 8, 2, 2):
            self.up.append(nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2))
            width //= 2
            self.fields.append(nn.ModuleList(self._field(width, taps) for taps in (3, 7, 11)))
        self.last = nn.Conv1d(width, 1, 7, padding=3)

    @staticmethod
    def _field(width: int, taps: int) -> nn.Module:
        def half(step: int) -> tuple[nn.Module, nn.Module]:
            return nn.LeakyReLU(0.1), nn.Conv1d(width, width, taps, 1, step * (taps // 2), step)

        return nn.Sequential(*(Residual(*half(step), *half(1)) for step in (1, 3, 5)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for up, (narrow, middle, wide) in zip(self.up, self.fields, strict=True):
            x = up(leaky_relu(x, 0.1))
            x = (narrow(x) + middle(x) + wide(x)) / 3
        return self.last(leaky_relu(x)).tanh()


class Network(NamedTuple):
    """The shapes are those of its input."""

    make: Callable[[], nn.Module]
    gpu_inference: tuple[int, ...] = (64, 3, 224, 224)
    gpu_training: tuple[int, ...] = (64, 3, 224, 224)
    cpu: tuple[tuple[int, ...], ...] = ((1, 3, 224, 224), (16, 3, 224, 224))


NETWORKS = {
    "resnet50": Network(resnet50),
    "mobilenet_v2": Network(mobilenet_v2),
    "convnext_tiny": Network(convnext_tiny),
    "regnet_y_4gf": Network(regnet_y_4gf),
    "unet3d": Network(UNet3d, (1, 1, 128, 128, 128), (1, 1, 128, 128, 128), ((1, 1, 48, 48, 48),)),
    "hifigan": Network(HifiGan, (16, 80, 256), (16, 80, 32), ((1, 80, 64),)),
}

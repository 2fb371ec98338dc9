"""Export a pretrained ResNet-50 for classify.c, which then needs no Python.

pip install timm
python examples/export_resnet.py      # writes resnet50.h, .o and .weights, and classes.txt
cc -O2 -fopenmp -I. examples/classify.c resnet50.o -lm -o classify
./classify photo.ppm
"""

from pathlib import Path

import torch
from torch import Tensor, nn

import tilewright as tw
import tilewright.torch

MODEL, SIDE = "resnet50.a1_in1k", 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class OnPixels(nn.Module):
    """Takes bytes of red, green and blue, as a picture has them, and returns probabilities."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.mean, self.deviation = network, *torch.tensor([MEAN, DEVIATION]) * 255

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels - self.mean) / self.deviation
        return self.network(x.permute(2, 0, 1)[None])[0].softmax(0)


def export(network: nn.Module, classes: list[str], folder: Path) -> list[Path]:
    model = tilewright.torch.optimize(OnPixels(network).eval(), freeze=True)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in classes))
    pixels = torch.zeros(SIDE, SIDE, 3, dtype=torch.uint8)
    return tw.explain(model, pixels).export(folder / "resnet50")


if __name__ == "__main__":
    import timm

    names = timm.data.ImageNetInfo().label_descriptions()
    print(*export(timm.create_model(MODEL, pretrained=True), names, Path()), sep="\n")

"""A small convolutional backbone, for short runs from scratch."""

from itertools import pairwise
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.models.encoder import Architecture, PixelMaskedEncoder


class ConvNetSpec(Architecture):
    kind: Literal["convnet"] = "convnet"
    widths: tuple[PositiveInt, ...] = (32, 64, 128, 256)
    channels: PositiveInt = 3

    def build(self) -> "ConvNet":
        return ConvNet(self)


def named_convnet(name: str, image_size: int, channels: int) -> ConvNetSpec | None:
    return ConvNetSpec(channels=channels) if name == "convnet" else None


class ConvNet(PixelMaskedEncoder):
    """One 3x3 convolution at each scale: on a CPU, seeing more images beats being deeper."""

    def __init__(self, spec: ConvNetSpec) -> None:
        super().__init__()
        self.width, self.channels = spec.widths[-1], spec.channels
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(before, after, 3, stride=2 if depth else 1, padding=1, bias=False),
                    nn.BatchNorm2d(after),
                    nn.ReLU(inplace=True),
                )
                for depth, (before, after) in enumerate(pairwise((spec.channels, *spec.widths)))
            )
        )

    def features(self, images: Tensor) -> Tensor:
        for block in self.blocks:
            images = self._run(block, images)
        return images.mean(dim=(2, 3), dtype=torch.float32)

    def stages(self) -> list[list[nn.Parameter]]:
        return [list(block.parameters()) for block in self.blocks]

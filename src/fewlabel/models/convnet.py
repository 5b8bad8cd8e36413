"""A small convolutional backbone, for short runs from scratch."""

from itertools import pairwise
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.models.encoder import Architecture, Layer, PixelMaskedEncoder, last_stages, mean_cell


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

    @property
    def layers(self) -> list[Layer]:
        return last_stages(len(self.blocks))

    def forward_intermediates(self, images: Tensor) -> tuple[Tensor, dict[Layer, Tensor]]:
        maps, means = images.contiguous(memory_format=torch.channels_last), []
        for block in self.blocks:
            maps = block(maps)
            means.append(mean_cell(maps))
        return means[-1], {layer: means[layer.depth - 1] for layer in self.layers}

    def stages(self) -> list[list[nn.Parameter]]:
        return [list(block.parameters()) for block in self.blocks]

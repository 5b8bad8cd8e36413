"""A small convolutional backbone, for short runs from scratch."""

from itertools import pairwise
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.models.encoder import (
    Architecture,
    Layer,
    PixelMaskedEncoder,
    TimmModel,
    last_stages,
    mean_cell,
)

# No timm model is just our four layers, but this one begins with them.
_TIMM_NAME, _TIMM_ARGUMENTS = "darknet17", {"act_layer": "relu", "output_stride": 8}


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

    @torch.no_grad()
    def to_timm(self, image_size: int) -> TimmModel:
        """A DarkNet whose other layers change nothing. Its features are ours, and then zeros."""
        import timm

        model = timm.create_model(
            _TIMM_NAME, in_chans=self.channels, num_classes=0, **_TIMM_ARGUMENTS
        )
        for stage in model.stages:
            for block in stage.blocks:
                nn.init.zeros_(block.conv2.bn.weight)  # the residual branch adds nothing
        layers = [model.stem.conv1, *(stage.conv_down for stage in model.stages)]
        for layer in layers:
            nn.init.dirac_(layer.conv.weight)  # passes its input on
            layer.bn.running_var -= layer.bn.eps
        for layer, block in zip(layers, self.blocks, strict=False):
            nn.init.zeros_(layer.conv.weight)
            theirs = nn.Sequential(layer.conv, layer.bn).state_dict()
            for name, ours in block.state_dict().items():
                theirs[name][tuple(map(slice, ours.shape))] = ours
        return TimmModel(_TIMM_NAME, _TIMM_ARGUMENTS, model.state_dict())

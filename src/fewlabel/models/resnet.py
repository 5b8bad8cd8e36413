"""ResNet-18 and -34, which compute what timm's do and are saved as timm's are.

The default model has one, and importing timm would take longer than all else that `predict` does.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval as fused

from fewlabel.models.encoder import Layer, PixelMaskedEncoder, TimmModel, last_stages, mean_cell
from fewlabel.models.int8 import Bytes, Convolution, is_close, to_bytes

RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}  # in each stage
_WIDTHS = (64, 128, 256, 512)


def _convolution(before: int, after: int, side: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(before, after, side, stride, padding=side // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class BasicBlock(nn.Module):
    drop = 0.0  # the chance, in training, that an image goes without the branch

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before  # a block that doubles the width halves the maps
        self.conv1, self.bn1 = _convolution(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = _convolution(after, after, 3, 1), nn.BatchNorm2d(after)
        nn.init.zeros_(self.bn2.weight)  # a new block passes its input on
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([_convolution(before, after, 1, stride), nn.BatchNorm2d(after)])
        self.act2 = nn.ReLU(inplace=True)

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        if self.drop:
            kept = F.dropout(torch.ones_like(branch[:, :1, :1, :1]), self.drop, self.training)
            branch = branch * kept
        return self.act2(branch.add_(self.downsample(maps)))


class Int8BasicBlock(nn.Module):
    """A block whose convolutions are in integers, within the ranges that `maps` reach.

    The residual sum stays in floats, so that the rounding does not pile up.
    """

    def __init__(self, block: BasicBlock, maps: Tensor) -> None:
        super().__init__()
        first, second = fused(block.conv1, block.bn1), fused(block.conv2, block.bn2)
        given = Bytes.after_relu(maps, first.weight)
        hidden = Bytes.after_relu(first(maps).relu(), second.weight)
        self.steps = given.steps[:, None, None]
        self.conv1, self.conv2 = Convolution(first, given, hidden), Convolution(second, hidden)
        self.downsample = Convolution(fused(*block.downsample), given) if block.downsample else None

    def forward(self, maps: Tensor) -> Tensor:
        given = to_bytes((maps / self.steps).add_(0.5))
        branch = self.conv2(self.conv1(given))
        return branch.add_(self.downsample(given) if self.downsample else maps).relu_()


class ResNet(PixelMaskedEncoder):
    width = _WIDTHS[-1]

    def __init__(self, name: str, channels: int) -> None:
        super().__init__()
        self.name, self.channels = name, channels
        parts = OrderedDict[str, nn.Module](
            conv1=_convolution(channels, _WIDTHS[0], 7, 2),
            bn1=nn.BatchNorm2d(_WIDTHS[0]),
            act1=nn.ReLU(inplace=True),
            maxpool=nn.MaxPool2d(3, 2, padding=1),
        )
        stages = zip(pairwise([_WIDTHS[0], *_WIDTHS]), RESNET_BLOCKS[name], strict=True)
        for depth, ((before, after), count) in enumerate(stages, start=1):
            blocks = (BasicBlock(after if later else before, after) for later in range(count))
            parts[f"layer{depth}"] = nn.Sequential(*blocks)
        self.model = nn.Sequential(parts)

    @property
    def _blocks(self) -> list[BasicBlock]:
        return [each for each in self.modules() if isinstance(each, BasicBlock)]

    def features(self, images: Tensor) -> Tensor:
        *_, last = self._stage_outputs(images)
        return mean_cell(last)

    @property
    def layers(self) -> list[Layer]:
        return last_stages(1 + len(_WIDTHS))  # timm counts the stem

    def forward_intermediates(self, images: Tensor) -> tuple[Tensor, dict[Layer, Tensor]]:
        maps = self._stage_outputs(images.contiguous(memory_format=torch.channels_last))
        means = [*map(mean_cell, maps)]
        return means[-1], dict(zip(self.layers, means, strict=True))

    def _stage_outputs(self, maps: Tensor) -> Iterator[Tensor]:
        for part in self.model:
            if isinstance(part, nn.Sequential):
                for block in part:
                    maps = self._run(block, maps)
                yield maps
            else:  # of the stem
                maps = part(maps)

    def stages(self) -> list[list[nn.Parameter]]:
        return [list(part.parameters()) for part in (self.model[:2], *self._blocks)]

    def drop_paths(self, rate: float) -> None:
        for depth, block in enumerate(self._blocks):
            block.drop = rate * depth / (len(self._blocks) - 1)

    def in_int8(self, pictures: Tensor) -> "ResNet":
        conv, norm, relu, pool, *stages = self.model
        # The stem stays in floats. With the pooling first, the ReLU has a quarter of the work.
        model = nn.Sequential(fused(cast(nn.Conv2d, conv), cast(nn.BatchNorm2d, norm)), pool, relu)
        maps = model(pictures.contiguous(memory_format=torch.channels_last))
        for stage in stages:
            chosen = nn.Sequential()
            for block in stage.children():
                quick, exact = Int8BasicBlock(cast(BasicBlock, block), maps), block(maps)
                chosen.append(
                    quick if is_close(mean_cell(quick(maps)), mean_cell(exact)) else block
                )
                maps = exact
            model.append(chosen)
        other = copy.copy(self)
        other._modules = {"model": model}
        return other

    def to_timm(self, image_size: int) -> TimmModel:
        return TimmModel(self.name, {}, self.model.state_dict())

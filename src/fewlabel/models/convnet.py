"""Convolutional backbones: a small one for short runs from scratch, and any of timm's."""

from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.errors import InputError, first_line
from fewlabel.models.encoder import PixelMaskedEncoder
from fewlabel.models.winograd import use_winograd
from fewlabel.runtime.config import Settings


class ConvNetSpec(Settings):
    kind: Literal["convnet"] = "convnet"
    widths: tuple[PositiveInt, ...] = (32, 64, 128, 256)
    channels: PositiveInt = 3


class TimmSpec(Settings):
    kind: Literal["timm"] = "timm"
    name: str
    arguments: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    channels: PositiveInt = 3
    small_stem: bool = False  # a ResNet's 3x3 stem without pooling, as is usual at 32 px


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


class TimmBackbone(PixelMaskedEncoder):
    def __init__(self, spec: TimmSpec) -> None:
        import timm  # takes seconds, and the default path does not need it

        super().__init__()
        self.channels = spec.channels
        ours = {"num_classes": 0, "in_chans": spec.channels}
        self.model = timm.create_model(spec.name, **(spec.arguments | ours))
        if spec.small_stem:
            stem = self.model.conv1
            self.model.conv1 = nn.Conv2d(stem.in_channels, stem.out_channels, 3, 1, 1, bias=False)
            self.model.maxpool = nn.Identity()
        use_winograd(self.model)
        # Some backbones (MobileNet, VGG) widen their features after pooling.
        self.width = getattr(self.model, "head_hidden_size", None) or self.model.num_features
        config = self.model.pretrained_cfg
        self.only_size = config["input_size"][1:] if config.get("fixed_input_size") else None

    def features(self, images: Tensor) -> Tensor:
        if self.only_size:
            images = nn.functional.interpolate(images, self.only_size, mode="bilinear")
        return self._run(self.model, images)

    def checkpoint_activations(self) -> None:
        try:
            self.model.set_grad_checkpointing()
        except (AssertionError, AttributeError) as error:
            raise InputError(
                "timm cannot checkpoint this backbone's activations. Use --micro-batch instead."
            ) from error

    @torch.no_grad()
    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        super().require_size(size, option=option)
        was_training = self.training
        try:
            self.eval()(next(self.parameters()).new_zeros(1, self.channels, size, size))
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"This backbone cannot take images of {size} px ({first_line(error)}). "
                f"Set {option} to a larger size, such as 224."
            ) from error
        finally:
            self.train(was_training)

    def stages(self) -> list[list[nn.Parameter]]:
        from timm.models import group_parameters

        groups = group_parameters(self.model, self.model.group_matcher(), return_values=True)
        return [groups[depth] for depth in sorted(groups)]

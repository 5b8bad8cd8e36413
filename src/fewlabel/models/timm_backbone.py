"""Any of timm's models as an encoder. timm is imported late, since that takes seconds."""

import copy
import re
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.errors import InputError
from fewlabel.models.encoder import (
    LAST_PATCHES,
    PATCH_LAYERS,
    PATCHES,
    Architecture,
    Encoder,
    Layer,
    PixelMaskedEncoder,
    TimmModel,
    last_stages,
    mean_cell,
    normed_tokens,
    spread_layers,
)
from fewlabel.models.resnet import RESNET_BLOCKS, ResNet

# What lets a family of fixed-size models take any size, by the timm module that defines it.
_RESIZES_POSITIONS, _PADS_WINDOWS = {"dynamic_img_size": True}, {"strict_img_size": False}
_FOR_ANY_SIZE = {
    **dict.fromkeys(("vision_transformer", "deit", "eva"), _RESIZES_POSITIONS),
    **dict.fromkeys(
        ("swin_transformer", "swin_transformer_v2", "swin_transformer_v2_cr"), _PADS_WINDOWS
    ),
}


class TimmSpec(Architecture):
    kind: Literal["timm"] = "timm"
    name: str
    arguments: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    channels: PositiveInt = 3
    small_stem: bool = False  # a ResNet's 3x3 stem without pooling, as is usual at 32 px
    any_size: bool = (
        False  # where timm can. Before format 4, images were resized to the model's own
    )

    @property
    def needs_timm(self) -> bool:
        return bool(self.name not in RESNET_BLOCKS or self.arguments or self.small_stem)

    def build(self) -> Encoder:
        return TimmBackbone(self) if self.needs_timm else ResNet(self.name, self.channels)


def named_timm(name: str, image_size: int, channels: int) -> TimmSpec | None:
    """The timm model of this name, or a ResNet with a small stem; None for any other name."""
    if match := re.fullmatch(r"(resnet(?:18|34|50))/small-stem", name):
        return TimmSpec(name=match[1], channels=channels, small_stem=True)
    import timm

    if name not in timm.list_models():
        return None
    return TimmSpec(name=name, channels=channels, any_size=True)


class TimmBackbone(PixelMaskedEncoder):
    def __init__(self, spec: TimmSpec) -> None:
        import timm

        super().__init__()
        self.spec, self.channels = spec, spec.channels
        family = timm.models.model_entrypoint(spec.name.partition(".")[0]).__module__
        sizing = _FOR_ANY_SIZE.get(family.rpartition(".")[2], {}) if spec.any_size else {}
        self._arguments = spec.arguments | sizing
        self.model = self._create()
        # Some backbones (MobileNet, VGG) widen their features after pooling.
        self.width = getattr(self.model, "head_hidden_size", None) or self.model.num_features
        config = self.model.pretrained_cfg
        is_fixed = config.get("fixed_input_size") and not sizing
        own_size = spec.arguments.get("img_size", config["input_size"][1:])
        self.only_size = timm.layers.to_2tuple(own_size) if is_fixed else None
        self.has_one_size = bool(is_fixed and spec.any_size)
        self._is_vit = sizing == _RESIZES_POSITIONS
        if self._is_vit:
            self.patch_size = self.model.patch_embed.patch_size[0]
            self.finetuning_rate, self.finetuning_layer_decay = 1e-4, 0.75
        has_layers = hasattr(self.model, "forward_intermediates")
        places = getattr(self.model, "feature_info", []) if has_layers else []
        self._strides = [place["reduction"] for place in places]
        self.gives_patches = self._keeps_one_scale

    def _create(self, **more: float) -> Any:
        import timm

        ours = {"num_classes": 0, "in_chans": self.spec.channels}
        model = timm.create_model(self.spec.name, **(self._arguments | ours | more))
        if self.spec.small_stem:
            stem = model.conv1
            model.conv1 = nn.Conv2d(stem.in_channels, stem.out_channels, 3, 1, 1, bias=False)
            model.maxpool = nn.Identity()
        return model

    def drop_paths(self, rate: float) -> None:
        try:
            model = self._create(drop_path_rate=rate)  # timm makes those layers only if asked
        except TypeError as error:
            raise InputError(f"timm's {self.spec.name} has no --drop-path. Drop it.") from error
        model.load_state_dict(self.model.state_dict())
        self.model = model

    def features(self, images: Tensor) -> Tensor:
        return self._run(self.model, self._resized(images))

    def _resized(self, images: Tensor) -> Tensor:
        if self.only_size:
            return nn.functional.interpolate(images, self.only_size, mode="bilinear")
        return images

    @property
    def layers(self) -> list[Layer]:
        count = len(self._strides)
        return spread_layers(count) if self._keeps_one_scale else last_stages(count)

    @property
    def _keeps_one_scale(self) -> bool:
        return len(set(self._strides)) == 1

    def forward_intermediates(self, images: Tensor) -> tuple[Tensor, dict[Layer, Tensor]]:
        if not (layers := self.layers):
            return self(images), {}
        images = self._resized(images.contiguous(memory_format=torch.channels_last))
        # From the end, since some models count their stem and others do not.
        indices = [layer.depth - 1 - len(self._strides) for layer in layers]
        last, maps = self.model.forward_intermediates(images, indices=indices)
        output = self.model.forward_head(last)
        if not self._keeps_one_scale:
            return output, dict(zip(layers, map(mean_cell, maps), strict=True))
        tokens = [normed_tokens(each.flatten(2).mT) for each in maps]
        found = {layer: each.mean(dim=1) for layer, each in zip(layers, tokens, strict=True)}
        return output, found | {
            PATCHES: torch.cat(tokens[:PATCH_LAYERS], dim=2),
            LAST_PATCHES: tokens[-1],
        }

    def checkpoint_activations(self) -> None:
        try:
            self.model.set_grad_checkpointing()
        except (AssertionError, AttributeError) as error:
            raise InputError(
                "timm cannot checkpoint this backbone's activations. Use --micro-batch instead."
            ) from error

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        if self._is_vit:
            super().require_size(size, option=option)
        else:
            self._try_size(size, option=option)

    def heat_layers(self) -> list[nn.Module]:
        if self._is_vit:
            return [block.norm1 for block in self.model.blocks[-2:] if hasattr(block, "norm1")]
        return super().heat_layers()

    def at_fixed_size(self, height: int, width: int | None = None) -> "TimmBackbone":
        if not self._is_vit:
            return self
        fixed = copy.deepcopy(self)
        fixed.model.set_input_size(img_size=(height, width or height))
        return fixed

    def stages(self) -> list[list[nn.Parameter]]:
        from timm.models import group_parameters

        groups = group_parameters(self.model, self.model.group_matcher(), return_values=True)
        return [groups[depth] for depth in sorted(groups)]

    def to_timm(self, image_size: int) -> TimmModel:
        if self.spec.small_stem:
            return super().to_timm(image_size)
        if self.only_size and self.only_size[0] != image_size:
            raise InputError(
                f"timm's {self.spec.name} takes only {self.only_size[0]} px. Give that as "
                "--image-size, or use --format onnx."
            )
        return TimmModel(self.spec.name, self._arguments, self.model.state_dict())

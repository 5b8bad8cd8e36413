"""Any of timm's models as an encoder. timm is imported late, since that takes seconds."""

import re
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.errors import InputError, first_line
from fewlabel.models.encoder import (
    Architecture,
    Layer,
    PixelMaskedEncoder,
    TimmModel,
    Weights,
    last_stages,
    mean_cell,
    mean_token,
    spread_layers,
)
from fewlabel.models.pretrained import SUPPORTED, Pretrained, published_preprocessing
from fewlabel.models.vit_weights import convert_vit
from fewlabel.models.winograd import use_winograd


class TimmSpec(Architecture):
    kind: Literal["timm"] = "timm"
    name: str
    arguments: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    channels: PositiveInt = 3
    small_stem: bool = False  # a ResNet's 3x3 stem without pooling, as is usual at 32 px

    def build(self) -> "TimmBackbone":
        return TimmBackbone(self)


def named_timm(name: str, image_size: int, channels: int) -> TimmSpec | None:
    """The timm model of this name, or a ResNet with a small stem; None for any other name."""
    if match := re.fullmatch(r"(resnet(?:18|34|50))/small-stem", name):
        return TimmSpec(name=match[1], channels=channels, small_stem=True)
    import timm

    return TimmSpec(name=name, channels=channels) if name in timm.list_models() else None


class TimmBackbone(PixelMaskedEncoder):
    def __init__(self, spec: TimmSpec) -> None:
        import timm

        super().__init__()
        self.spec, self.channels = spec, spec.channels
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
        has_layers = hasattr(self.model, "forward_intermediates")
        places = getattr(self.model, "feature_info", []) if has_layers else []
        self._strides = [place["reduction"] for place in places]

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
        if self._keeps_one_scale:
            means = [mean_token(each.flatten(2).mT) for each in maps]
        else:
            means = [mean_cell(each) for each in maps]
        return self.model.forward_head(last), dict(zip(layers, means, strict=True))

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

    def to_timm(self, image_size: int) -> TimmModel:
        if self.spec.small_stem:
            return super().to_timm(image_size)
        if self.only_size and self.only_size[0] != image_size:
            raise InputError(
                f"timm's {self.spec.name} takes only {self.only_size[0]} px. Give that as "
                "--image-size, or use --format onnx."
            )
        return TimmModel(self.spec.name, self.spec.arguments, self.model.state_dict())


def read_timm(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    """The encoder in a timm checkpoint. A plain ViT becomes ours, which can drop patches."""
    import timm

    spec = TimmSpec(name=config["architecture"], arguments=config.get("model_args", {}))
    if not timm.is_model(spec.name):
        raise InputError(f"The installed timm does not know {spec.name!r}. Upgrade timm.")
    classes = {"num_classes": config["num_classes"]} if "num_classes" in config else {}
    model = timm.create_model(spec.name, **(spec.arguments | classes))
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The weights in {name} do not fit {spec.name}. {SUPPORTED}") from error
    model.reset_classifier(0)
    published = model.pretrained_cfg | config.get("pretrained_cfg", {})
    preprocessing = published_preprocessing(
        published["input_size"][-1], mean=published["mean"], std=published["std"]
    )
    if _is_plain_vit(model):
        heads, eps = model.blocks[0].attn.num_heads, model.norm.eps
        vit = convert_vit(model.state_dict(), heads=heads, norm_eps=eps, antialias_positions=True)
        return Pretrained(*vit, preprocessing)
    return Pretrained(spec, model.state_dict(prefix="model."), preprocessing)


def _is_plain_vit(model: Any) -> bool:
    """Whether our ViT, which can drop patches, computes what this timm model does."""
    from timm.layers import Mlp
    from timm.models.vision_transformer import Block, VisionTransformer

    if type(model) is not VisionTransformer or type(model.blocks[0]) is not Block:
        return False
    block = model.blocks[0]
    extras = (model.norm_pre, model.fc_norm, block.attn.q_norm)
    return (
        model.global_pool == "token"
        and (model.no_embed_class or not model.num_reg_tokens)
        and not hasattr(model.patch_embed, "backbone")
        and all(isinstance(extra, nn.Identity) for extra in extras)
        and type(block.mlp) is Mlp
        and type(block.mlp.act).__name__ == "GELU"
        and block.attn.qkv.bias is not None
    )

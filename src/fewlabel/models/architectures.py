"""From an architecture's name to its description, and from that to a network."""

import re
from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fewlabel.errors import InputError, some_of
from fewlabel.models.convnet import ConvNet, ConvNetSpec, TimmBackbone, TimmSpec
from fewlabel.models.encoder import Encoder
from fewlabel.models.vit import ViT, ViTSpec

EncoderSpec = Annotated[ViTSpec | ConvNetSpec | TimmSpec, Field(discriminator="kind")]

# Width, depth and heads.
_VIT_SIZES = {
    "mini": (128, 4, 4),
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
}


def named_spec(name: str, *, image_size: int, channels: int = 3) -> EncoderSpec:
    """Describe `convnet`, `vit-SIZE/PATCH` or a timm model, for training from scratch."""
    if name == "convnet":
        return ConvNetSpec(channels=channels)
    if match := re.fullmatch(rf"vit-({'|'.join(_VIT_SIZES)})/([1-9]\d*)", name):
        width, depth, heads = _VIT_SIZES[match[1]]
        patch_size = int(match[2])
        return ViTSpec(
            patch_size=patch_size,
            width=width,
            depth=depth,
            heads=heads,
            mlp_width=4 * width,
            grid=max(1, image_size // patch_size),
            channels=channels,
        )
    if match := re.fullmatch(r"(resnet(?:18|34|50))/small-stem", name):
        return TimmSpec(name=match[1], channels=channels, small_stem=True)
    import timm

    if name not in timm.list_models():
        raise InputError(
            f"Unknown architecture {name!r}. Use convnet, a timm name such as resnet50, "
            "resnet18/small-stem, or vit-SIZE/PATCH such as vit-small/16, where SIZE is one of "
            f"{some_of(_VIT_SIZES)}."
        )
    return TimmSpec(name=name, channels=channels)


def build_encoder(spec: EncoderSpec) -> Encoder:
    """A network with random weights."""
    if isinstance(spec, ViTSpec):
        return ViT(spec)
    return ConvNet(spec) if isinstance(spec, ConvNetSpec) else TimmBackbone(spec)


def load_encoder(spec: EncoderSpec, weights: Mapping[str, Tensor], *, source: object) -> Encoder:
    """A network with exactly these weights: one missing, extra or misshapen is an error."""
    encoder = build_encoder(spec)
    wanted = {name: tensor.shape for name, tensor in encoder.state_dict().items()}
    given = {name: tensor.shape for name, tensor in weights.items()}
    if wrong := sorted({name for name, _ in wanted.items() ^ given.items()}):
        raise InputError(
            f"The weights in {source} do not fit their architecture: {some_of(wrong, limit=3)} "
            "are missing, unexpected or of another shape. Use a complete, supported model."
        )
    encoder.load_state_dict(weights)
    return encoder


def with_channels(
    spec: EncoderSpec, encoder: Encoder, channels: int
) -> tuple[EncoderSpec, Encoder]:
    """An RGB encoder for another number of bands.

    The bands are shared out in order among red, green and blue, and the first layer sees the mean
    of each share. Neighbours in a spectrum are alike, so this keeps the most contrast between them.
    """
    if encoder.channels == channels:
        return spec, encoder
    if encoder.channels != 3:
        raise InputError(
            f"The model reads {encoder.channels} bands, and these images have {channels}. Pick "
            f"{encoder.channels} with --bands, or start from a model for colour pictures."
        )
    mix = torch.eye(channels).repeat_interleave(3, dim=0).view(3, channels, channels).mean(dim=1)
    spec = spec.model_copy(update={"channels": channels})
    with torch.device("meta"):
        wanted = build_encoder(spec).state_dict()
    weights = {
        name: weight
        if weight.shape == wanted[name].shape
        else torch.einsum("oc...,cb->ob...", weight.cpu(), mix)
        for name, weight in encoder.state_dict().items()
    }
    return spec, load_encoder(spec, weights, source="the model")

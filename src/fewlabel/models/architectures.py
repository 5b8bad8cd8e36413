"""The families of encoders. A new one is a file like timm_backbone.py, and its entries here."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewlabel.errors import InputError, some_of
from fewlabel.models.convnet import ConvNetSpec, named_convnet
from fewlabel.models.encoder import Architecture, Encoder, band_shares
from fewlabel.models.graph import GraphSpec
from fewlabel.models.identity import IdentitySpec
from fewlabel.models.timm_backbone import TimmSpec, named_timm
from fewlabel.models.vit import VIT_SIZES, ViTSpec, named_vit

# What model.json may hold.
SavedArchitecture = Annotated[
    ViTSpec | ConvNetSpec | TimmSpec | GraphSpec | IdentitySpec, Field(discriminator="kind")
]
# The recipe key `architecture`. timm comes last, since importing it takes seconds.
_BY_NAME = (named_convnet, named_vit, named_timm)


def named_spec(name: str, *, image_size: int, channels: int = 3) -> Architecture:
    """The architecture that a recipe names, for training from scratch."""
    for family in _BY_NAME:
        if spec := family(name, image_size, channels):
            return spec
    raise InputError(
        f"Unknown architecture {name!r}. Use convnet, a timm name such as resnet50, "
        "resnet18/small-stem, or vit-SIZE/PATCH such as vit-small/16, where SIZE is one of "
        f"{some_of(VIT_SIZES)}."
    )


class _WithoutRandomWeights(TorchFunctionMode):
    """Zeros take their place, since drawing them takes longer than loading the real ones."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", None) in ("normal_", "uniform_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        return function(*args, **kwargs)


def load_encoder(spec: Architecture, weights: Mapping[str, Tensor], *, source: object) -> Encoder:
    """A network with exactly these weights: one missing, extra or misshapen is an error."""
    with _WithoutRandomWeights():
        encoder = spec.build()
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
    spec: Architecture, encoder: Encoder, channels: int
) -> tuple[Architecture, Encoder]:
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
    mix = band_shares(channels)
    spec = spec.model_copy(update={"channels": channels})
    with torch.device("meta"):
        wanted = spec.build().state_dict()
    weights = {
        name: weight
        if weight.shape == wanted[name].shape
        else torch.einsum("oc...,cb->ob...", weight.cpu(), mix)
        for name, weight in encoder.state_dict().items()
    }
    return spec, load_encoder(spec, weights, source="the model")

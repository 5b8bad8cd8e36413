"""What the reader of a family's public weights returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fewlabel.errors import InputError
from fewlabel.models.encoder import Architecture, Weights
from fewlabel.models.preprocessing import Preprocessing

SUPPORTED = (
    "Use a fewlabel run, a timm model, or a ViT, DINOv2, DINOv3, CLIP, SigLIP, ConvNeXt or ResNet "
    "such as facebook/dinov2-small."
)
_LARGEST_USEFUL_SIZE = 224  # DINOv2 is published at 518 px, but is evaluated at this size
_USUAL = Preprocessing()


@dataclass(frozen=True)
class Pretrained:
    spec: Architecture
    weights: Weights
    preprocessing: Preprocessing
    heads: Weights = field(default_factory=dict)
    patch_size: int = 1


def published_preprocessing(
    image_size: int,
    patch_size: int = 1,
    *,
    crop: float | None = _USUAL.crop_fraction,  # None for the whole image
    mean: Sequence[float] = _USUAL.mean,
    std: Sequence[float] = _USUAL.std,
) -> Preprocessing:
    if min(std) <= 0 or (crop is not None and crop <= 0):
        raise ValueError("a deviation or a crop is not above 0")
    return Preprocessing(
        image_size=max(1, min(image_size, _LARGEST_USEFUL_SIZE) // patch_size) * patch_size,
        crop_fraction=min(crop or _USUAL.crop_fraction, 1.0),
        whole=crop is None,
        mean=tuple(mean),
        std=tuple(std),
    )


def require_config(config: dict[str, Any], name: str, **allowed: list[Any]) -> None:
    """Refuse a variant that has the usual weights, but computes something else with them."""
    for key, values in allowed.items():
        if key in config and config[key] not in values:
            raise InputError(
                f"{name} has {key} = {config[key]!r}, which fewlabel cannot load. From Python, "
                "give the model itself, as a torch.nn.Module."
            )

"""What the reader of a family's public weights returns."""

from dataclasses import dataclass, field
from typing import Any

from fewlabel.models.encoder import Architecture, Weights
from fewlabel.models.preprocessing import Preprocessing

SUPPORTED = "Use a fewlabel run, or a DINOv2, MSN or timm model such as facebook/dinov2-small."
_LARGEST_USEFUL_SIZE = 224  # DINOv2 is published at 518 px, but is evaluated at this size


@dataclass(frozen=True)
class Pretrained:
    spec: Architecture
    weights: Weights
    preprocessing: Preprocessing
    heads: Weights = field(default_factory=dict)


def published_preprocessing(image_size: int, **statistics: Any) -> Preprocessing:
    return Preprocessing(image_size=min(image_size, _LARGEST_USEFUL_SIZE), **statistics)

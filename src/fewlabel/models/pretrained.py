"""What the reader of a family's public weights returns, and how their images are prepared."""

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
_CONVNEXT_SQUEEZES_FROM = 384  # px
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


def timm_preprocessing(
    config: dict[str, Any], size: int, patch_size: int = 1, *, has_one_size: bool = False
) -> Preprocessing:
    """What a `pretrained_cfg` of timm's describes."""
    stated: dict[str, Any] = {key: config[key] for key in ("mean", "std") if key in config}
    if config.get("crop_mode") == "squash":
        stated["crop"] = None
    elif config.get("crop_pct"):
        stated["crop"] = config["crop_pct"]
    preprocessing = published_preprocessing(size, patch_size, **stated)
    return preprocessing.model_copy(update={"image_size": size}) if has_one_size else preprocessing


def require_config(config: dict[str, Any], name: str, **allowed: list[Any]) -> None:
    """Refuse a variant that has the usual weights, but computes something else with them."""
    for key, values in allowed.items():
        if key in config and config[key] not in values:
            raise InputError(
                f"{name} has {key} = {config[key]!r}, which fewlabel cannot load. From Python, "
                "give the model itself, as a torch.nn.Module."
            )


def read_processor(stated: dict[str, Any], usual: Preprocessing, patch_size: int) -> Preprocessing:
    """What preprocessor_config.json says, and the family's `usual` where it is silent."""
    stated = {key: value for key, value in stated.items() if value is not None}
    mean, std = stated.get("image_mean", usual.mean), stated.get("image_std", usual.std)
    if not stated.get("do_normalize", True):
        mean, std = 0.0, 1.0
    # Our pixels are always in 0..1, so any other scale goes into the mean and deviation.
    scale = 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255
    size, crop = _framing(stated, usual)
    return published_preprocessing(
        size,
        patch_size,
        crop=crop,
        mean=_by_channel(mean, round(scale, 6)),
        std=_by_channel(std, round(scale, 6)),
    )


def _by_channel(values: float | list[float], scale: float) -> list[float]:
    every = [values] if isinstance(values, int | float) else values
    if len(every) in (0, 2):
        raise ValueError("it lacks a mean or a deviation for red, green or blue")
    return [value / scale for value in (every * 3 if len(every) == 1 else every)]


def _framing(stated: dict[str, Any], usual: Preprocessing) -> tuple[int, float | None]:
    """The image size, and the share of the shorter edge that is seen: None for the whole image."""
    if "size" not in stated or not stated.get("do_resize", True):
        return usual.image_size, usual.crop
    edge = _edge(stated["size"])
    if "crop_size" in stated and stated.get("do_center_crop", True):
        size = _edge(stated["crop_size"])
        if isinstance(stated["size"], dict) and "height" in stated["size"]:
            return size, None
        is_usual = round(size / _USUAL.crop_fraction) == edge  # but for rounding to whole pixels
        return size, _USUAL.crop_fraction if is_usual else size / edge
    kind = stated.get("image_processor_type") or stated.get("feature_extractor_type", "")
    if "crop_pct" in stated or kind.startswith("ConvNext"):
        crop = stated.get("crop_pct", _USUAL.crop_fraction)
        return edge, crop if edge < _CONVNEXT_SQUEEZES_FROM else None
    keeps_shape = isinstance(stated["size"], dict) and "shortest_edge" in stated["size"]
    return edge, 1.0 if keeps_shape else None


def _edge(size: int | list[int] | dict[str, int]) -> int:
    if isinstance(size, dict):
        return size.get("shortest_edge") or min(size["height"], size["width"])
    return min(size) if isinstance(size, list) else size

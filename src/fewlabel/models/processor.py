"""The preprocessing that a transformers image processor describes."""

from typing import Any

from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.pretrained import published_preprocessing

_USUAL = Preprocessing()
_CONVNEXT_SQUEEZES_FROM = 384  # px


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

"""Augmentations that suit a kind of image. Each changes only these keys of the usual recipe."""

from collections.abc import Sequence
from typing import Any

from fewlabel.errors import InputError, some_of

_ANY_WAY_UP = {"vertical_flip": 0.5, "transpose": 0.5}
PRESETS: dict[str, dict[str, Any]] = {
    "photo": {},
    "overhead": _ANY_WAY_UP,
    # At a fixed magnification, an object's size is part of what it is.
    "microscopy": _ANY_WAY_UP | {"crop_area": (0.6, 1.0)},
    "colour": {"brightness": 0.1, "contrast": 0.1, "saturation": 0, "hue": 0, "grey": 0},
    "unmirrored": {"horizontal_flip": 0, "vertical_flip": 0, "transpose": 0},
}


def preset_keys(names: Sequence[str]) -> dict[str, Any]:
    if unknown := [name for name in names if name not in PRESETS]:
        raise InputError(f"There is no --augment {unknown[0]!r}. Use auto, or {some_of(PRESETS)}.")
    return {f"augment.{key}": value for name in names for key, value in PRESETS[name].items()}

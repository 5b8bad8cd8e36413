"""How pixels are prepared for an encoder."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import PositiveInt, SerializerFunctionWrapHandler, model_serializer
from torch import Tensor

from fewlabel.data.images.bands import PICTURES, Bands
from fewlabel.losses.numerics import full_precision
from fewlabel.runtime.config import Settings
from fewlabel.runtime.hardware import send


class Preprocessing(Settings):
    """The defaults are the ImageNet conventions that both papers follow."""

    image_size: PositiveInt = 224
    crop_fraction: float = 224 / 256  # of the shorter edge, when not training
    # Whether the whole image is squeezed into the square instead. Files and cache keys mention
    # it only if so.
    whole: bool = False
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bands: Bands = PICTURES

    @model_serializer(mode="wrap")
    def _without_default_framing(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name != "whole" or value}

    @property
    def crop(self) -> float | None:
        """The share of the shorter edge that the encoder sees, or None for the whole image."""
        return None if self.whole else self.crop_fraction

    @property
    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation of each channel."""
        return self.bands.mean or self.mean, self.bands.std or self.std

    def as_seen(self, shapes: NDArray[np.int64]) -> NDArray[np.int64]:
        """The heights and widths [B, 2] to draw crops by: square, if the encoder sees images so."""
        return shapes.max(axis=1, keepdims=True).repeat(2, axis=1) if self.whole else shapes

    def normalise(self, images: Tensor) -> Tensor:
        """Standardise `images` [B, C, H, W] in 0..1."""
        mean, std = send(torch.tensor(self.statistics), images.device)[..., None, None]
        return (images - mean).div_(std)


def to_unit_range(pixels: Tensor, device: torch.device) -> Tensor:
    """Move decoded `pixels` [B, H, W, C] to `device`, as floats [B, C, H, W] in 0..1."""
    return (
        send(pixels, device)
        .permute(0, 3, 1, 2)
        .to(torch.float32, memory_format=torch.contiguous_format)
        .div_(torch.iinfo(pixels.dtype).max)
    )


def resized(images: Tensor, height: int, width: int) -> Tensor:
    """`images` [B, C, H, W] in another shape."""
    with full_precision(images):
        if height != images.shape[2]:
            images = resizing(images.shape[2], height).to(images) @ images
        if width != images.shape[3]:
            images = images @ resizing(images.shape[3], width).to(images).T
    return images


def resizing(before: int, after: int, how: Image.Resampling = Image.Resampling.BICUBIC) -> Tensor:
    """The matrix [after, before] that resizes one edge, which every export computes alike."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return torch.from_numpy(np.array(identity.resize((before, after), how)))

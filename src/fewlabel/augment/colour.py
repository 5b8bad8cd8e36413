"""Colour jitter and greyscale, as one affine map of each image's channels."""

import math

import torch
from torch import Tensor

_LUMA = (0.299, 0.587, 0.114)


def colour_maps(factors: Tensor, grey: Tensor) -> Tensor:
    """Turn `factors` [B, 4] (brightness, contrast, saturation, hue) and `grey` [B] into maps.

    Returns [B, 2, C, C]: the matrix for each pixel, and the one for the image's mean colour,
    which contrast blends in. Hue is a rotation about the grey axis, in turns.
    """
    brightness, contrast, saturation, hue = factors.T[..., None, None]
    identity = torch.eye(3)
    to_grey = torch.tensor(_LUMA).expand(3, 3)
    cross = (identity.roll(1, 0) - identity.roll(-1, 0)) / math.sqrt(3)
    angle = 2 * math.pi * hue
    rotation = angle.cos() * identity + (1 - angle.cos()) / 3 + angle.sin() * cross  # Rodrigues
    mix = rotation @ (saturation * identity + (1 - saturation) * to_grey)
    mix = torch.where(grey[:, None, None], to_grey @ mix, mix)
    return brightness[:, None] * torch.stack([contrast * mix, (1 - contrast) * to_grey], dim=1)


def recolour(images: Tensor, maps: Tensor) -> Tensor:
    """Apply `colour_maps` to `images` [B, C, H, W] in 0..1, clipping once at the end."""
    flat = images.flatten(2)
    offset = maps[:, 1] @ flat.mean(2, keepdim=True)
    return torch.baddbmm(offset, maps[:, 0], flat).clamp_(0, 1).view_as(images)


def relight(images: Tensor, factors: Tensor) -> Tensor:
    """Brightness and contrast `factors` [B, 2] for bands that are not colours.

    No band is mixed with another, and the ratios of their means, which tell materials apart, stay.
    """
    brightness, contrast = factors.T[..., None, None, None]
    means = images.mean(dim=(2, 3), keepdim=True)
    return (brightness * torch.lerp(means, images, contrast)).clamp_(0, 1)

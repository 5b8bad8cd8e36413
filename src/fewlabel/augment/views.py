"""Augmented views of a whole batch: three matrix products an image."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fewlabel.augment.colour import colour_maps, recolour
from fewlabel.augment.geometry import blur_matrices, random_boxes, resize_matrices
from fewlabel.config import AreaRange, Fraction, PositiveRange, Settings
from fewlabel.hardware import send


class Augmentation(Settings):
    """What may differ between two views of an image. The defaults are MSN's."""

    crop_area: AreaRange = (0.3, 1.0)
    horizontal_flip: Fraction = 0.5
    vertical_flip: Fraction = 0.0
    jitter: Fraction = 0.8  # probability of the four changes below, together
    brightness: Fraction = 0.4
    contrast: Fraction = 0.4
    saturation: Fraction = 0.4
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    grey: Fraction = 0.2
    blur: Fraction = 0.5
    blur_sigma: PositiveRange = (0.1, 2.0)
    solarize: Fraction = 0.0


@dataclass(frozen=True)
class ViewSpec:
    """`count` independent views of each image, `size` pixels square."""

    size: int
    augmentation: Augmentation
    count: int = 1


def make_views(
    images: Tensor, shapes: Tensor, spec: ViewSpec, generator: torch.Generator
) -> Tensor:
    """Views [V * B, C, P, P], view-major, of `images` [B, C, S, S] in 0..1.

    `shapes` [B, 2] holds the heights and widths before the images were made square. The few
    random numbers are drawn on the CPU, so a seed gives the same views on every device.
    """
    views = [_one_view(images, shapes, spec, generator) for _ in range(spec.count)]
    return views[0] if spec.count == 1 else torch.cat(views)


def _one_view(images: Tensor, shapes: Tensor, spec: ViewSpec, generator: torch.Generator) -> Tensor:
    B, C, S, _ = images.shape
    size, settings = spec.size, spec.augmentation

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(B, generator=generator)

    def happens(probability: float) -> Tensor:
        return uniform(0, 1) < probability

    def on_device(tensor: Tensor) -> Tensor:
        return send(tensor, images.device)

    boxes = on_device(random_boxes(shapes, settings.crop_area, generator))
    rows, columns = (
        resize_matrices(boxes[:, axis], on_device(happens(flip)), source=S, size=size)
        for axis, flip in enumerate([settings.vertical_flip, settings.horizontal_flip])
    )
    if settings.blur:
        sigmas = uniform(*settings.blur_sigma) * happens(settings.blur)
        blur = blur_matrices(on_device(sigmas), size=size)
        rows, columns = blur @ rows, blur @ columns
    narrowed = images.reshape(B, C * S, S) @ columns.mT
    view = rows[:, None] @ narrowed.view(B, C, S, size)

    strengths = [settings.brightness, settings.contrast, settings.saturation, settings.hue]
    changes = torch.stack([uniform(-strength, strength) for strength in strengths], dim=1)
    factors = torch.tensor([1.0, 1.0, 1.0, 0.0]) + changes * happens(settings.jitter)[:, None]
    view = recolour(view, on_device(colour_maps(factors, happens(settings.grey))))
    if settings.solarize:
        chosen = on_device(happens(settings.solarize)).view(B, 1, 1, 1)
        view = torch.where(chosen & (view >= 0.5), 1 - view, view)
    return view

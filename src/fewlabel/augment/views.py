"""Augmented views of a whole batch: three matrix products an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from fewlabel.augment.colour import colour_maps, recolour
from fewlabel.augment.geometry import blur_matrices, random_boxes, resize_matrices
from fewlabel.config import AreaRange, Fraction, PositiveRange, Settings
from fewlabel.hardware import send

Sharing = Literal["nothing", "geometry", "everything"]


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
    crops_only: bool = False  # crops and flips, whatever the other keys or the method ask for


@dataclass(frozen=True)
class ViewSpec:
    """`count` views of each image, `size` pixels square."""

    size: int
    augmentation: Augmentation
    count: int = 1
    shares: Sharing = "nothing"  # with the batch's first view, which must be of the same size


def make_views(
    images: Tensor, shapes: Tensor, specs: Sequence[ViewSpec], generator: torch.Generator
) -> list[Tensor]:
    """For each spec, views [V * B, C, P, P], view-major, of `images` [B, C, S, S] in 0..1.

    `shapes` [B, 2] holds the heights and widths before the images were made square. The few
    random numbers are drawn on the CPU, so a seed gives the same views on every device.
    """
    draw = _Draws(len(images), generator, images.device)
    first: list[tuple[tuple[Tensor, Tensor], Tensor]] = []

    def one_view(spec: ViewSpec) -> Tensor:
        if spec.shares == "everything":
            return first[0][1]
        crop = first[0][0] if spec.shares == "geometry" else _crop(images, shapes, spec, draw)
        view = _render(images, *crop, spec.augmentation, draw)
        if not first:
            first.append((crop, view))
        return view

    made = [[one_view(spec) for _ in range(spec.count)] for spec in specs]
    return [views[0] if len(views) == 1 else torch.cat(views) for views in made]


@dataclass(frozen=True)
class _Draws:
    """One random number for each image."""

    count: int
    generator: torch.Generator
    device: torch.device

    def uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self.count, generator=self.generator)

    def happens(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability

    def on_device(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.device)


def _crop(images: Tensor, shapes: Tensor, spec: ViewSpec, draw: _Draws) -> tuple[Tensor, Tensor]:
    """The matrices [B, P, S] that crop, resize and flip the rows and the columns."""
    settings, source = spec.augmentation, images.shape[-1]
    boxes = draw.on_device(random_boxes(shapes, settings.crop_area, draw.generator))
    rows, columns = (
        resize_matrices(
            boxes[:, axis], draw.on_device(draw.happens(flip)), source=source, size=spec.size
        )
        for axis, flip in enumerate([settings.vertical_flip, settings.horizontal_flip])
    )
    return rows, columns


def _render(
    images: Tensor, rows: Tensor, columns: Tensor, settings: Augmentation, draw: _Draws
) -> Tensor:
    B, C, S, _ = images.shape
    size = rows.shape[1]
    if settings.blur and not settings.crops_only:
        sigmas = draw.uniform(*settings.blur_sigma) * draw.happens(settings.blur)
        blur = blur_matrices(draw.on_device(sigmas), size=size)
        rows, columns = blur @ rows, blur @ columns
    narrowed = images.reshape(B, C * S, S) @ columns.mT
    view = rows[:, None] @ narrowed.view(B, C, S, size)
    if settings.crops_only:
        return view.clamp_(0, 1)

    strengths = [settings.brightness, settings.contrast, settings.saturation, settings.hue]
    changes = torch.stack([draw.uniform(-strength, strength) for strength in strengths], dim=1)
    factors = torch.tensor([1.0, 1.0, 1.0, 0.0]) + changes * draw.happens(settings.jitter)[:, None]
    view = recolour(view, draw.on_device(colour_maps(factors, draw.happens(settings.grey))))
    if settings.solarize:
        chosen = draw.on_device(draw.happens(settings.solarize)).view(B, 1, 1, 1)
        view = torch.where(chosen & (view >= 0.5), 1 - view, view)
    return view

"""Augmented views of a whole batch: three matrix products an image.

Random numbers are drawn for the whole batch, on the CPU, and pixels are computed later for any
part of it. So a seed gives the same views on every device, however the batch is split.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from fewlabel.augment.colour import colour_maps, recolour
from fewlabel.augment.geometry import blur_matrices, box_chances, crop_boxes, resize_matrices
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


@dataclass(frozen=True)
class _Crop:
    area: tuple[float, float]
    chances: Tensor  # [B, ...] for crop_boxes
    flips: Tensor  # [2, B], vertical and horizontal


@dataclass(frozen=True)
class Draw:
    """The random choices for one view of each of B images."""

    size: int
    crop: _Crop
    sigmas: Tensor | None = None  # [B]
    colours: Tensor | None = None  # [B, 2, C, C]
    solarized: Tensor | None = None  # [B]

    def render(self, images: Tensor, shapes: Tensor, chosen: Tensor) -> Tensor:
        """Views [n, C, P, P] of `images` [n, C, S, S] in 0..1, which are the `chosen` [n] of B.

        `shapes` [n, 2] holds the heights and widths before the images were made square.
        """
        (n, C, S, _), device, crop = images.shape, images.device, self.crop
        boxes = send(crop_boxes(shapes, crop.area, crop.chances[chosen]), device)
        rows, columns = (
            resize_matrices(boxes[:, axis], flipped, source=S, size=self.size)
            for axis, flipped in enumerate(send(crop.flips[:, chosen], device))
        )
        if self.sigmas is not None:
            blur = blur_matrices(send(self.sigmas[chosen], device), size=self.size)
            rows, columns = blur @ rows, blur @ columns
        narrowed = images.reshape(n, C * S, S) @ columns.mT
        view = rows[:, None] @ narrowed.view(n, C, S, self.size)
        if self.colours is None:
            return view.clamp_(0, 1)
        view = recolour(view, send(self.colours[chosen], device))
        if self.solarized is not None:
            solarized = send(self.solarized[chosen], device).view(n, 1, 1, 1)
            view = torch.where(solarized & (view >= 0.5), 1 - view, view)
        return view


def draw_views(
    specs: Sequence[ViewSpec], batch_size: int, generator: torch.Generator
) -> list[list[Draw]]:
    """For each spec, its `count` draws."""
    chance, first = _Chance(batch_size, generator), list[Draw]()

    def one_view(spec: ViewSpec) -> Draw:
        if spec.shares == "everything":
            return first[0]
        crop = first[0].crop if spec.shares == "geometry" else _crop(spec.augmentation, chance)
        draw = Draw(spec.size, crop)
        if not spec.augmentation.crops_only:
            draw = _with_colours(draw, spec.augmentation, chance)
        if not first:
            first.append(draw)
        return draw

    return [[one_view(spec) for _ in range(spec.count)] for spec in specs]


@dataclass(frozen=True)
class _Chance:
    """One random number for each image."""

    count: int
    generator: torch.Generator

    def uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self.count, generator=self.generator)

    def happens(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability


def _crop(settings: Augmentation, chance: _Chance) -> _Crop:
    chances = box_chances(chance.count, chance.generator)
    flips = [chance.happens(flip) for flip in (settings.vertical_flip, settings.horizontal_flip)]
    return _Crop(settings.crop_area, chances, torch.stack(flips))


def _with_colours(draw: Draw, settings: Augmentation, chance: _Chance) -> Draw:
    sigmas = None
    if settings.blur:
        sigmas = chance.uniform(*settings.blur_sigma) * chance.happens(settings.blur)
    strengths = [settings.brightness, settings.contrast, settings.saturation, settings.hue]
    changes = torch.stack([chance.uniform(-strength, strength) for strength in strengths], dim=1)
    changes *= chance.happens(settings.jitter)[:, None]
    colours = colour_maps(torch.tensor([1.0, 1, 1, 0]) + changes, chance.happens(settings.grey))
    solarized = chance.happens(settings.solarize) if settings.solarize else None
    return replace(draw, sigmas=sigmas, colours=colours, solarized=solarized)

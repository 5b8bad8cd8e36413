"""Augmented views of a whole batch: three matrix products an image.

Random numbers are drawn for the whole batch, on the CPU, and pixels are computed later for any
part of it. So a seed gives the same views on every device, however the batch is split.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from fewlabel.augment.colour import colour_maps, recolour, relight
from fewlabel.augment.geometry import blur_matrices, box_chances, crop_boxes, resize_matrices
from fewlabel.runtime.config import AreaRange, Fraction, PositiveRange, Settings
from fewlabel.runtime.hardware import send

Sharing = Literal["nothing", "geometry", "everything"]


class Augmentation(Settings):
    """What may differ between two views of an image. The defaults are MSN's."""

    crop_area: AreaRange = (0.3, 1.0)
    horizontal_flip: Fraction = 0.5
    vertical_flip: Fraction = 0.0
    transpose: Fraction = 0.0  # with both flips, this gives every quarter turn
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
class Draw:
    """The random choices for V views of each of B images."""

    size: int
    area: tuple[float, float]
    chances: Tensor  # [V, B, ...] for crop_boxes
    flips: Tensor  # [V, B, 2], vertical and horizontal
    transposed: Tensor | None = None  # [V, B]
    sigmas: Tensor | None = None  # [V, B]
    factors: Tensor | None = None  # [V, B, 5] for colour_maps, the last of them grey
    solarized: Tensor | None = None  # [V, B]

    def __len__(self) -> int:
        return len(self.chances)

    def render(
        self, images: Tensor, shapes: Tensor, chosen: Tensor, *, are_colours: bool = True
    ) -> Tensor:
        """Views [V * n, C, P, P] of `images` [n, C, S, S] in 0..1, which are the `chosen` [n] of B.

        `shapes` [n, 2] holds the heights and widths before the images were made square.
        """
        (n, C, S, _), V, P, device = images.shape, len(self), self.size, images.device

        def own(choices: Tensor) -> Tensor:
            return choices[:, chosen].flatten(0, 1)

        boxes = send(crop_boxes(shapes.repeat(V, 1), self.area, own(self.chances)), device)
        flips = send(own(self.flips), device)
        both = resize_matrices(boxes.flatten(0, 1), flips.flatten(), source=S, size=P)
        both = both.view(V * n, 2, P, S)
        if self.sigmas is not None:
            both = blur_matrices(send(own(self.sigmas), device), size=P)[:, None] @ both
        rows, columns = both.view(V, n, 2, P, S).unbind(2)
        # Each product takes all the channels at once, and the first all the views too.
        narrowed = columns.transpose(0, 1).reshape(n, V * P, S) @ images.reshape(n, C * S, S).mT
        turned = rows @ narrowed.view(n, V, P * C, S).transpose(0, 1).mT  # [V, n, P, P * C]
        view = turned.view(V * n, P, P, C).permute(0, 3, 1, 2)
        if self.transposed is not None:
            view = torch.where(send(own(self.transposed), device).view(-1, 1, 1, 1), view.mT, view)
        if self.factors is None:
            return view.clamp_(0, 1)
        factors = own(self.factors)
        if are_colours:  # in other bands, saturation, hue, grey and solarising would mix or invert
            view = recolour(view, send(colour_maps(factors[:, :4], factors[:, 4] > 0), device))
            if self.solarized is not None:
                solarized = send(own(self.solarized), device).view(-1, 1, 1, 1)
                view = torch.where(solarized & (view >= 0.5), 1 - view, view)
            return view
        return relight(view, send(factors[:, :2], device))


def draw_views(
    specs: Sequence[ViewSpec], batch_size: int, generator: torch.Generator
) -> list[Draw]:
    chance, first = _Chance(batch_size, generator), list[Draw]()

    def one_view(spec: ViewSpec) -> Draw:
        if spec.shares == "everything":
            return first[0]
        if spec.shares == "geometry":
            draw = Draw(
                spec.size, first[0].area, first[0].chances, first[0].flips, first[0].transposed
            )
        else:
            draw = _crop(spec, chance)
        if not spec.augmentation.crops_only:
            draw = _with_colours(draw, spec.augmentation, chance)
        if not first:
            first.append(draw)
        return draw

    return [_together([one_view(spec) for _ in range(spec.count)]) for spec in specs]


def _together(draws: list[Draw]) -> Draw:
    names = [name for name, value in vars(draws[0]).items() if isinstance(value, Tensor)]
    joined: dict[str, Any] = {n: torch.stack([vars(draw)[n] for draw in draws]) for n in names}
    return replace(draws[0], **joined)


@dataclass(frozen=True)
class _Chance:
    """One random number for each image."""

    count: int
    generator: torch.Generator

    def uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self.count, generator=self.generator)

    def happens(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability


def _crop(spec: ViewSpec, chance: _Chance) -> Draw:
    settings, chances = spec.augmentation, box_chances(chance.count, chance.generator)
    flips = [chance.happens(flip) for flip in (settings.vertical_flip, settings.horizontal_flip)]
    transposed = chance.happens(settings.transpose) if settings.transpose else None
    return Draw(spec.size, settings.crop_area, chances, torch.stack(flips, dim=1), transposed)


def _with_colours(draw: Draw, settings: Augmentation, chance: _Chance) -> Draw:
    sigmas = None
    if settings.blur:
        sigmas = chance.uniform(*settings.blur_sigma) * chance.happens(settings.blur)
    strengths = [settings.brightness, settings.contrast, settings.saturation, settings.hue]
    changes = torch.stack([chance.uniform(-strength, strength) for strength in strengths], dim=1)
    changes *= chance.happens(settings.jitter)[:, None]
    changes[:, :3] += 1
    factors = torch.cat([changes, chance.happens(settings.grey)[:, None]], dim=1)
    solarized = chance.happens(settings.solarize) if settings.solarize else None
    return replace(draw, sigmas=sigmas, factors=factors, solarized=solarized)

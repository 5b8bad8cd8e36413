"""An encoder's copy in 8-bit integers: making it once, and judging whether it is worth using.

It is set up on drawn pictures, not on the user's, so its features depend on the weights alone.
"""

from dataclasses import dataclass
from functools import cache
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Encoder
from fewlabel.models.int8 import error

_PICTURES, _PATCHES, _LEAST_SIZE = 12, 8, 32
_SIZE_FOR_CONVNETS = 112  # px, at which the last stage still has a few cells
_FEWEST_WEIGHTS = 10_000_000  # in a smaller network, the matrix products are too little of the time
_MOST_ERROR = 0.35  # DINOv2-small has about half of it


@dataclass(frozen=True)
class _Copy:
    made_from: tuple[object, ...]
    encoder: Encoder
    is_close: bool


_COPIES = WeakKeyDictionary[Encoder, _Copy]()


def in_int8(bundle: Bundle) -> Encoder | None:
    """The bundle's encoder in integers, or None if its kind has no such form."""
    found = _copy(bundle)
    return found.encoder if found else None


def int8_pays(bundle: Bundle) -> bool:
    """Whether the copy is quicker, and close to the encoder on pictures that it was not set on."""
    if sum(weight.numel() for weight in bundle.encoder.parameters()) < _FEWEST_WEIGHTS:
        return False
    found = _copy(bundle)
    return bool(found and found.is_close)


@torch.no_grad()
def _copy(bundle: Bundle) -> _Copy | None:
    encoder, preprocessing = bundle.encoder.eval(), bundle.preprocessing
    sums = (float(weight.sum()) for weight in encoder.parameters())  # which training would change
    made_from = (preprocessing.statistics, *sums)
    if (known := _COPIES.get(encoder)) and known.made_from == made_from:
        return known
    size = encoder.patch_size * max(_PATCHES, _LEAST_SIZE // encoder.patch_size)
    size = size if encoder.patch_size > 1 else _SIZE_FOR_CONVNETS
    pictures = preprocessing.normalise(_drawn_pictures(encoder.channels, size))
    known_pictures, others = pictures.split(_PICTURES)
    with torch.autocast("cpu", enabled=False):
        if not (quick := encoder.in_int8(known_pictures)):
            return None
        is_close = error(quick.eval()(others), encoder(others)) < _MOST_ERROR
    _COPIES[encoder] = _Copy(made_from, quick, is_close)
    return _COPIES[encoder]


@cache
def _drawn_pictures(channels: int, size: int) -> Tensor:
    """Overlapping shapes [B, C, size, size] in [0, 1]: few or many, sharp or blurred."""
    generator, pictures = torch.Generator().manual_seed(0), []
    rows, columns = torch.meshgrid(*[torch.linspace(0, 1, size)] * 2, indexing="ij")
    for number in range(_PICTURES + _PICTURES // 2):
        colours = torch.rand(1 + 2 ** (2 + number % 6), channels, 1, 1, generator=generator)
        if number % 4 == 3:
            colours = colours[:, :1].expand_as(colours)
        picture = colours[0]
        for shape, colour in enumerate(colours[1:], start=1):
            x, y, radius, corners = torch.rand(4, generator=generator).tolist()
            power = 1 + 3 * corners
            distance = ((columns - x).abs() ** power + (rows - y).abs() ** power) ** (1 / power)
            picture = torch.where(distance < 0.4 * radius / shape**0.3, colour, picture)
        grain = 0.08 * torch.rand(1, generator=generator)
        picture = picture + grain * torch.randn(size, size, generator=generator)
        if number % 2:
            picture = F.interpolate(F.avg_pool2d(picture[None], 3), size, mode="bicubic")[0]
        pictures.append(picture)
    return torch.stack(pictures).clamp(0, 1)

"""From a stored image to upright, square pixels with the model's channels."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fewlabel.data.images.bands import PICTURES, Bands
from fewlabel.data.images.opening import opened
from fewlabel.data.images.origins import Images, Origin
from fewlabel.data.images.raster import Raster, on_white, other_bands
from fewlabel.errors import InputError, first_line
from fewlabel.runtime.system import usable_cores

Pixels = NDArray[Any]  # [H, W, C] of uint8 or uint16, over the type's whole range
Outcome = TypeVar("Outcome")
THREADS = min(usable_cores(), 16)

_CHUNK = 16  # images that a thread takes at once
_LARGE_VALUES = 1 << 26
_ONE_LARGE_IMAGE = threading.Lock()  # so that memory does not grow with the cores


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    shape: tuple[int, int]  # height and width of the upright original


def decode_whole(origin: Origin, *, side: int, bands: Bands = PICTURES) -> Decoded:
    """The whole image squeezed into a square; random crops undo the squeeze from `shape`."""
    return _decode(origin, side, None, bands)


def decode_centre(
    origin: Origin, *, side: int, crop_fraction: float | None, bands: Bands = PICTURES
) -> Decoded:
    """The central square that spans `crop_fraction` of the shorter edge, or with None the whole."""
    return _decode(origin, side, crop_fraction, bands)


def decode_within(origin: Origin, *, side: int, bands: Bands = PICTURES) -> Decoded:
    """The whole image in its own proportions, shrunk if an edge is longer than `side`."""
    return _decode(origin, side, None, bands, squeeze=False)


def decoded_or_reason(decode: Callable[[Origin], Outcome], origin: Origin) -> Outcome | str:
    try:
        return decode(origin)
    except Exception as error:  # decoders raise all sorts on a damaged file
        return reason_for(error)


def reason_for(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "not an image, or in a format that cannot be read"
    return getattr(error, "strerror", None) or first_line(error)


def decode_each(
    images: Images, decode: Callable[[Origin], Outcome], skipped: dict[str, str], batch: int = 1
) -> Iterator[tuple[str, Outcome]]:
    """Decode in order on all cores. Failures go to `skipped`, with the reason.

    While the caller works on one `batch` of images, at least the next one is decoded.
    """

    def attempt_all(names: list[str]) -> list[tuple[str, Outcome | str]]:
        return [(name, decoded_or_reason(decode, images[name])) for name in names]

    names = iter(images)
    with ThreadPoolExecutor(THREADS) as pool:
        chunks = iter(lambda: list(islice(names, _CHUNK)), [])
        jobs = (pool.submit(attempt_all, chunk) for chunk in chunks)
        ahead = deque(islice(jobs, max(THREADS, math.ceil(batch / _CHUNK))))
        while ahead:
            ahead.extend(islice(jobs, 1))
            for name, outcome in ahead.popleft().result():
                if isinstance(outcome, str):
                    skipped[name] = outcome
                else:
                    yield name, outcome


def none_readable(images: Images, skipped: dict[str, str]) -> InputError:
    name = next(name for name in images if name in skipped)
    return InputError(
        f"None of the {len(images):,} images can be read; for example {name!r}: {skipped[name]}. "
        "Correct that, or give other images."
    )


def _decode(
    origin: Origin, side: int, crop_fraction: float | None, bands: Bands, *, squeeze: bool = True
) -> Decoded:
    def resized(image: Image.Image) -> Image.Image:
        if not squeeze:
            scale = min(1, side / max(image.size))
            width, height = (max(1, round(edge * scale)) for edge in image.size)
            return image.resize((width, height), Image.Resampling.BICUBIC)
        if crop_fraction is None:
            same = image.size == (side, side)
            return image if same else image.resize((side, side), Image.Resampling.BICUBIC)
        edge = min(image.size) * crop_fraction
        left, top = (image.width - edge) / 2, (image.height - edge) / 2
        box = (left, top, left + edge, top + edge)
        return image.resize((side, side), Image.Resampling.BICUBIC, box)

    with opened(origin, stack=bands.stack, calibrated=bands.calibrated) as image:
        if isinstance(image, Raster):
            with _room_for(math.prod(image.shape)):
                return _from_raster(image, resized, bands)
        if isinstance(image, np.ndarray):
            if image.shape[:2] == (side, side) and not (crop_fraction or bands.count or bands.wide):
                return Decoded(image, (side, side))
            return Decoded(_from_picture(Image.fromarray(image), resized, bands), image.shape[:2])
        short, long = sorted(image.size)
        shortest = math.ceil(side / (crop_fraction or 1))
        if short >= 2 * shortest:
            image.draft("RGB", (shortest, shortest))  # a JPEG is then read at a reduced size
        with _room_for(4 * image.width * image.height):
            ImageOps.exif_transpose(image, in_place=True)
            shape = (short, long) if image.height < image.width else (long, short)
            return Decoded(_from_picture(image, resized, bands), shape)


def _room_for(values: int) -> "threading.Lock | nullcontext[None]":
    return _ONE_LARGE_IMAGE if values > _LARGE_VALUES else nullcontext()


def _from_picture(
    image: Image.Image, resized: Callable[[Image.Image], Image.Image], bands: Bands
) -> Pixels:
    if bands.count == 4 and image.has_transparency_data:  # asked for by --bands
        pixels = np.asarray(resized(Image.merge("RGBX", image.convert("RGBA").split())))
    elif bands.count in (None, 3):
        if image.has_transparency_data:
            image = on_white(image)
        pixels = np.asarray(resized(image if image.mode == "RGB" else image.convert("RGB")))
    else:
        raise other_bands(len(image.getbands()), bands)
    if bands.picked:
        pixels = pixels[..., [number - 1 for number in bands.picked]]
    return pixels * np.uint16(257) if bands.wide else pixels


def _from_raster(
    raster: Raster, resized: Callable[[Image.Image], Image.Image], bands: Bands
) -> Decoded:
    sources = raster.sources(bands)
    values = raster.upright()
    if raster.depth is None and raster.no_data is None and raster.shape[2] in (1, 3):
        places = [number - 1 for number in bands.picked or (1, 2, 3)]
        if raster.shape[2] == 3 and sources != places:  # its bands are stored in another order
            stored, values = values, values.copy()
            values[..., places] = stored[..., sources]
        picture = Image.fromarray(values[..., 0] if raster.shape[2] == 1 else values)
        return Decoded(_from_picture(picture, resized, bands), values.shape[:2])
    planes = [
        np.asarray(resized(Image.fromarray(raster.scaled(values, bands, channel))))
        for channel in range(len(sources))
    ]
    pixels = np.stack(planes, axis=-1).clip(0, 1) * np.iinfo(bands.pixel_type).max
    return Decoded(pixels.round().astype(bands.pixel_type), values.shape[:2])

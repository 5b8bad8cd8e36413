"""From an image file to upright 8-bit RGB pixels."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageMode, ImageOps, UnidentifiedImageError

from fewlabel.data.scan import Images
from fewlabel.errors import InputError, first_line

Pixels = NDArray[np.uint8]  # [H, W, C]
THREADS = min(os.cpu_count() or 1, 16)


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    shape: tuple[int, int]  # height and width of the upright original


def decode_whole(path: Path, *, side: int) -> Decoded:
    """The whole image squeezed into a square; random crops undo the squeeze from `shape`."""
    image, shape = _open(path, shortest=side)
    square = image.resize((side, side), Image.Resampling.BICUBIC)
    return Decoded(np.asarray(square), shape)


def decode_centre(path: Path, *, side: int, crop_fraction: float) -> Decoded:
    """The central square that spans `crop_fraction` of the shorter edge."""
    image, shape = _open(path, shortest=math.ceil(side / crop_fraction))
    edge = min(image.size) * crop_fraction
    left, top = (image.width - edge) / 2, (image.height - edge) / 2
    box = (left, top, left + edge, top + edge)
    square = image.resize((side, side), Image.Resampling.BICUBIC, box)
    return Decoded(np.asarray(square), shape)


def decoded_or_why(decode: Callable[[Path], Decoded], path: Path) -> Decoded | str:
    try:
        return decode(path)
    except UnidentifiedImageError:
        return "not an image, or in a format that cannot be read"
    except Exception as error:  # Pillow's plug-ins raise all sorts on a damaged file
        return getattr(error, "strerror", None) or first_line(error)


def decode_each(
    images: Images, decode: Callable[[Path], Decoded], skipped: dict[str, str]
) -> Iterator[tuple[str, Decoded]]:
    """Decode in order on all cores, a little ahead. Failures go to `skipped`, with the reason."""

    def attempt_all(names: list[str]) -> list[tuple[str, Decoded | str]]:
        return [(name, decoded_or_why(decode, images[name])) for name in names]

    names = iter(images)
    with ThreadPoolExecutor(THREADS) as pool:
        chunks = iter(lambda: list(islice(names, 8)), [])
        jobs = (pool.submit(attempt_all, chunk) for chunk in chunks)
        ahead = deque(islice(jobs, THREADS))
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
        "Save them as 8-bit JPEG, PNG or TIFF."
    )


def _open(path: Path, *, shortest: int) -> tuple[Image.Image, tuple[int, int]]:
    """An image and its full shape. A JPEG is read at a reduced size, not below `shortest`."""
    with Image.open(path) as file:
        # Pillow would clip these to white on conversion.
        if np.dtype(ImageMode.getmode(file.mode).typestr).itemsize > 1:
            raise ValueError("16-bit and floating-point images are not supported")
        short, long = sorted(file.size)
        file.draft("RGB", (shortest, shortest))
        image = ImageOps.exif_transpose(file)
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB"), (short, long) if image.height < image.width else (long, short)

"""A quick look at a collection, to plan a run by."""

import statistics
import time
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from fewlabel.data.images.bands import Bands
from fewlabel.data.images.decode import decode_each, decode_whole, none_readable
from fewlabel.data.images.origins import Images
from fewlabel.data.images.source import DecodedImages

_SAMPLE = 32
_NEARLY_SQUARE = 1.15  # the long edge over the short one
_OPENING_PIXELS = 10_000  # opening a file takes about as long as decoding this many
_QUICK_PIXELS = 1_000_000_000


@dataclass(frozen=True)
class Survey:
    short_edge: int  # of the median image, in pixels
    decode_seconds: float  # for one image, with all cores at work
    long_edge: int
    aspect: float  # the usual height over width; 1 if the images are nearly square, or mixed

    def is_quick(self, count: int) -> bool:
        """Whether `count` such images decode in seconds. No timing, so the answer never varies."""
        return count * (self.short_edge**2 + _OPENING_PIXELS) <= _QUICK_PIXELS


def survey(images: Images, bands: Bands) -> Survey:
    """Judge the collection by its first readable images."""
    decode_sample(images, bands, side=8, count=1)  # Pillow loads its plug-ins on first use
    began = time.monotonic()
    sample = decode_sample(images, bands, side=64, count=min(_SAMPLE, len(images)))
    seconds = (time.monotonic() - began) / len(sample)
    short, long = (statistics.median_low(edges.tolist()) for edges in np.sort(sample.shapes).T)
    low, usual, high = np.quantile(sample.shapes[:, 0] / sample.shapes[:, 1], [0.2, 0.5, 0.8])
    are_alike = low > _NEARLY_SQUARE or high < 1 / _NEARLY_SQUARE
    return Survey(short, seconds, long, round(float(usual), 3) if are_alike else 1.0)


def cached_side(image_size: int, short_edge: int) -> int:
    """Side of the decoded images: room for a typical crop to keep its detail, but no upscaling."""
    return max(8, min(short_edge, round(image_size * 1.5)))


def decode_sample(images: Images, bands: Bands, *, side: int, count: int) -> DecodedImages:
    """`count` images held in memory: the first few, repeated as needed."""
    skipped: dict[str, str] = {}
    stream = decode_each(images, partial(decode_whole, side=side, bands=bands), skipped)
    found = [decoded for _, decoded in islice(stream, min(count, _SAMPLE))]
    if not found:
        raise none_readable(images, skipped)
    rows = [found[index % len(found)] for index in range(count)]
    return DecodedImages(np.stack([row.pixels for row in rows]), np.array([r.shape for r in rows]))

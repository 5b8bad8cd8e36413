"""An image's values as they were stored, for what is more than an 8-bit picture."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from fewlabel.data.images.bands import Bands, Depth, Range
from fewlabel.data.images.kinds import Stack, require_within_limits

Values = NDArray[Any]
# What the band after a grey one or three colours is. Programs mark a near-infrared band as alpha
# by default, so for TIFF files and arrays the collection's values settle it.
Extra = Literal["band", "band after colours", "alpha", "premultiplied", "alpha or band"]

_USUAL_NO_DATA = (-9999, -32768)
_HUGE = 1e30  # GIS programs mark no-data with the most negative float
MOST_SLICES = 10_000
_MOST_VALUES = 1 << 32  # in all slices together
_SUBFILE_TYPE = 254  # a TIFF tag
THUMBNAIL_OR_MASK = 0b101  # among that tag's bits


@dataclass(frozen=True)
class Raster:
    shape: tuple[int, int, int]  # height, width and bands, as stored
    value_type: np.dtype[Any]
    read: Callable[[], Values]  # [H, W, C]
    extra: Extra = "band"
    no_data: float | None = None
    orientation: int = 1  # as EXIF numbers it
    slices: int = 1  # that `read` projects into one
    colours: tuple[int, ...] = (0, 1, 2)  # the bands for red, green and blue, if it has more
    may_stretch: bool = False  # over its own values, for a model that has no scale for them

    def __post_init__(self) -> None:
        if self.value_type.kind not in "buif":
            raise ValueError(f"its values are {self.value_type.name}, not real numbers")
        require_within_limits(*self.shape, self.value_type.itemsize)

    @property
    def depth(self) -> Depth | None:
        """None for bytes."""
        if self.value_type in (np.uint8, np.bool_):
            return None
        return "float" if self.value_type.kind == "f" else "integer"

    def upright(self) -> Values:
        values = self.read()
        values = values * np.uint8(255) if values.dtype == np.bool_ else values
        if self.orientation in (5, 6, 7, 8):
            values = values.swapaxes(0, 1)
        rows = -1 if self.orientation in (3, 4, 7, 8) else 1
        return values[::rows, :: -1 if self.orientation in (2, 3, 6, 7) else 1]

    def bands_of_data(self, values: Values) -> int | None:
        """How many bands this image has to learn from, or None if it is a picture."""
        count = self.shape[2]
        if count in (1, 3) or self.extra in ("alpha", "premultiplied"):
            return None
        if self.extra == "alpha or band":
            last = values[..., -1]
            opaque = np.count_nonzero(last == np.iinfo(last.dtype).max)
            if opaque > np.count_nonzero(last) - opaque:
                return None
        return count

    def sources(self, bands: Bands) -> list[int]:
        """The stored band behind each channel."""
        count = self.shape[2]
        if not self.can_give(bands):
            raise other_bands(count, bands)
        colours = (0, 1, 2) if bands.picked else self.colours
        every = range(count) if count == bands.count else colours if count > 2 else (0, 0, 0)
        return [every[number - 1] for number in bands.picked] if bands.picked else list(every)

    def can_give(self, bands: Bands) -> bool:
        is_picture = self.shape[2] in (1, 3) or self.extra != "band"
        return self.shape[2] == bands.count or (is_picture and bands.count in (None, 3))

    def is_data(self, band: Values) -> NDArray[np.bool_]:
        valid = np.abs(band) < np.float64(_HUGE) if band.dtype.kind == "f" else np.True_
        marks = [*_USUAL_NO_DATA * (band.dtype.kind != "u"), self.no_data]
        for mark in marks:
            if mark is not None:
                valid = valid & (band != mark)
        return np.broadcast_to(valid, band.shape)

    def scaled(self, values: Values, bands: Bands, channel: int) -> NDArray[np.float32]:
        """One channel [H, W] in 0..1. No-data takes the mean, which an encoder sees as zero."""
        band = values[..., self.sources(bands)[channel]]
        valid, span = self.is_data(band), self._range(band, bands)
        low, high = span.low[channel], span.high[channel]
        with np.errstate(all="ignore"):  # no-data may overflow
            exact = np.subtract(band, low, dtype=np.result_type(band, np.float32)) / (high - low)
            plane: NDArray[np.float32] = exact.clip(0, 1).astype(np.float32, copy=False)
        plane[~valid] = bands.mean[channel] if bands.mean else 0.5
        if self._has_transparency(values, bands):  # laid on white
            alpha = values[..., -1] / np.float32(np.iinfo(values.dtype).max)
            plane *= 1 if self.extra == "premultiplied" else alpha
            plane += 1 - alpha
        return plane

    def _has_transparency(self, values: Values, bands: Bands) -> bool:
        if self.shape[2] == bands.count:
            return False
        if self.extra == "alpha or band":
            return not bands.picked and self.bands_of_data(values) is None
        return self.extra in ("alpha", "premultiplied")

    def _range(self, band: Values, bands: Bands) -> Range:
        if self.depth in bands.ranges:
            return bands.ranges[self.depth]
        if self.may_stretch and self.depth and (data := band[self.is_data(band)]).size:
            low, high = float(data.min()), float(data.max())
            return Range(low=(low,) * bands.channels, high=(high + (high == low),) * bands.channels)
        if self.depth == "float":
            data = band[self.is_data(band)]
            top, fits = 1, data.min(initial=0) > -0.1 and data.max(initial=0) < 1.1
        else:
            top, fits = np.iinfo(band.dtype).max, band.dtype.itemsize <= 2
        if not fits:
            raise ValueError(
                f"the model has no scale for these {band.dtype.name} values: give 8 or 16 bits or "
                "floats in 0..1, or fit on images like this one"
            )
        return Range(low=(0,) * bands.channels, high=(top,) * bands.channels)


def array_raster(
    shape: tuple[int, ...], value_type: np.dtype[Any], read: Callable[[], Values]
) -> Raster:
    """An array of [H, W], [H, W, C] or [C, H, W], with no label on its axes."""
    while len(shape) > 3 and shape[0] == 1:
        shape = shape[1:]
    if len(shape) not in (2, 3):
        raise ValueError(f"its shape is {shape}, and an image has two or three axes")
    sides = (*shape, 1)[:3]
    first, middle, last = sides
    # A square image's bands are on the odd axis out. Otherwise they are on the shorter end.
    planar = len(shape) == 3 and first != middle and (middle == last or first < last)
    planar &= last not in (1, 3) or first in (1, 3)

    def values() -> Values:
        return np.moveaxis(read().reshape(sides), 0 if planar else 2, 2)

    sizes = (middle, last, first) if planar else (first, middle, last)
    may_be_alpha = sizes[2] == 4 and value_type == np.uint8
    return Raster(sizes, value_type, values, "alpha or band" if may_be_alpha else "band")


def npy_raster(file: IO[bytes]) -> Raster:
    npy = np.lib.format
    first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, value_type = read_header(file)
    file.seek(0)
    return array_raster(shape, value_type, lambda: np.load(file, allow_pickle=False))


def other_bands(count: int, bands: Bands) -> ValueError:
    wanted = f"{bands.count} bands" if bands.count else "grey or colour"
    return ValueError(
        f"it has {count} band{'s' * (count > 1)}, and the model reads {wanted}: "
        "keep each kind in a folder, and a model, of its own"
    )


def on_white(image: Image.Image) -> Image.Image:
    """The picture with any transparency laid on white."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def projected(
    first: Raster, read_slice: Callable[[int], Values], count: int, stack: Stack
) -> Raster:
    """A raster like `first`, of each pixel's maximum or mean over the slices that have data there.

    Slices are read one at a time, so memory does not grow with their number.
    """
    if stack == "first" or count == 1:
        return first

    def read() -> Values:
        if count > MOST_SLICES or count * math.prod(first.shape) > _MOST_VALUES:
            raise ValueError(
                f"it is over the limit of {MOST_SLICES:,} slices and {_MOST_VALUES // 10**9} "
                "billion values for a projection: save a part of it"
            )
        slices = map(read_slice, range(count))
        result = next(slices).copy()
        if stack == "max":
            for values in slices:
                higher = (values > result) | ~first.is_data(result)
                np.copyto(result, values, where=higher & first.is_data(values))
            return result
        seen = first.is_data(result).astype(np.uint16)
        total = np.where(seen, result, 0).astype(np.float64)
        for values in slices:
            valid = first.is_data(values)
            np.add(total, values, out=total, where=valid)
            seen += valid
        total /= seen.clip(min=1)
        if result.dtype.kind != "f":
            total.round(out=total)
        np.copyto(result, total, where=seen > 0, casting="unsafe")
        return result

    return replace(first, read=read, slices=count)


def projected_frames(image: Image.Image, stack: Stack) -> Image.Image | Raster:
    """The projection of an 8-bit picture's frames, or the picture itself if it has only one."""
    # The other images in a phone's JPEG or HEIC file are previews, depth maps and the like.
    if image.format in ("MPO", "HEIF") or not getattr(image, "is_animated", False):
        return image
    if image.format == "TIFF":
        size = image.size
        frames = [
            page.tell()
            for page in islice(ImageSequence.Iterator(image), MOST_SLICES + 1)
            if page.size == size and not page.getexif().get(_SUBFILE_TYPE, 0) & THUMBNAIL_OR_MASK
        ]
        image.seek(0)
    else:
        frames = list(range(min(getattr(image, "n_frames", 1), MOST_SLICES + 1)))
    if len(frames) < 2:
        return image

    def read_frame(number: int) -> Values:
        image.seek(frames[number])
        return np.asarray(on_white(ImageOps.exif_transpose(image)))[..., :3]

    first = Raster((image.height, image.width, 3), np.dtype(np.uint8), lambda: read_frame(0))
    return projected(first, read_frame, len(frames), stack)

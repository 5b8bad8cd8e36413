"""An image's values as they were stored, for what is more than an 8-bit picture."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fewlabel.data.images.bands import Bands, Depth, Range
from fewlabel.data.images.kinds import Reading, Stack, require_within_limits

Values = NDArray[Any]
# What the band after a grey one or three colours is. Programs mark a near-infrared band as alpha
# by default, so for TIFF files and arrays the collection's values settle it.
Extra = Literal["band", "band after colours", "alpha", "premultiplied", "alpha or band"]

_USUAL_NO_DATA = (-9999, -32768)
_HUGE = 1e30  # GIS programs mark no-data with the most negative float
MOST_SLICES = 10_000
_MOST_VALUES = 1 << 32  # in all slices together
COLOURS = ("red", "green", "blue")
_UNIT_SPELLINGS = {
    "m": r"met(er|re)s?",
    "ft": r"f(oo|ee)t",
    "k": r"kelvins?",
    "c": r"(deg(rees?)?)?(c|celsius)",
    "": r"1|none|unknown|unitless|dimensionless",
}


@dataclass(frozen=True)
class BandNote:
    """What a file says of one of its bands."""

    name: str | None = None
    colour: str | None = None
    unit: str | None = None
    scale: float = 1  # a stored value times this, plus the offset, is in that unit
    offset: float = 0


@dataclass(frozen=True)
class Raster:
    shape: tuple[int, int, int]  # height, width and bands, as stored
    value_type: np.dtype[Any]
    read: Callable[[], Values]  # [H, W, C]
    extra: Extra = "band"
    no_data: float | None = None
    orientation: int = 1  # as EXIF numbers it
    slices: int = 1  # that `read` projects into one
    colours: tuple[int, ...] | None = None  # the bands for red, green and blue, if its file says
    names: tuple[str, ...] | None = None  # of its bands, likewise
    units: tuple[str, ...] | None = None
    is_dicom: bool = False
    window: tuple[float, float] | None = None  # the values that a viewer shows as black and white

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

    @property
    def is_described(self) -> bool:
        """Whether more is known of it than an 8-bit picture's pixels would tell."""
        return bool(self.depth or self.names) or self.colours not in (None, (0, 1, 2))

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
        """The stored band behind each channel. Raises ValueError if it lacks one."""
        if bands.names and self.names:
            if not set(bands.names) <= set(self.names):
                raise _unlike("bands are named", self.names, bands.names)
            found = [self.names.index(name) for name in bands.names]
        else:
            every = self._in_order(bands)
            found = [every[number - 1] for number in bands.picked] if bands.picked else every
        if bands.units and self.units:
            units = [self.units[band] for band in found]
            if any(
                own and own != (unit or own) for own, unit in zip(units, bands.units, strict=True)
            ):
                raise _unlike("values are in", units, bands.units)
        return found

    def _in_order(self, bands: Bands) -> list[int]:
        """Its bands, in the order of the files that the model learnt from."""
        count = self.shape[2]
        if count == bands.count:
            if not (self.colours and bands.colours):
                return list(range(count))
            colours = dict(zip(bands.colours, self.colours, strict=True))
            others = (band for band in range(count) if band not in self.colours)
            return [colours[n] if n in colours else next(others) for n in range(count)]
        if (count not in (1, 3) and self.extra == "band") or bands.count not in (None, 3):
            raise other_bands(count, bands)
        if count < 3:
            return [0, 0, 0]
        return list(self.colours) if self.colours and not bands.picked else [0, 1, 2]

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
        valid, span = self.is_data(band), self.range_for(band, bands)
        low, high = span.low[channel], span.high[channel]
        with np.errstate(all="ignore"):  # no-data may overflow
            exact = np.subtract(band, low, dtype=np.result_type(band, np.float32)) / (high - low)
            plane: NDArray[np.float32] = exact.clip(0, 1).astype(np.float32, copy=False)
        plane[~valid] = bands.mean[channel] if bands.mean else 0.5
        if self.is_dicom and bands.calibrated:  # padding is black, like the air around a patient
            plane[~valid] = 0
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

    def range_for(self, band: Values, bands: Bands) -> Range:
        """The model's range for these values or, if it has none, the one that they imply."""
        if span := bands.range_for(self.depth):
            return span
        if self.is_dicom and self.depth and (data := band[self.is_data(band)]).size:
            low, high = self.window or (float(data.min()), float(data.max()))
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


def with_notes(raster: Raster, notes: Sequence[BandNote]) -> Raster:
    """The raster with its bands' names, and its values in their units."""
    if set(notes) == {BandNote()}:
        return raster
    names = [_plain(note.name) for note in notes]
    counted = [re.fullmatch(r"(?:band|layer|channel0?|ch|c)?(\d+)", name) for name in names]
    numbers = [int(found[1]) for found in counted if found]
    is_numbered = len(numbers) == len(names) and set(np.diff(numbers)) <= {1} and numbers[0] < 2
    if all(names) and len(set(names)) == len(names) and not is_numbered:
        raster = replace(raster, names=tuple(names))
    for roles in ([_plain(note.colour) for note in notes], names):  # a name overrules a role
        if set(COLOURS) <= set(roles):
            extra = "band after colours" if raster.extra == "band" else raster.extra
            raster = replace(raster, colours=tuple(map(roles.index, COLOURS)), extra=extra)
    if any(units := tuple(_unit(note.unit) for note in notes)):
        raster = replace(raster, units=units)
    if all((note.scale, note.offset) == (1, 0) for note in notes):
        return raster

    def read() -> Values:
        stored = raster.read()
        values = stored.astype(np.float32)
        values[~raster.is_data(stored)] = np.nan
        values *= [note.scale for note in notes]
        values += [note.offset for note in notes]
        return values

    last: Extra = "band after colours" if raster.colours else "band"  # transparency has no units
    return replace(raster, value_type=np.dtype(np.float32), read=read, no_data=None, extra=last)


@lru_cache
def _plain(name: str | None) -> str:
    """One spelling for B02, b2 and B_2."""
    words = re.findall(r"\d+|[^\W\d_]+", (name or "").casefold())
    return "".join(word.lstrip("0") or "0" for word in words)


@lru_cache
def _unit(text: str | None) -> str:
    spelt = _plain(text)
    return next((u for u, words in _UNIT_SPELLINGS.items() if re.fullmatch(words, spelt)), spelt)


def _unlike(what: str, own: Sequence[str], wanted: Sequence[str]) -> ValueError:
    these, those = (", ".join(filter(None, dict.fromkeys(each))) for each in (own, wanted))
    return ValueError(
        f"its {what} {these}, and the model's {those}: correct the file if they are the same "
        "(`rio edit-info` does for a GeoTIFF), or else fit on images like it"
    )


def other_bands(count: int, bands: Bands) -> ValueError:
    wanted = f"{bands.count} bands" if bands.count else "grey or colour"
    return ValueError(
        f"it has {count} band{'s' * (count > 1)}, and the model reads {wanted}: "
        "keep each kind in a folder, and a model, of its own"
    )


def on_white(image: Image.Image) -> Image.Image:
    """The picture with any transparency laid on white."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def projection_for(axes: str, reading: Reading) -> Stack:
    """What is read of slices along these axes: Z for depth, T for time, or any other letter."""
    if reading.stack != "auto":
        return reading.stack
    if axes == "Z":
        return "max"
    if axes:
        raise ValueError(
            "it has several frames or pages, and does not say that they are a z-stack: choose "
            "with --stack first, max or mean, which a model keeps"
        )
    return "first"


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


def projected_frames(
    image: Image.Image, frames: Sequence[int], stack: Stack
) -> Image.Image | Raster:
    """The projection of these frames of an 8-bit picture, or else the first of them."""
    if frames[0]:
        image.seek(frames[0])
    if stack == "first" or len(frames) < 2:
        return image

    def read_frame(number: int) -> Values:
        image.seek(frames[number])
        return np.asarray(on_white(ImageOps.exif_transpose(image)))[..., :3]

    first = Raster((image.height, image.width, 3), np.dtype(np.uint8), lambda: read_frame(0))
    return projected(first, read_frame, len(frames), stack)

"""Finding a collection's bands, and the scale of their values, from a sample of its images."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewlabel.data.images.bands import PICTURES, Bands, Depth, Range
from fewlabel.data.images.decode import Decoded, decode_whole, decoded_or_reason
from fewlabel.data.images.kinds import StackRule
from fewlabel.data.images.opening import opened, pixel_metres_of
from fewlabel.data.images.origins import Images, Origin, Window
from fewlabel.data.images.raster import COLOURS, Raster, Values
from fewlabel.errors import InputError
from fewlabel.runtime.progress import say

_SAMPLE = 256  # images
_LEAST_SAMPLE, _ENOUGH_VALUES = 16, 300_000_000  # with large files, both end the sample early
_VALUES_AN_IMAGE = 1 << 15  # that are kept for the mean and deviation
_USUAL_SHARE = 0.95  # of the images; the others may widen the range only so far:
_MOST_WIDENING = 3
_MOST_UNLIKE = 0.25  # the share of the images that may be of another size than the rest


@dataclass(frozen=True)
class _Seen:
    count: int | None  # of the bands of data; None for a picture
    stored: int  # bands, with transparency
    pixels: int
    raster: Raster | None = None  # None for an 8-bit picture, whose pixels need not be read
    some: Values | None = None  # [1, n, C] of its pixels
    extremes: NDArray[np.float64] | None = None  # [2, C]; infinite where a band has no data


def measure_bands(
    images: Images,
    picked: Sequence[int] = (),
    *,
    stack: StackRule | None = None,
    quiet: bool = False,
) -> Bands:
    """The bands that most of the images have. It depends on the images alone, not their order.

    Unless `quiet`, it says so if there are no stacks to project.
    """
    bands = PICTURES.model_copy(update={"stack": stack or "auto"})
    if not (seen := _look_at_sample(images, bands)):
        return bands  # whoever decodes them says why
    if _has_stacks(seen):
        bands = bands.model_copy(update={"stack": "max" if bands.stack == "auto" else stack})
    elif stack in ("max", "mean") and not quiet:
        say(f"Found no stacks for --stack {stack}. An array's third axis is read as bands.")
    bands = bands.model_copy(update=_layout(list(seen.values()), picked))
    bands = bands.model_copy(update=_agreed_notes(_usable(seen, bands).values(), bands))
    usable = _usable(seen, bands)
    deep = [one for one in usable.values() if one.raster and one.raster.depth]
    wide = 2 * len(deep) > len(usable)
    ranges = _ranges(deep, bands, apart=wide)
    bands = bands.model_copy(
        update={"wide": wide, "ranges": ranges, "image_metres": _usual_metres(usable)}
    )
    if bands.are_colours and not wide:
        return bands
    return bands.model_copy(update=_moments(usable, bands))


def require_same_measure(images: Images, bands: Bands, *, of_size: bool) -> None:
    """Refuse images that a model with these bands would misread. `of_size` checks their extent."""
    usable = _usable(_look_at_sample(images, bands), bands)
    off_scale = [one for one in usable.values() if _is_off_scale(one, bands)]
    if 2 * len(off_scale) > len(usable):
        raster, extremes = off_scale[0].raster, off_scale[0].extremes
        these = "8-bit pictures"
        if raster and raster.depth and extremes is not None:
            these = f"values from {extremes[0].min():g} to {extremes[1].max():g}"
        problem = (
            f"The model learnt from other values ({bands}) than these images have ({these}), so "
            "it would see them too dark or too bright."
        )
        if bands.calibrated:
            raise InputError(f"{problem} Convert them to its units, or fit on images like them.")
        say(f"Warning: {problem} Fit it again, and it will follow the scale that files give.")
    sizes = _sizes(usable) if of_size and bands.image_metres else []
    unlike = [(metres, pixel) for metres, pixel in sizes if not bands.covers_as_much(metres)]
    if bands.image_metres and len(unlike) > _MOST_UNLIKE * min(len(usable), _LEAST_SAMPLE):
        metres, pixel = unlike[0]
        raise InputError(
            f"The model learnt from images {_length(bands.image_metres)} across, and these are "
            f"{_length(metres)} across, so it would see things at the wrong size. At their "
            f"resolution, that takes windows of --tile {bands.image_metres / pixel:.0f}. Give "
            "that with images at least so large, or fit on images like these."
        )


def _look_at_sample(images: Images, bands: Bands) -> dict[Origin, _Seen]:
    seen, values = dict[Origin, _Seen](), 0
    for origin in map(images.__getitem__, _sample(images)):
        if isinstance(one := decoded_or_reason(partial(_look, bands=bands), origin), _Seen):
            seen[origin] = one
            values += math.prod(one.raster.shape) * one.raster.slices if one.raster else 0
        if len(seen) >= _LEAST_SAMPLE and values > _ENOUGH_VALUES:
            break
    if bands.stack == "auto" and _has_stacks(seen):
        say("Reading each z-stack as the maximum of its slices.")
    return seen


def _has_stacks(seen: dict[Origin, _Seen]) -> bool:
    return any(one.raster and one.raster.slices > 1 for one in seen.values())


def _sample(images: Images) -> Iterator[str]:
    """Names spread evenly through the sorted ones, however early it is cut short."""
    names, golden_ratio = sorted(images), (5**0.5 - 1) / 2
    count, chance = min(_SAMPLE, len(names)), random.Random(0)
    for turn in sorted(range(count), key=lambda turn: turn * golden_ratio % 1):
        # Anywhere in its stretch, since kinds of file may alternate.
        yield names[chance.randrange(turn * len(names) // count, (turn + 1) * len(names) // count)]


def _look(origin: Origin, bands: Bands) -> _Seen:
    with opened(origin, stack=bands.stack, calibrated=bands.calibrated) as image:
        if isinstance(image, Image.Image):
            return _Seen(None, 3 + image.has_transparency_data, image.width * image.height)
        if not isinstance(image, Raster):
            return _Seen(None, 3, image.shape[0] * image.shape[1])
        values = image.upright()
    height, width, count = values.shape
    extremes = np.array([[np.inf], [-np.inf]]).repeat(count, axis=1)
    for number in range(count):
        data = values[..., number][image.is_data(values[..., number])]
        if data.size:
            extremes[:, number] = data.min(), data.max()
    places = np.random.default_rng(0).integers(height * width, size=_VALUES_AN_IMAGE // count)
    some = values[places // width, places % width][None]
    stored = 3 if count == 1 else count
    kept = replace(image, read=some.copy)
    return _Seen(image.bands_of_data(values), stored, height * width, kept, some, extremes)


def _usable(seen: dict[Origin, _Seen], bands: Bands) -> dict[Origin, _Seen]:
    usable = {}
    for origin, one in seen.items():
        with suppress(ValueError):  # it has other bands, as decoding will say
            if not one.raster or one.raster.sources(bands):
                usable[origin] = one
    return usable


def _layout(seen: Sequence[_Seen], picked: Sequence[int]) -> dict[str, Any]:
    if not picked:
        return {"count": Counter(one.count for one in seen).most_common(1)[0][0]}
    count = Counter(one.count or (one.stored if max(picked) > 3 else 3) for one in seen)
    most = count.most_common(1)[0][0]
    if wrong := [number for number in picked if not 1 <= number <= most]:
        raise InputError(
            f"--bands names band {wrong[0]}, and these images have {most}. Count from 1 to {most}."
        )
    return {"count": most, "picked": tuple(picked)}


def _agreed_notes(seen: Iterable[_Seen], bands: Bands) -> dict[str, Any]:
    """The channels' names, units and colours, as the commonest kind of file gives them."""
    rasters = [one.raster for one in seen if one.raster]
    named = [raster for raster in rasters if raster.names]
    sets = Counter(frozenset(raster.names or ()) for raster in named).most_common(1)
    # Names that differ from file to file, such as dates, say nothing of what a band is.
    are_named = bool(sets) and 2 * sets[0][1] > len(named)
    if are_named:
        rasters = [raster for raster in named if set(raster.names or ()) == sets[0][0]]
    if not (kinds := Counter((raster.names, raster.units, raster.colours) for raster in rasters)):
        return {}
    commonest = kinds.most_common(1)[0][0]
    usual = next(r for r in rasters if (r.names, r.units, r.colours) == commonest)
    sources = usual.sources(bands)
    notes: dict[str, Any] = {"colours": usual.colours if bands.count else None}
    if usual.units:
        notes["units"] = tuple(usual.units[band] for band in sources)
    if are_named and usual.names and (bands.count or not set(COLOURS) <= set(usual.names)):
        notes["names"] = tuple(usual.names[band] for band in sources)
    return notes


def _sizes(seen: dict[Origin, _Seen]) -> list[tuple[float, float]]:
    """In metres, for the first images: the side of a square that is as large, and of a pixel."""
    sizes = []
    for origin, one in islice(seen.items(), _LEAST_SAMPLE):
        if not (pixel := pixel_metres_of(origin)):
            continue
        if isinstance(origin, Window):
            sizes.append((pixel * (origin.width * origin.height) ** 0.5, pixel))
        elif not (one.raster and one.raster.is_dicom):  # a scan is framed to fit the patient
            sizes.append((pixel * one.pixels**0.5, pixel))
    return sizes


def _usual_metres(seen: dict[Origin, _Seen]) -> float | None:
    sides = [metres for metres, _ in _sizes(seen)]
    median = float(np.median(sides or [0]))
    alike = sum(math.isclose(side, median, rel_tol=0.2) for side in sides)
    agree = alike >= (1 - _MOST_UNLIKE) * min(len(seen), _LEAST_SAMPLE)
    return float(f"{median:.3g}") if sides and agree else None


def _length(metres: float) -> str:
    return f"{round(metres, 1):,g} m" if metres > 0.1 else f"{metres * 1e6:,.0f} µm"


def _is_off_scale(one: _Seen, bands: Bands) -> bool:
    """Whether the image's values mean something else than the model's, and not only are rare."""
    if not (one.raster and one.raster.depth and one.some is not None):
        return bands.wide
    raster, values = one.raster, one.some[0][:, one.raster.sources(bands)]
    values = values[raster.is_data(values).all(axis=1)].astype(float)
    if not (len(values) and np.ptp(values)):  # a blank or saturated frame shows no scale
        return False
    if not (span := bands.range_for(raster.depth)):  # 16 bits then span their type
        return raster.depth == "integer" and values.max() < np.iinfo(raster.value_type).max / 4
    low, high, median = np.array(span.low), np.array(span.high), np.median(values, axis=0)
    outside = np.maximum(low - median, median - high) > (high - low) / 4
    are_fractions = raster.depth == "float" and 0 < np.abs(values).max() < 2 < high.max() / 50
    return bool(outside.mean() >= 0.5 or are_fractions)


def _ranges(deep: Sequence[_Seen], bands: Bands, *, apart: bool) -> dict[Depth, Range]:
    """Integers and floats have a range each, or share one if they seem to be in the same units."""
    by_depth: dict[Depth, list[NDArray[np.float64]]] = {}
    for one in deep:
        assert one.raster and one.raster.depth and one.extremes is not None
        # A DICOM collection's scale spans its files' windows.
        extremes = np.array(one.raster.window)[:, None] if one.raster.window else one.extremes
        by_depth.setdefault(one.raster.depth, []).append(extremes[:, one.raster.sources(bands)])
    ranges = {depth: _range(found, apart=apart) for depth, found in by_depth.items()}
    if len(ranges) == 2 and ranges["integer"].overlaps(ranges["float"]):
        return dict.fromkeys(ranges, _range([*chain(*by_depth.values())], apart=apart))
    return ranges


def _range(found: list[NDArray[np.float64]], *, apart: bool) -> Range:
    """From the least value to the greatest, unless a few images lie far outside the rest."""
    extremes = np.stack(found)  # [images, 2, channels]
    if not apart:  # among 8-bit pictures, colours keep their balance
        extremes[:, 0] = extremes[:, 0].min(axis=1, keepdims=True)
        extremes[:, 1] = extremes[:, 1].max(axis=1, keepdims=True)
    low, high = zip(*(_span(*each.T) for each in np.moveaxis(extremes, 2, 0)), strict=True)
    return Range(low=low, high=high)


def _span(lows: Values, highs: Values) -> tuple[float, float]:
    lows, highs = lows[np.isfinite(lows)], highs[np.isfinite(highs)]
    if not len(lows):
        return 0.0, 1.0
    low = np.quantile(lows, 1 - _USUAL_SHARE, method="higher")
    high = np.quantile(highs, _USUAL_SHARE, method="lower")
    reach = _MOST_WIDENING * (high - low) if high > low else np.inf
    low, high = max(lows.min(), low - reach), min(highs.max(), high + reach)
    return (low, high) if high > low else (min(low, 0), max(high, 0) + (high == 0))


def _moments(seen: dict[Origin, _Seen], bands: Bands) -> dict[str, tuple[float, ...]]:
    """Each channel's mean and deviation over the pixels that hold data."""
    sums = np.zeros((3, bands.channels))
    for origin, one in seen.items():
        if one.raster and one.some is not None:
            channels = [
                one.raster.scaled(one.some, bands, channel)[
                    one.raster.is_data(one.some[..., source])
                ]
                for channel, source in enumerate(one.raster.sources(bands))
            ]
        else:
            picture = decoded_or_reason(lambda o: decode_whole(o, side=96, bands=bands), origin)
            if not isinstance(picture, Decoded):
                continue
            channels = list(np.moveaxis(picture.pixels, 2, 0) / np.iinfo(bands.pixel_type).max)
        sums += [[np.sum(data.astype(float) ** power) for data in channels] for power in range(3)]
    mean, square = sums[1:] / sums[0].clip(min=1)
    std = np.sqrt((square - mean**2).clip(min=0))
    # A band that never varies must not have its rounding magnified.
    return {"mean": tuple(mean.tolist()), "std": tuple(np.where(std > 1e-4, std, 1.0).tolist())}

"""Finding a collection's bands, and the scale of their values, from a sample of its images."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewlabel.data.images.bands import Bands, Depth, Range
from fewlabel.data.images.decode import Decoded, decode_whole, decoded_or_reason
from fewlabel.data.images.kinds import Stack
from fewlabel.data.images.opening import opened
from fewlabel.data.images.origins import Images, Item, Origin, Window
from fewlabel.data.images.raster import Raster, Values
from fewlabel.errors import InputError
from fewlabel.runtime.progress import say

_SAMPLE = 256  # images
_LEAST_SAMPLE, _ENOUGH_VALUES = 16, 300_000_000  # with large files, both end the sample early
_VALUES_AN_IMAGE = 1 << 15  # that are kept for the mean and deviation
_USUAL_SHARE = 0.95  # of the images; the others may widen the range only so far:
_MOST_WIDENING = 3


@dataclass(frozen=True)
class _Seen:
    count: int | None  # of the bands of data; None for a picture
    stored: int  # bands, with transparency
    raster: Raster | None = None  # None for an 8-bit picture, whose pixels need not be read
    some: Values | None = None  # [1, n, C] of its pixels
    extremes: NDArray[np.float64] | None = None  # [2, C]; infinite where a band has no data


def measure_bands(
    images: Images, picked: Sequence[int] = (), *, stack: Stack | None = None, quiet: bool = False
) -> Bands:
    """The bands that most of the images have. It depends on the images alone, not their order.

    Unless `quiet`, it says so if slices go unread, or if there are none to project.
    """
    stack = stack or "first"
    if not quiet:
        _mention_stacks(images, stack)
    seen, values = dict[Origin, _Seen](), 0
    for origin in map(images.__getitem__, _sample(images)):
        if isinstance(one := decoded_or_reason(partial(_look, stack=stack), origin), _Seen):
            seen[origin] = one
            values += math.prod(one.raster.shape) * one.raster.slices if one.raster else 0
        if len(seen) >= _LEAST_SAMPLE and values > _ENOUGH_VALUES:
            break
    if not seen:
        return Bands(stack=stack)  # whoever decodes them says why
    bands = _layout(list(seen.values()), picked).model_copy(update={"stack": stack})
    usable = {o: one for o, one in seen.items() if not one.raster or one.raster.can_give(bands)}
    deep = [one for one in usable.values() if one.raster and one.raster.depth]
    wide = 2 * len(deep) > len(usable)
    bands = bands.model_copy(update={"wide": wide, "ranges": _ranges(deep, bands, apart=wide)})
    if bands.are_colours and not wide:
        return bands
    return bands.model_copy(update=_moments(usable, bands))


def _mention_stacks(images: Images, stack: Stack) -> None:
    def is_stack(origin: Origin) -> bool:
        with opened(origin, stack="max") as image:  # which reads no pixels yet
            return isinstance(image, Raster) and image.slices > 1

    files = (name for name in _sample(images) if not isinstance(images[name], Item | Window))
    example = next((n for n in files if decoded_or_reason(is_stack, images[n]) is True), None)
    if example and stack == "first":
        say(
            f"Only the first slice or frame is read of stacks such as {example!r}. "
            "To use them all, project them with --stack max or --stack mean."
        )
    elif not example and stack != "first" and not isinstance(next(iter(images.values())), Window):
        say(f"Found no stacks for --stack {stack}. An array's third axis is read as bands.")


def _sample(images: Images) -> Iterator[str]:
    """Names spread evenly through the sorted ones, however early it is cut short."""
    names, golden_ratio = sorted(images), (5**0.5 - 1) / 2
    count, chance = min(_SAMPLE, len(names)), random.Random(0)
    for turn in sorted(range(count), key=lambda turn: turn * golden_ratio % 1):
        # Anywhere in its stretch, since kinds of file may alternate.
        yield names[chance.randrange(turn * len(names) // count, (turn + 1) * len(names) // count)]


def _look(origin: Origin, stack: Stack) -> _Seen:
    with opened(origin, stack=stack) as image:
        if not isinstance(image, Raster):
            return _Seen(None, 3 + (isinstance(image, Image.Image) and image.has_transparency_data))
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
    return _Seen(
        image.bands_of_data(values), stored, replace(image, read=some.copy), some, extremes
    )


def _layout(seen: Sequence[_Seen], picked: Sequence[int]) -> Bands:
    if not picked:
        return Bands(count=Counter(one.count for one in seen).most_common(1)[0][0])
    count = Counter(one.count or (one.stored if max(picked) > 3 else 3) for one in seen)
    most = count.most_common(1)[0][0]
    if wrong := [number for number in picked if not 1 <= number <= most]:
        raise InputError(
            f"--bands names band {wrong[0]}, and these images have {most}. Count from 1 to {most}."
        )
    return Bands(count=most, picked=tuple(picked))


def _ranges(deep: Sequence[_Seen], bands: Bands, *, apart: bool) -> dict[Depth, Range]:
    """From the least value to the greatest, unless a few images lie far outside the rest."""
    by_depth: dict[Depth, list[NDArray[np.float64]]] = {}
    for one in deep:
        assert one.raster and one.raster.depth and one.extremes is not None
        by_depth.setdefault(one.raster.depth, []).append(one.extremes[:, one.raster.sources(bands)])
    ranges = {}
    for depth, found in by_depth.items():
        extremes = np.stack(found)  # [images, 2, channels]
        if not apart:  # among 8-bit pictures, colours keep their balance
            extremes[:, 0] = extremes[:, 0].min(axis=1, keepdims=True)
            extremes[:, 1] = extremes[:, 1].max(axis=1, keepdims=True)
        low, high = zip(*(_span(*each.T) for each in np.moveaxis(extremes, 2, 0)), strict=True)
        ranges[depth] = Range(low=low, high=high)
    return ranges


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

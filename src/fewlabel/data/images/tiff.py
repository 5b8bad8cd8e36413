"""Rasters from the TIFF files of science and GIS."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from itertools import islice
from typing import IO, Any

import numpy as np

from fewlabel.data.images.kinds import Stack, require_within_limits
from fewlabel.data.images.raster import (
    MOST_SLICES,
    THUMBNAIL_OR_MASK,
    Extra,
    Raster,
    Values,
    array_raster,
    projected,
)


def tiff_raster(file: IO[bytes], *, stack: Stack = "first") -> Raster | None:
    """None for an 8-bit picture, which Pillow reads in more of its colour spaces."""
    import tifffile
    from tifffile import PHOTOMETRIC

    tiff = tifffile.TiffFile(file)
    page = tiff.pages.first
    plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    if not plain or page.dtype is None:
        return None
    # Only these kinds say what their pages are. A series of other pages is not even counted.
    series = tiff.series[0] if tiff.is_ome or tiff.is_imagej or tiff.is_shaped else None
    no_data = page.tags.valueof("GDAL_NODATA")
    facts: dict[str, Any] = {
        "no_data": None if no_data is None else float(no_data.replace(",", ".")),
        "orientation": int(page.tags.valueof("Orientation", 1)),
    }
    if series and (set(series.axes) == set("QYX") or series.axes == "YXC"):  # an array as it was
        return replace(array_raster(series.shape, series.dtype, series.asarray), **facts)
    height, width, count = page.imagelength, page.imagewidth, page.samplesperpixel
    if series and count == 1 and "C" in series.axes:  # a microscope's channels, a page each
        numbers = np.arange(math.prod(series.shape[:-2])).reshape(series.shape[:-2])
        numbers = np.moveaxis(numbers, series.axes.index("C"), -1)
        numbers = numbers.reshape(-1, numbers.shape[-1])  # [slices, channels]
        read_page = _page_reader(tiff, series)

        def channels(number: int) -> Values:
            return np.stack([read_page(n).reshape(height, width) for n in numbers[number]], axis=2)

        first = Raster((height, width, numbers.shape[1]), page.dtype, lambda: channels(0), **facts)
        return projected(first, channels, len(numbers), stack)
    pages, read_page = _slice_pages(tiff, series, stack)
    slices = pages * page.imagedepth
    planar = page.planarconfig == tifffile.PLANARCONFIG.SEPARATE
    is_bytes = page.bitspersample <= 8 and page.dtype.kind in "bu"
    is_picture = is_bytes and (count == 1 or (count == 3 and page.photometric == PHOTOMETRIC.RGB))
    if is_picture and (stack == "first" or slices == 1 or page.bitspersample < 8):
        return None
    require_within_limits(height, width, count * page.imagedepth, page.dtype.itemsize)
    read_page = lru_cache(maxsize=1)(read_page)  # a page may hold a whole volume

    def values(number: int) -> Values:
        at, depth = divmod(number, page.imagedepth)
        stored = read_page(at).reshape(page.shaped)[:, depth]  # [planes, H, W, samples]
        if page.photometric == PHOTOMETRIC.MINISWHITE and stored.dtype.kind == "u":
            stored = 2**page.bitspersample - 1 - stored
        return np.moveaxis(stored[..., 0], 0, 2) if planar else stored[0]

    first = Raster((height, width, count), page.dtype, lambda: values(0), extra_band(page), **facts)
    return projected(first, values, slices, stack)


def extra_band(page: Any) -> Extra:
    """What a TIFF page's band after the grey one, or after the colours, is."""
    extra: Extra = "band after colours" if page.photometric.name in ("RGB", "YCBCR") else "band"
    if page.samplesperpixel in (2, 4) and page.dtype.kind == "u" and len(page.extrasamples) == 1:
        kinds: dict[int, Extra] = {1: "premultiplied", 2: "alpha or band"}
        return kinds.get(page.extrasamples[0], extra)
    return extra


def _slice_pages(tiff: Any, series: Any, stack: Stack) -> tuple[int, Callable[[int], Values]]:
    """How many pages of a TIFF file are to be read, and a function that reads one."""
    first = tiff.pages.first
    pages = [first]
    if stack != "first":
        if series and series.size > first.size:
            return series.size // first.size, _page_reader(tiff, series)
        others = (page.aspage() for page in islice(tiff.pages, 1, MOST_SLICES + 1))
        pages += [
            page
            for page in others
            if (page.shaped, page.dtype) == (first.shaped, first.dtype)
            and not page.subfiletype & THUMBNAIL_OR_MASK
        ]
    return len(pages), lambda number: pages[number].asarray(maxworkers=1)


def _page_reader(tiff: Any, series: Any) -> Callable[[int], Values]:
    """A function that reads a page of the file's first series."""
    if series.is_truncated:  # ImageJ describes only the first page of a large file
        mapped = cache(lambda: series.asarray(out="memmap").reshape(-1, tiff.pages.first.size))
        return lambda number: mapped()[number]
    return lambda number: tiff.asarray(key=int(number), series=0, maxworkers=1)

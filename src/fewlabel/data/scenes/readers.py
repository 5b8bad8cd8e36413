"""A reader for each kind of large image, and choosing one by what the file holds."""

import math
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from fewlabel.data.images.ground import JPEG_2000, is_placed, open_dataset
from fewlabel.data.images.kinds import Reading, is_slide, require_within_limits
from fewlabel.data.images.opening import opened, pixel_metres_of, series_number
from fewlabel.data.images.origins import Origin, Scene, Series, Window, open_file, stamp
from fewlabel.data.images.raster import (
    COLOURS,
    BandNote,
    Extra,
    Raster,
    Values,
    on_white,
    with_notes,
)
from fewlabel.data.images.tiff import (
    COARSEST_MICROSCOPE,
    TiffImage,
    extra_band,
    is_tiff,
    tiff_image,
)
from fewlabel.errors import InputError

KEPT_BYTES = 1 << 30  # of decoded pictures
_TURNED = (5, 6, 7, 8)  # the orientations that swap height and width
_OPEN_FILES, _OPEN_SLIDES = 64, 16  # each slide keeps 32 MB of decoded tiles
_BLOCK = 2048  # the side of what is read of a slide at once, in a level's pixels
_MOST_DETAIL = 8  # pixels along a side that are averaged into one
_SCANNERS = ("svs", "philips", "bif", "ndpi", "scn")  # as tifffile names them

_kept = OrderedDict[tuple[Scene, Reading], Raster]()
_lock = threading.Lock()


def open_scene(source: Origin) -> Scene:
    """Only its header is read."""
    if isinstance(source, Path) and is_slide(source.name):
        return _open_slide(source)
    scene = _reader_for(source)
    if isinstance(scene, Slide):
        return scene
    metres = pixel_metres_of(source)
    power = _power_for(metres) if scene.is_slide else None
    return replace(scene, is_placed=is_placed(source), pixel_metres=metres, magnification=power)


def _reader_for(source: Origin) -> Scene:
    if not isinstance(source, Path | Series):
        return _open_picture(source)
    with open_file(source) as file:
        start = file.read(132)
        if isinstance(source, Path) and start.startswith(JPEG_2000):
            with open_dataset(source) as dataset:
                return RasterScene(source, stamp(source), dataset.width, dataset.height)
        if not is_tiff(start):
            return _open_picture(source)
        image = tiff_image(file, series_number(source))
        tiff, page = image.tiff, image.page
        size, is_upright = (
            (page.imagewidth, page.imagelength),
            page.tags.valueof("Orientation", 1) == 1,
        )
        is_colour = (page.samplesperpixel, page.bitspersample) == (3, 8)
        is_simple = image.is_plain and is_upright and page.bitspersample >= 8
        has_tiles = page.is_tiled and page.imagedepth == 1
        if tiff.is_ome and image.series and not image.series.is_multifile:
            is_pyramid = image.series.is_pyramidal
            if is_simple and (has_tiles or is_pyramid) and not is_placed(source):
                return OmeScene(source, stamp(source), *size, is_slide=is_colour and is_pyramid)
        if not isinstance(source, Path):
            return _open_picture(source)
        is_scanned = any(getattr(tiff, f"is_{scanner}") for scanner in _SCANNERS)
        is_pyramid = is_colour and has_tiles and tiff.series[0].is_pyramidal
        if (is_scanned or is_pyramid) and not is_placed(source):
            return _open_slide(source)
        # GDAL knows no stacks, channel pages or orientation.
        is_first = image.is_one_page and page.offset == tiff.pages.first.offset
        if is_simple and (is_first or is_scanned) and page.photometric.name != "MINISWHITE":
            return RasterScene(source, stamp(source), *size, extra_band(page))
    return _open_picture(source)


@dataclass(frozen=True)
class Unreadable(Scene):
    """Stands for a file that gives no windows, so that it is reported as other images are."""

    reason: str

    def read(self, window: Window, reading: Reading) -> Raster | Values:
        raise ValueError(self.reason)


@dataclass(frozen=True)
class Picture(Scene):
    """In a format that allows no jump to a part. It is decoded whole, and the latest are kept."""

    has_gaps: bool
    may_be_mosaic: bool  # whether it is in 8-bit colour, and does not come from a camera

    def read(self, window: Window, reading: Reading) -> Raster:
        whole = _decoded(self, reading)
        values = whole.read()[np.ix_(*_rows_and_columns(window))]
        return replace(whole, shape=values.shape, read=lambda: values)

    def may_have_gaps(self) -> bool:
        return self.has_gaps


def _rows_and_columns(window: Window, shrink: float = 1) -> tuple[Values, Values]:
    """The pixels to read, in a level so many times smaller. A glance takes only some of them."""

    def along(start: int, length: int, wanted: int) -> Values:
        every = max(1, round(length / shrink))
        count = min(every, _MOST_DETAIL * wanted) if window.grid else wanted
        return ((start + (np.arange(count) + 0.5) * length / count) / shrink).astype(np.int64)

    height, width = window.shape
    return along(window.y, window.height, height), along(window.x, window.width, width)


def _open_picture(source: Origin) -> Picture:
    with opened(source, calibrated=True) as image:
        if isinstance(image, Raster):
            (height, width, _), turn = image.shape, image.orientation
            has_gaps = image.no_data is not None or image.value_type.kind in "if"
            has_gaps |= image.extra in ("alpha", "premultiplied")
            may_be_mosaic = not image.depth and image.shape[2] in (3, 4)
        elif isinstance(image, Image.Image):
            (width, height), has_gaps = image.size, image.has_transparency_data
            # Pillow's size of a TIFF file is upright already, and `getexif` would decode a PNG.
            has_exif = "exif" in image.info and image.format != "TIFF"
            exif = image.getexif() if has_exif else Image.Exif()
            turn = exif.get(ExifTags.Base.Orientation, 1)
            is_grey = Image.getmodebase(image.mode) == "L"
            may_be_mosaic = not is_grey and ExifTags.Base.Make not in exif
        else:
            (height, width, _), turn, has_gaps, may_be_mosaic = image.shape, 1, False, False
    if turn in _TURNED:
        height, width = width, height
    return Picture(source, stamp(source), width, height, has_gaps, may_be_mosaic)


def _decoded(scene: Picture, reading: Reading) -> Raster:
    with _lock:
        if (scene, reading) not in _kept:
            _kept[scene, reading] = _decode(scene.source, reading)
        _kept.move_to_end((scene, reading))
        while len(_kept) > 1 and sum(each.read().nbytes for each in _kept.values()) > KEPT_BYTES:
            _kept.popitem(last=False)
        return _kept[scene, reading]


def _decode(source: Origin, reading: Reading) -> Raster:
    values: Values
    with opened(source, stack=reading.stack, calibrated=reading.calibrated) as image:
        if isinstance(image, Raster):
            values = image.upright()
            return replace(
                image,
                shape=values.shape,
                value_type=values.dtype,
                read=lambda: values,
                orientation=1,
            )
        if isinstance(image, Image.Image):
            ImageOps.exif_transpose(image, in_place=True)
            mode = "RGBA" if image.has_transparency_data else "RGB"
            values = np.asarray(image if image.mode == mode else image.convert(mode))
        else:
            values = image
    return Raster(
        values.shape, values.dtype, lambda: values, "alpha" if values.shape[2] == 4 else "band"
    )


@dataclass(frozen=True)
class RasterScene(Scene):
    """A GeoTIFF, other plain TIFF or JPEG 2000 file of any size, through rasterio."""

    source: Path
    extra: Extra = "band"

    def read(self, window: Window, reading: Reading) -> Raster | Values:
        raster = self.with_gaps(window, reading)
        is_picture = raster.shape[2] == 1 or (raster.shape[2] == 3 and self.extra != "band")
        if raster.value_type != np.uint8 or not is_picture:
            return raster
        # As in a whole file, the no-data of an 8-bit picture stays the colour that it is.
        if raster.is_described:
            return replace(raster, no_data=None)
        return raster.read().repeat(3 // raster.shape[2], axis=2)

    def may_have_gaps(self) -> bool:
        dataset, lock = _dataset(self)
        with lock:
            flags = {flag.name for band in dataset.mask_flag_enums for flag in band}
        return flags != {"all_valid"} or np.dtype(dataset.dtypes[0]).kind != "u"

    def data_mask(self, window: Window) -> NDArray[np.bool_] | bool:
        dataset, lock = _dataset(self)
        with lock:
            if not any(flag.name == "per_dataset" for flag in dataset.mask_flag_enums[0]):
                return True
            mask = dataset.read_masks(1, window=_ranges(window), out_shape=window.shape)
        return np.asarray(mask > 0)

    def with_gaps(self, window: Window, reading: Reading) -> Raster:
        """The window as a raster that knows its no-data, even if it is a picture."""
        import rasterio
        from rasterio.enums import Resampling

        dataset, lock = _dataset(self)
        kind = np.dtype(dataset.dtypes[0])
        shape = (window.height, window.width) if window.scale > 1 else window.shape
        require_within_limits(*shape, dataset.count, kind.itemsize)
        resampling = Resampling.average if window.grid else Resampling.nearest
        try:
            with lock, rasterio.Env():
                planes = dataset.read(
                    window=_ranges(window), out_shape=shape, resampling=resampling
                )
                roles = [role.name for role in dataset.colorinterp]
                said = dataset.descriptions, roles, dataset.units, dataset.scales, dataset.offsets
        except rasterio.errors.RasterioIOError as error:  # whose own text only points to its cause
            raise ValueError(f"this part of the file is damaged ({error.__cause__})") from error
        values = np.ascontiguousarray(np.moveaxis(planes, 0, 2))
        raster = Raster(values.shape, kind, lambda: values, self.extra, dataset.nodata)
        if self.extra == "band" and len(roles) > 3 and set(COLOURS) <= set(roles):
            # GDAL keeps the bands' roles in metadata of its own, where TIFF's tags cannot say them.
            has_alpha = roles[3:] == ["alpha"] and kind.kind == "u"
            extra: Extra = "alpha or band" if has_alpha else "band after colours"
            raster = replace(raster, extra=extra, colours=tuple(map(roles.index, COLOURS)))
        return with_notes(raster, [*map(BandNote, *said)]) if reading.calibrated else raster


@lru_cache(maxsize=_OPEN_FILES)
def _dataset(scene: RasterScene) -> tuple[Any, threading.Lock]:
    """A dataset serves one thread at a time."""
    return open_dataset(scene.source), threading.Lock()


def _ranges(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    return (window.y, window.y + window.height), (window.x, window.x + window.width)


@dataclass(frozen=True)
class OmeScene(Scene):
    """A tiled OME-TIFF image of any size, with its channels, slices and pyramid."""

    source: Path | Series

    def read(self, window: Window, reading: Reading) -> Raster:
        image, lock = _ome_image(self)
        shrinks = [self.width / level.keyframe.imagewidth for level in image.series.levels]
        level = max(n for n, each in enumerate(shrinks) if not n or each * window.scale < 1.02)
        page = image.series.levels[level].keyframe
        rows, columns = _rows_and_columns(window, shrinks[level])
        part = rows.clip(max=page.imagelength - 1), columns.clip(max=page.imagewidth - 1)
        with lock:
            raster = image.part(level, part, reading)
            values = raster.read()
        return replace(raster, read=lambda: values)

    def may_have_gaps(self) -> bool:
        return bool(_ome_image(self)[0].page.dtype.kind != "u")


@lru_cache(maxsize=_OPEN_FILES)
def _ome_image(scene: OmeScene) -> tuple[TiffImage, threading.Lock]:
    file = open_file(scene.source)
    image = tiff_image(file, series_number(scene.source))
    weakref.finalize(image, file.close)
    return image, threading.Lock()


@dataclass(frozen=True)
class Slide(Scene):
    """A whole slide, through OpenSlide."""

    source: Path

    def read(self, window: Window, reading: Reading) -> Values:
        slide, (height, width) = _slide(self.source, self.stamp), window.shape
        require_within_limits(height, width, 3, 1)
        across, down = window.width / width, window.height / height
        # A pyramid's level is often 4.0003 times smaller, say, and serves for 4.
        level = slide.get_best_level_for_downsample(1.01 * across)
        shrink = slide.level_downsamples[level]
        picture, block = Image.new("RGB", (width, height)), max(1, int(_BLOCK * shrink / across))
        for top, left in product(range(0, height, block), range(0, width, block)):
            size = min(block, width - left), min(block, height - top)
            corner = window.x + round(left * across), window.y + round(top * down)
            stored = (
                max(1, round(size[0] * across / shrink)),
                max(1, round(size[1] * down / shrink)),
            )
            try:
                part = on_white(slide.read_region(corner, level, stored)).convert("RGB")
            except Exception:  # after one damaged tile, OpenSlide refuses all until it is reopened
                _slide.cache_clear()
                raise
            picture.paste(part.resize(size, Image.Resampling.BICUBIC, reducing_gap=3), (left, top))
        return np.asarray(picture)


def _open_slide(file: Path) -> Slide:
    slide = _slide(file, stamp(file))
    metres = float(slide.properties.get("openslide.mpp-x", 0)) / 1e6
    known = metres if 0 < metres < COARSEST_MICROSCOPE else None
    left, top = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    return Slide(
        file,
        stamp(file),
        *slide.dimensions,
        is_slide=True,
        pixel_metres=known,
        magnification=float(slide.properties.get("openslide.objective-power", 0))
        or _power_for(known),
        bounds_origin=(left, top),
    )


def _power_for(pixel_metres: float | None) -> float | None:
    """Scanners give about 1 µm a pixel at 10x."""
    return 10 / 2 ** round(math.log2(pixel_metres * 1e6)) if pixel_metres else None


@lru_cache(maxsize=_OPEN_SLIDES)
def _slide(file: Path, stamp: str) -> Any:
    try:
        from openslide import OpenSlide
    except ImportError as error:  # of the package, or of the C library that it loads
        raise InputError(
            "Reading slides needs fewlabel's extra [slides]. "
            "Run: pip install openslide-python openslide-bin"
        ) from error
    return OpenSlide(file)

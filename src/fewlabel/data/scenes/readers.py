"""A reader for each kind of large image, and choosing one by what the file holds."""

import math
import threading
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from fewlabel.data.images.kinds import Stack, is_slide, require_within_limits
from fewlabel.data.images.opening import is_tiff, opened
from fewlabel.data.images.origins import Origin, Scene, Window, open_file, stamp
from fewlabel.data.images.raster import Extra, Raster, Values, on_white
from fewlabel.data.images.tiff import extra_band
from fewlabel.data.scenes.placement import JPEG_2000, has_sidecar, open_dataset
from fewlabel.errors import InputError

KEPT_BYTES = 1 << 30
_TURNED = (5, 6, 7, 8)  # the orientations that swap height and width

_kept = OrderedDict[tuple[Scene, Stack], Raster]()
_lock = threading.Lock()
_OPEN_DATASETS = 64
_COLOURS = ("red", "green", "blue")
_OPEN_SLIDES = 16  # each keeps 32 MB of decoded tiles
_BLOCK = 2048  # the side of what is read at once, in a level's pixels
# Glass is bright and has no colour; what a scanner left out is white or black.
_LEAST_CHROMA, _DARKEST_GLASS, _BLACK = 16, 190, 25


@dataclass(frozen=True)
class Unreadable(Scene):
    """Stands for a file that gives no windows, so that it is reported as other images are."""

    reason: str

    def read(self, window: Window, stack: Stack) -> Raster | Values:
        raise ValueError(self.reason)

    def may_have_gaps(self) -> bool:
        return False

    def content(self, window: Window) -> NDArray[np.bool_]:
        raise ValueError(self.reason)


def open_scene(source: Origin) -> Scene:
    """Only its header is read."""
    import tifffile

    if not isinstance(source, Path):
        return open_picture(source)
    with open_file(source) as file:
        start = file.read(132)
        if is_slide(source.name):
            return open_slide(source)
        if start.startswith(JPEG_2000):
            with open_dataset(source) as dataset:
                return RasterScene(source, stamp(source), dataset.width, dataset.height)
        if not is_tiff(start):
            return open_picture(source)
        file.seek(0)
        tiff = tifffile.TiffFile(file)
        page = tiff.pages.first
        if _is_slide(tiff) and not has_sidecar(source):
            return open_slide(source)
        if not _is_plain(tiff):
            return open_picture(source)
        size = page.imagewidth, page.imagelength
        return RasterScene(source, stamp(source), *size, extra_band(page))


def _is_slide(tiff: Any) -> bool:
    """Whether a scanner wrote it, or it is a pyramid of colour tiles with no place on Earth."""
    if tiff.is_svs or tiff.is_philips or tiff.is_bif or tiff.is_ndpi or tiff.is_scn:
        return True
    page = tiff.pages.first
    is_colour = page.samplesperpixel == 3 and page.bitspersample == 8
    return is_colour and page.is_tiled and not page.is_geotiff and tiff.series[0].is_pyramidal


def _is_plain(tiff: Any) -> bool:
    """Whether GDAL sees the image that we do: it knows no stacks, channel pages or orientation."""
    page = tiff.pages.first
    if page.photometric.name not in ("MINISBLACK", "RGB", "YCBCR") or page.bitspersample < 8:
        return False
    is_upright = page.tags.valueof("Orientation", 1) == 1
    return is_upright and (page.is_geotiff or tiff.series[0].size == page.size)


@dataclass(frozen=True)
class Picture(Scene):
    has_gaps: bool

    def read(self, window: Window, stack: Stack) -> Raster:
        whole, (height, width) = _decoded(self, stack), window.shape
        rows = window.y + (2 * np.arange(height) + 1) * window.height // (2 * height)
        columns = window.x + (2 * np.arange(width) + 1) * window.width // (2 * width)
        values = whole.read()[np.ix_(rows, columns)]
        return replace(whole, shape=values.shape, read=lambda: values)

    def may_have_gaps(self) -> bool:
        return self.has_gaps

    def content(self, window: Window) -> NDArray[np.bool_]:
        raster = self.read(window, "first")
        values = raster.read()
        if raster.extra in ("alpha", "premultiplied"):
            return values[..., -1] > 0
        return np.asarray(raster.is_data(values).any(axis=2))


def open_picture(source: Origin) -> Picture:
    """Its pixels are not read yet."""
    with opened(source) as image:
        if isinstance(image, Raster):
            (height, width, _), turn = image.shape, image.orientation
            has_gaps = image.no_data is not None or image.value_type.kind in "if"
            has_gaps |= image.extra in ("alpha", "premultiplied")
        elif isinstance(image, Image.Image):
            (width, height), has_gaps = image.size, image.has_transparency_data
            # Pillow's size of a TIFF file is upright already, and `getexif` would decode a PNG.
            has_exif = "exif" in image.info and image.format != "TIFF"
            turn = image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
        else:
            (height, width, _), turn, has_gaps = image.shape, 1, False
    if turn in _TURNED:
        height, width = width, height
    return Picture(source, stamp(source), width, height, has_gaps)


def _decoded(scene: Picture, stack: Stack) -> Raster:
    with _lock:
        if (scene, stack) not in _kept:
            _kept[scene, stack] = _decode(scene.source, stack)
        _kept.move_to_end((scene, stack))
        while len(_kept) > 1 and sum(each.read().nbytes for each in _kept.values()) > KEPT_BYTES:
            _kept.popitem(last=False)
        return _kept[scene, stack]


def _decode(source: Origin, stack: Stack) -> Raster:
    values: Values
    with opened(source, stack=stack) as image:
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
    source: Path
    extra: Extra = "band"

    def read(self, window: Window, stack: Stack) -> Raster | Values:
        raster = self._raster(window)
        # As in a whole file, the no-data of an 8-bit picture stays the colour that it is.
        if raster.value_type == np.uint8 and raster.shape[2] == 1:
            return raster.read().repeat(3, axis=2)
        if raster.value_type == np.uint8 and raster.shape[2] == 3 and self.extra != "band":
            return raster.read()
        return raster

    def may_have_gaps(self) -> bool:
        dataset, lock = _dataset(self)
        with lock:
            flags = {flag.name for band in dataset.mask_flag_enums for flag in band}
        return flags != {"all_valid"} or np.dtype(dataset.dtypes[0]).kind != "u"

    def content(self, window: Window) -> NDArray[np.bool_]:
        raster, (dataset, lock) = self._raster(window), _dataset(self)
        shown = raster.is_data(raster.read()).any(axis=2)
        with lock:
            if any(flag.name == "per_dataset" for flag in dataset.mask_flag_enums[0]):
                shown &= dataset.read_masks(1, window=_ranges(window), out_shape=window.shape) > 0
        return np.asarray(shown)

    def _raster(self, window: Window) -> Raster:
        import rasterio

        dataset, lock = _dataset(self)
        kind = np.dtype(dataset.dtypes[0])
        require_within_limits(*window.shape, dataset.count, kind.itemsize)
        try:
            with lock, rasterio.Env():
                planes = dataset.read(window=_ranges(window), out_shape=window.shape)
                roles = [role.name for role in dataset.colorinterp]
        except rasterio.errors.RasterioIOError as error:  # whose own text only points to its cause
            raise ValueError(f"this part of the file is damaged ({error.__cause__})") from error
        values = np.ascontiguousarray(np.moveaxis(planes, 0, 2))
        raster = Raster(values.shape, kind, lambda: values, self.extra, dataset.nodata)
        if self.extra == "band" and len(roles) > 3 and set(_COLOURS) <= set(roles):
            # GDAL keeps the bands' roles in metadata of its own, where TIFF's tags cannot say them.
            has_alpha = roles[3:] == ["alpha"] and kind.kind == "u"
            extra: Extra = "alpha or band" if has_alpha else "band after colours"
            return replace(raster, extra=extra, colours=tuple(map(roles.index, _COLOURS)))
        return raster


@lru_cache(maxsize=_OPEN_DATASETS)
def _dataset(scene: RasterScene) -> tuple[Any, threading.Lock]:
    """A dataset serves one thread at a time."""
    return open_dataset(scene.source), threading.Lock()


def _ranges(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    return (window.y, window.y + window.height), (window.x, window.x + window.width)


@dataclass(frozen=True)
class Slide(Scene):
    source: Path

    least_content: ClassVar[float] = 0.1  # fat and lung are mostly holes
    emptiness: ClassVar[str] = "empty glass"

    def read(self, window: Window, stack: Stack = "first") -> Values:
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

    def may_have_gaps(self) -> bool:
        return True

    def content(self, window: Window) -> NDArray[np.bool_]:
        pixels = self.read(window)
        high, low = pixels.max(axis=2), pixels.min(axis=2)
        return (high - low >= _LEAST_CHROMA) | ((high > _BLACK) & (high < _DARKEST_GLASS))


def open_slide(file: Path) -> Slide:
    slide = _slide(file, stamp(file))
    power = float(slide.properties.get("openslide.objective-power", 0))
    microns = float(slide.properties.get("openslide.mpp-x", 0))
    if not power and 0 < microns < 20:  # scanners give about 1 µm a pixel at 10x
        power = 10 / 2 ** round(math.log2(microns))
    left, top = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    return Slide(
        file,
        stamp(file),
        *slide.dimensions,
        magnification=power or None,
        pixel_metres=microns / 1e6 or None,
        bounds_origin=(left, top),
    )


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

"""Opening an image by what it holds, whatever it is called. A large one is not yet decoded."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from fewlabel.data.images.dicom import dicom_pixel_metres, dicom_raster
from fewlabel.data.images.ground import ground_pixel_metres
from fewlabel.data.images.kinds import (
    CUT_IT,
    MOST_PIXELS,
    Reading,
    StackRule,
    is_dicom_start,
    require_within_limits,
)
from fewlabel.data.images.origins import Item, Member, Origin, Series, Window, open_file
from fewlabel.data.images.raster import (
    MOST_SLICES,
    Raster,
    Values,
    array_raster,
    npy_raster,
    projected_frames,
    projection_for,
)
from fewlabel.data.images.tiff import is_tiff, tiff_image
from fewlabel.errors import require_extra

Opened = Image.Image | Values | Raster  # an 8-bit picture; a small one's RGB pixels; anything else

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
_TILE_BYTES, _TILE_SIDE = 1 << 15, 128
_PLAIN_SEGMENTS = (b"\xff\xe0", b"\xff\xdb", b"\xff\xc4")  # JFIF's mark, and the two tables
_FRAME, _SCAN = b"\xff\xc0", b"\xff\xda"
_DEEP_MODES = {"I": np.int32, "F": np.float32} | dict.fromkeys(("I;16", "I;16B"), np.uint16)

# Pillow's own limit is below a 200-megapixel phone's photos.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


@contextmanager
def opened(
    origin: Origin, *, stack: StackRule = "first", calibrated: bool = False
) -> Iterator[Opened]:
    reading = Reading(stack, calibrated)
    if isinstance(origin, Window):
        yield origin.scene.read(origin, reading)
        return
    image = origin.image() if isinstance(origin, Item) else origin
    if isinstance(image, str):  # a path, in a list of other kinds of image too
        image = Path(image)
    if isinstance(image, Path | Member | Series):
        with open_file(image) as file:
            yield _from_file(file, series_number(image), reading)
    elif isinstance(image, Image.Image):
        yield _from_pillow(image.copy())  # the caller's own must stay as it is
    else:
        array = np.asarray(image)
        yield array_raster(array.shape, array.dtype, lambda: array)


def series_number(origin: Origin) -> int | None:
    return origin.number if isinstance(origin, Series) else None


def pixel_metres_of(origin: Origin) -> float | None:
    """The side of a pixel, if the image's file gives it in a way that can be understood."""
    if isinstance(origin, Window):
        return origin.scene.pixel_metres
    if isinstance(origin, Item):
        return None
    with suppress(Exception), open_file(origin) as file:  # a map of Mars still has its pixels
        if is_dicom_start(start := file.read(132)):
            return dicom_pixel_metres(file)
        own = tiff_image(file, series_number(origin)).pixel_metres if is_tiff(start) else None
        return own or ground_pixel_metres(origin)
    return None


def _from_file(file: IO[bytes], series: int | None, reading: Reading) -> Opened:
    start = file.read(_TILE_BYTES)
    if _is_plain_tile(start):
        from imagecodecs import jpeg8_decode

        return jpeg8_decode(start)
    file.seek(0)
    if start.startswith(b"\x93NUMPY"):
        return npy_raster(file)
    if is_dicom_start(start):
        return dicom_raster(file, reading)
    if is_tiff(start):
        return _from_tiff(file, series, reading)
    is_heic = start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS and b"avif" not in start[:40]
    image = _open_picture(file, _heic_format() if is_heic else _FORMATS)
    if image.format == "PNG" and start[24] == 16:
        return _deep_png(image, file, colour_type=start[25])
    found = _from_pillow(image)
    # The other images in a phone's JPEG or HEIC file are previews, depth maps and the like.
    if not isinstance(found, Image.Image) or image.format in ("MPO", "HEIF"):
        return found
    if reading.stack == "auto" or reading.stack == "first":  # which stands for an animation
        return found
    frames = range(min(getattr(image, "n_frames", 1), MOST_SLICES + 1))
    return projected_frames(found, frames, reading.stack)


def _from_tiff(file: IO[bytes], series: int | None, reading: Reading) -> Opened:
    image = tiff_image(file, series, all_slices=reading.stack in ("max", "mean"))
    if raster := image.raster(reading):
        return raster
    numbers, axes = image.planes()
    stack = projection_for(axes, reading)
    frames = [image.pages[n].index for n in numbers[: 1 if stack == "first" else None, 0]]
    found = projected_frames(_open_picture(file, ("TIFF",)), frames, stack)
    return _from_pillow(found) if isinstance(found, Image.Image) else found


def _open_picture(file: IO[bytes], formats: tuple[str, ...]) -> Image.Image:
    try:
        return Image.open(file, formats=formats)
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"it is over the limit of {MOST_PIXELS // 10**6} megapixels: {CUT_IT}"
        ) from error


def _is_plain_tile(content: bytes) -> bool:
    """Whether this is a whole, small, colour JPEG file with no metadata.

    Pillow would take longer over its header, in Python and so on one core, than over its pixels.
    """
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return False
    at, sizes = 2, []
    while (marker := content[at : at + 2]) in (*_PLAIN_SEGMENTS, _FRAME):
        if marker == _FRAME:
            sizes += [int.from_bytes(content[at + n : at + n + 2]) for n in (5, 7)]
            if content[at + 9 : at + 10] != b"\3":  # not three colours
                return False
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return (
        marker == _SCAN and 0 < max(sizes, default=0) <= _TILE_SIDE and len(content) < _TILE_BYTES
    )


def _from_pillow(image: Image.Image) -> Opened:
    if image.mode not in _DEEP_MODES:
        require_within_limits(image.height, image.width, 4, 1)
        return image
    kind = np.dtype(np.uint16 if image.format == "PPM" else _DEEP_MODES[image.mode])
    shape = (image.height, image.width, 1)
    return Raster(shape, kind, lambda: np.asarray(image).astype(kind)[..., None])


def _deep_png(image: Image.Image, file: IO[bytes], *, colour_type: int) -> Raster:
    """Pillow would keep only the top 8 bits of colour."""
    has_alpha = bool(colour_type & 4) or "transparency" in image.info
    shape = (image.height, image.width, (3 if colour_type & 2 else 1) + has_alpha)

    def read() -> Values:
        from imagecodecs import png_decode

        file.seek(0)
        return png_decode(file.read()).reshape(shape)

    turn = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
    return Raster(shape, np.dtype(np.uint16), read, "alpha" if has_alpha else "band", None, turn)


@cache
def _heic_format() -> tuple[str]:
    require_extra("pillow_heif", extra="heic", purpose="Reading HEIC")
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return ("HEIF",)

"""Large images in formats that allow no jump to a part, such as JPEG and PNG.

Each is decoded whole, and the latest are kept in memory.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from fewlabel.data.images.kinds import Stack
from fewlabel.data.images.opening import opened
from fewlabel.data.images.origins import Origin, Window, stamp
from fewlabel.data.images.raster import Raster, Values
from fewlabel.data.scenes.scene import Scene

KEPT_BYTES = 1 << 30
_TURNED = (5, 6, 7, 8)  # the orientations that swap height and width

_kept = OrderedDict[tuple[Scene, Stack], Raster]()
_lock = threading.Lock()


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

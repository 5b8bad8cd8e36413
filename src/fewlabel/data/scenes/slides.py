"""Whole slides, through OpenSlide."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewlabel.data.images.kinds import Stack, require_within_limits
from fewlabel.data.images.origins import Window, stamp
from fewlabel.data.images.raster import Values, on_white
from fewlabel.data.scenes.scene import Scene
from fewlabel.errors import InputError

_OPEN_FILES = 16  # each keeps 32 MB of decoded tiles
_BLOCK = 2048  # the side of what is read at once, in a level's pixels
# Glass is bright and has no colour; what a scanner left out is white or black.
_LEAST_CHROMA, _DARKEST_GLASS, _BLACK = 16, 190, 25


@dataclass(frozen=True)
class Slide(Scene):
    source: Path

    least_content: ClassVar[float] = 0.1  # fat and lung are mostly holes
    emptiness: ClassVar[str] = "empty glass"

    def read(self, window: Window, stack: Stack = "first") -> Values:
        slide, (height, width) = _opened(self.source, self.stamp), window.shape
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
                _opened.cache_clear()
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
    slide = _opened(file, stamp(file))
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


@lru_cache(maxsize=_OPEN_FILES)
def _opened(file: Path, stamp: str) -> Any:
    try:
        from openslide import OpenSlide
    except ImportError as error:  # of the package, or of the C library that it loads
        raise InputError(
            "Reading slides needs fewlabel's extra [slides]. "
            "Run: pip install openslide-python openslide-bin"
        ) from error
    return OpenSlide(file)

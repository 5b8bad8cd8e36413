"""GeoTIFF, other plain TIFF and JPEG 2000 files of any size, through rasterio."""

import os
import threading
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.images.kinds import Stack, require_within_limits
from fewlabel.data.images.origins import Window
from fewlabel.data.images.raster import Extra, Raster, Values
from fewlabel.data.scenes.scene import Scene
from fewlabel.errors import require_extra

# GDAL has drivers that follow a file's links to other files and to servers. These do not.
_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "WEBP", "BMP", "GIF"]
_BLOCK_CACHE_BYTES = 256 << 20  # GDAL's own default is a twentieth of the machine's memory
_OPEN_FILES = 64
_COLOURS = ("red", "green", "blue")


def open_dataset(file: Path) -> Any:
    require_extra("rasterio", extra="geo", purpose="Reading scenes")
    import rasterio

    if "GDAL_CACHEMAX" not in os.environ:
        rasterio.env.set_gdal_config("GDAL_CACHEMAX", _BLOCK_CACHE_BYTES)
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    with rasterio.Env():
        return rasterio.io.DatasetReader(file, driver=_DRIVERS, sharing=False)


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
        dataset, lock = _opened(self)
        with lock:
            flags = {flag.name for band in dataset.mask_flag_enums for flag in band}
        return flags != {"all_valid"} or np.dtype(dataset.dtypes[0]).kind != "u"

    def content(self, window: Window) -> NDArray[np.bool_]:
        raster, (dataset, lock) = self._raster(window), _opened(self)
        shown = raster.is_data(raster.read()).any(axis=2)
        with lock:
            if any(flag.name == "per_dataset" for flag in dataset.mask_flag_enums[0]):
                shown &= dataset.read_masks(1, window=_ranges(window), out_shape=window.shape) > 0
        return np.asarray(shown)

    def _raster(self, window: Window) -> Raster:
        import rasterio

        dataset, lock = _opened(self)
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


@lru_cache(maxsize=_OPEN_FILES)
def _opened(scene: RasterScene) -> tuple[Any, threading.Lock]:
    """A dataset serves one thread at a time."""
    return open_dataset(scene.source), threading.Lock()


def _ranges(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    return (window.y, window.y + window.height), (window.x, window.x + window.width)

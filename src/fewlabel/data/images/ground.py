"""What a georeferenced file says of the ground that it shows, through rasterio."""

import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.images.origins import Origin, open_file
from fewlabel.data.images.tiff import is_tiff
from fewlabel.errors import require_extra

Points = NDArray[np.float64]  # [n, 2] of x and y
JPEG_2000 = b"\0\0\0\x0cjP  "  # how such a file starts

# GDAL has drivers that follow a file's links to other files and to servers. These do not.
_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "WEBP", "BMP", "GIF"]
_BLOCK_CACHE_BYTES = 256 << 20  # GDAL's own default is a twentieth of the machine's memory
_PLACING_TAGS = ("ModelTiepointTag", "ModelTransformationTag", "RPCCoefficientTag")
_FROM_EARTHS_CENTRE = "EPSG:4978"  # in metres, with no seam at the antimeridian or the poles


def open_dataset(file: Path) -> Any:
    require_extra("rasterio", extra="geo", purpose="Reading scenes")
    import rasterio

    if "GDAL_CACHEMAX" not in os.environ:
        rasterio.env.set_gdal_config("GDAL_CACHEMAX", _BLOCK_CACHE_BYTES)
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    with rasterio.Env():
        return rasterio.io.DatasetReader(file, driver=_DRIVERS, sharing=False)


def is_placed(source: Origin) -> bool:
    """Whether its file may say where it lies. This needs no rasterio."""
    import tifffile

    if not isinstance(source, Path):
        return False
    with open_file(source) as file:
        start = file.read(132)
    if not is_tiff(start):
        return start.startswith(JPEG_2000) or _is_placed_by_another_file(source)
    with tifffile.TiffFile(source) as tiff:
        has_tags = any(tag in tiff.pages.first.tags for tag in _PLACING_TAGS)
    return has_tags or _is_placed_by_another_file(source)


def ground_pixel_metres(source: Origin) -> float | None:
    """The side of a square as large as the central pixel, if the file says."""
    if not (isinstance(source, Path) and is_placed(source) and find_spec("rasterio")):
        return None
    with open_dataset(source) as dataset:
        if dataset.transform.is_identity or not is_earths(dataset.crs):
            return None
        centre = np.array([[dataset.width, dataset.height]]) / 2
        area = float(pixel_areas(centre, dataset.transform, dataset.crs)[0])
    return area**0.5 if 0 < area < np.inf else None


def is_earths(crs: Any) -> bool:
    return bool(crs and (crs.is_projected or crs.is_geographic))


def pixel_areas(pixels: Points, transform: Any, crs: Any) -> NDArray[np.float64]:
    """The square metres that each of these pixels covers."""
    from rasterio import warp

    corners = transformed(
        np.concatenate([pixels, pixels + np.eye(2)[0], pixels + np.eye(2)[1]]), transform
    )
    in_space = warp.transform(crs, _FROM_EARTHS_CENTRE, *corners.T, np.zeros(len(corners)))
    own, right, below = np.split(np.column_stack(in_space), 3)
    return np.linalg.norm(np.cross(right - own, below - own), axis=1)


def transformed(points: Points, transform: Any) -> Points:
    matrix = np.array(transform[:6]).reshape(2, 3)
    return points @ matrix[:, :2].T + matrix[:, 2]


def _is_placed_by_another_file(file: Path) -> bool:
    """By a world file, or by GDAL's own, which often holds only the bands' statistics."""
    suffix = file.suffix.lower()
    endings = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    if any(file.with_suffix(each).exists() for e in endings for each in (e, e.upper()) if suffix):
        return True
    own = file.with_name(f"{file.name}.aux.xml")
    return own.is_file() and any(tag in own.read_bytes() for tag in (b"<GeoTransform", b"<GCPList"))

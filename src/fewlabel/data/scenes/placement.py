"""Where a scene lies: its coordinate system, and its transform from pixels."""

import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.images.opening import is_tiff
from fewlabel.data.images.origins import Scene
from fewlabel.errors import InputError, require_extra

Points = NDArray[np.float64]  # [n, 2] of x and y
LONGITUDE_LATITUDE = "OGC:CRS84"  # GeoJSON's own system
_EQUAL_AREA = "EPSG:6933"
JPEG_2000 = b"\0\0\0\x0cjP  "
# GDAL has drivers that follow a file's links to other files and to servers. These do not.
_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "WEBP", "BMP", "GIF"]
_BLOCK_CACHE_BYTES = 256 << 20  # GDAL's own default is a twentieth of the machine's memory


@dataclass(frozen=True)
class Placement:
    """The default is for a picture or a slide, whose coordinates are its pixels."""

    crs: Any = None
    transform: Any = None
    control: dict[str, Any] = field(default_factory=dict)  # `gcps` or `rpcs`, in place of that

    @property
    def is_on_earth(self) -> bool:
        return bool(
            self.transform and self.crs and (self.crs.is_projected or self.crs.is_geographic)
        )

    def from_pixels(self, points: Points, crs: Any = None) -> Points:
        """In `crs`, or else in the scene's own coordinates."""
        if self.transform:
            points = _applied(self.transform, points)
        return _reprojected(points, self.crs, crs) if crs and self.is_on_earth else points

    def to_pixels(self, points: Points, crs: Any = None) -> Points:
        """From `crs`, or else from the scene's own coordinates."""
        if crs and self.is_on_earth:
            points = _reprojected(points, crs, self.crs)
        return _applied(~self.transform, points) if self.transform else points

    def require_transform(self, name: str) -> None:
        if self.control:
            raise InputError(
                f"{name} is placed by control points, so GeoJSON's coordinates do not lead to its "
                "pixels. Give it a transform first, with gdalwarp or `rio warp`."
            )


def open_dataset(file: Path) -> Any:
    require_extra("rasterio", extra="geo", purpose="Reading scenes")
    import rasterio

    if "GDAL_CACHEMAX" not in os.environ:
        rasterio.env.set_gdal_config("GDAL_CACHEMAX", _BLOCK_CACHE_BYTES)
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    with rasterio.Env():
        return rasterio.io.DatasetReader(file, driver=_DRIVERS, sharing=False)


def placement_of(scene: Scene) -> Placement:
    if not is_placed(scene):
        return Placement()
    assert isinstance(scene.source, Path)
    with open_dataset(scene.source) as dataset:
        if not dataset.transform.is_identity:
            return Placement(dataset.crs, dataset.transform)
        points, crs = dataset.gcps
        control = {"gcps": points, "rpcs": dataset.rpcs}
        return Placement(crs, None, {name: own for name, own in control.items() if own})


def is_placed(scene: Scene) -> bool:
    """Whether its file may say where it lies. This needs no rasterio."""
    import tifffile

    if not isinstance(source := scene.source, Path):
        return False
    with source.open("rb") as file:
        if not is_tiff(start := file.read(132)):
            return start.startswith(JPEG_2000) or has_sidecar(source)
    with tifffile.TiffFile(source) as tiff:
        tags = ("ModelTiepointTag", "ModelTransformationTag", "RPCCoefficientTag")
        return any(tag in tiff.pages.first.tags for tag in tags) or has_sidecar(source)


def has_sidecar(file: Path) -> bool:
    """Whether a world file, or GDAL's own, lies beside it."""
    suffix = file.suffix.lower()
    endings = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", f"{file.suffix}.aux.xml")
    return any(file.with_name(file.stem + ending).exists() for ending in endings)


def pixel_area(scene: Scene) -> float | None:
    """In square metres, at the scene's centre; None if that is unknown."""
    if scene.pixel_metres:
        return scene.pixel_metres**2
    if not (placement := placement_of(scene)).is_on_earth:
        return None
    corners = np.array([[0.0, 0], [1, 0], [0, 1]]) + np.array([scene.width, scene.height]) / 2
    first, *others = placement.from_pixels(corners, _EQUAL_AREA)
    return abs(float(np.linalg.det(np.array(others) - first)))


def _applied(transform: Any, points: Points) -> Points:
    matrix = np.array(transform[:6]).reshape(2, 3)
    return points @ matrix[:, :2].T + matrix[:, 2]


def _reprojected(points: Points, source: Any, target: Any) -> Points:
    from rasterio.warp import transform

    return np.column_stack(transform(source, target, points[:, 0], points[:, 1]))

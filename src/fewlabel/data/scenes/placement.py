"""Where a scene lies: its coordinate system, and its transform from pixels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fewlabel.data.images.ground import Points as Points
from fewlabel.data.images.ground import is_earths, open_dataset, transformed
from fewlabel.data.images.origins import Scene
from fewlabel.errors import InputError

LONGITUDE_LATITUDE = "OGC:CRS84"  # GeoJSON's own system
_WEB_MERCATOR, _EQUATOR_METRES = "EPSG:3857", 40_075_016.685578


@dataclass(frozen=True)
class Placement:
    """The default is for a picture or a slide, whose coordinates are its pixels."""

    crs: Any = None
    transform: Any = None
    control: dict[str, Any] = field(default_factory=dict)  # `gcps` or `rpcs`, in place of that
    sides: tuple[float, float] = (0, 0)  # the x of its left and right edges

    @property
    def is_on_earth(self) -> bool:
        return bool(self.transform) and is_earths(self.crs)

    def from_pixels(self, points: Points, crs: Any = None) -> Points:
        """In `crs`, or else in the scene's own coordinates."""
        if self.transform:
            points = transformed(points, self.transform)
        return _reprojected(points, self.crs, crs) if crs and self.is_on_earth else points

    def to_pixels(self, points: Points, crs: Any = None) -> Points:
        """From `crs`, or else from the scene's own coordinates."""
        if self.is_on_earth:
            points = self._on_own_side(_reprojected(points, crs, self.crs) if crs else points)
        return transformed(points, ~self.transform) if self.transform else points

    def require_transform(self, name: str) -> None:
        if self.control:
            raise InputError(
                f"{name} is placed by control points, so GeoJSON's coordinates do not lead to its "
                "pixels. Give it a transform first, with gdalwarp or `rio warp`."
            )

    def _on_own_side(self, points: Points) -> Points:
        """Beyond the antimeridian a place has two x's, such as -179 and 181. Take the nearer."""
        if not (self.crs.is_geographic or self.crs == _WEB_MERCATOR):
            return points
        turn = 360 if self.crs.is_geographic else _EQUATOR_METRES
        if np.abs([*self.sides, *points[:, 0]]).max() <= turn / 2:
            return points
        return points + np.outer(((np.mean(self.sides) - points[:, 0]) / turn).round(), (turn, 0))


def placement_of(scene: Scene) -> Placement:
    if not scene.is_placed:
        return Placement()
    assert isinstance(scene.source, Path)
    with open_dataset(scene.source) as dataset:
        if not dataset.transform.is_identity:
            sides = dataset.bounds.left, dataset.bounds.right
            return Placement(dataset.crs, dataset.transform, sides=sides)
        points, crs = dataset.gcps
        control = {"gcps": points, "rpcs": dataset.rpcs}
        return Placement(crs, None, {name: own for name, own in control.items() if own})


def _reprojected(points: Points, source: Any, target: Any) -> Points:
    from rasterio.warp import transform

    return np.column_stack(transform(source, target, points[:, 0], points[:, 1]))

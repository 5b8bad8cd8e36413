"""A map of polygons, one for each window, that QGIS and QuPath open."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fewlabel.data.scenes.placement import LONGITUDE_LATITUDE, Points, placement_of
from fewlabel.exporting.maps.answers import Cell, SceneAnswers
from fewlabel.runtime.files import atomic

_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]]  # of left, top, right and bottom


def write_geojson(file: Path, answers: SceneAnswers) -> None:
    """In longitude and latitude, as the standard asks, or else in the scene's own coordinates."""
    placement = placement_of(answers.grid.scene)
    boxes = np.array([answers.grid.cell(cell.window) for cell in answers.cells], dtype=np.float64)
    corners = placement.from_pixels(boxes[:, _CORNERS].reshape(-1, 2), LONGITUDE_LATITUDE)
    if not placement.transform:
        corners -= answers.grid.scene.bounds_origin
    with atomic(file) as scratch, scratch.open("w", encoding="utf-8") as text:
        text.write('{"type": "FeatureCollection", "features": [')
        rings = corners.round(9).reshape(-1, len(_CORNERS), 2)
        for number, (cell, ring) in enumerate(zip(answers.cells, rings, strict=True)):
            feature = {
                "type": "Feature",
                "geometry": _on_earth(ring) if placement.is_on_earth else _polygon(ring),
                "properties": _properties(cell, answers, for_qupath=not placement.transform),
            }
            text.write(f"{',' if number else ''}\n{json.dumps(feature)}")
        text.write("\n]}\n")


def _properties(cell: Cell, answers: SceneAnswers, *, for_qupath: bool) -> dict[str, Any]:
    properties: dict[str, Any] = {
        "path": cell.name,
        "label": cell.label or None,
        "confidence": round(cell.confidence, 6),
        "unfamiliar": cell.unfamiliar,
    }
    if for_qupath:
        numbers = {"confidence": cell.confidence, "unfamiliar": int(cell.unfamiliar)}
        properties |= {"objectType": "tile", "measurements": numbers}  # it shows no others
    if for_qupath and cell.label:
        properties["classification"] = {"name": cell.label, "color": answers.legend[cell.label]}
    return properties


def _polygon(ring: Points) -> dict[str, Any]:
    (x, y), (next_x, next_y) = (ring[:-1] - ring[0]).T, (ring[1:] - ring[0]).T
    is_anticlockwise = x @ next_y > y @ next_x
    return {"type": "Polygon", "coordinates": [(ring if is_anticlockwise else ring[::-1]).tolist()]}


def _on_earth(ring: Points) -> dict[str, Any]:
    """With longitudes from -180 to 180. Across the antimeridian it is cut in two, by RFC 7946."""
    if np.abs(ring[:, 0]).max() <= 180 and np.ptp(ring[:, 0]) < 180:
        return _polygon(ring)
    longitudes = np.unwrap(ring[:, 0], period=360)
    longitudes -= 360 * np.floor((longitudes.min() + 180) / 360)
    ring = np.column_stack([longitudes, ring[:, 1]]).round(9)
    if ring[:, 0].max() <= 180:
        return _polygon(ring)
    halves = _half(ring, side=-1), _half(ring, side=1) - (360, 0)
    return {"type": "MultiPolygon", "coordinates": [_polygon(h)["coordinates"] for h in halves]}


def _half(ring: Points, *, side: int) -> Points:
    """The part of a convex ring that is west (-1) or east (1) of 180 degrees."""
    points = []
    for one, other in pairwise(ring):
        if side * (one[0] - 180) >= 0:
            points.append(one)
        if (one[0] - 180) * (other[0] - 180) < 0:
            points.append(one + (other - one) * (180 - one[0]) / (other[0] - one[0]))
    return np.array([*points, points[0]]).round(9)

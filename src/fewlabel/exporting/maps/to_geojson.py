"""A map of polygons, one for each window, that QGIS and QuPath open."""

import json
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
    with atomic(file) as scratch, scratch.open("w", encoding="utf-8") as text:
        text.write('{"type": "FeatureCollection", "features": [')
        rings = corners.round(9).reshape(-1, len(_CORNERS), 2)
        for number, (cell, ring) in enumerate(zip(answers.cells, rings, strict=True)):
            feature = {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [_anticlockwise(ring).tolist()]},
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
        properties |= {"objectType": "tile", "measurements": {"confidence": cell.confidence}}
    if for_qupath and cell.label:
        properties["classification"] = {"name": cell.label, "color": answers.legend[cell.label]}
    return properties


def _anticlockwise(ring: Points) -> Points:
    (x1, y1), (x2, y2) = ring[1] - ring[0], ring[2] - ring[1]
    return ring if x1 * y2 > y1 * x2 else ring[::-1]

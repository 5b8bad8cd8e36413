"""Points and polygons with classes, from GeoJSON files as QGIS and QuPath write them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewlabel.data.labels.columns import LABEL_NAMES, PATH_NAMES, Columns, plain
from fewlabel.data.labels.exports import MOST_EXPORT_BYTES
from fewlabel.data.labels.in_memory import label_text
from fewlabel.data.scenes.placement import Points
from fewlabel.errors import InputError, counted, first_line, some_of
from fewlabel.runtime.progress import say

_FEATURE = re.compile(rb'"type"\s*:\s*"Feature(Collection)?"')
_AUTHORITY = re.compile(r"(EPSG|ESRI|OGC):(?:[\d.]*:)?(\w+)$", re.IGNORECASE)


@dataclass(frozen=True)
class Shape:
    number: int  # of its feature, from 1
    label: str
    group: str
    scene: str  # the image that it says it is on, or a blank
    rings: list[Points]  # a polygon's outline and then its holes; or a single point


@dataclass(frozen=True)
class Drawing:
    shapes: list[Shape]
    crs: str | None  # if the file names one


def is_geojson(file: Path) -> bool:
    if not file.is_file() or file.suffix.lower() not in (".geojson", ".json"):
        return False
    with file.open("rb") as start:
        return file.suffix.lower() == ".geojson" or bool(_FEATURE.search(start.read(4096)))


def read_drawing(file: Path, columns: Columns) -> Drawing:
    if file.stat().st_size > MOST_EXPORT_BYTES:
        raise InputError(f"{file} is over {MOST_EXPORT_BYTES // 10**6} MB. Export fewer shapes.")
    try:
        content = json.loads(file.read_bytes())
        top: Any = {"features": content} if isinstance(content, list) else content
        shapes = _shapes(top.get("features", [top]), file, columns)
        crs = top.get("crs") and top["crs"]["properties"]["name"]
        known = crs and _AUTHORITY.search(crs)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid GeoJSON ({first_line(error)}). Export it again."
        ) from error
    if crs and not known:
        raise InputError(f"{file} has an unknown coordinate system. Export it in EPSG:4326.")
    return Drawing(shapes, f"{known[1].upper()}:{known[2]}" if known else None)


def _shapes(features: list[Any], file: Path, columns: Columns) -> list[Shape]:
    tables = [{plain(k): v for k, v in (f.get("properties") or {}).items()} for f in features]
    label_names = (*LABEL_NAMES, "classification", "name")
    label_key = _key(tables, [plain(columns.label)] if columns.label else label_names)
    path_key = _key(tables, [plain(columns.path)] if columns.path else ("scene", *PATH_NAMES))
    if features and not label_key:
        names = dict.fromkeys(name for f in features for name in f.get("properties") or {})
        raise InputError(
            f"The shapes of {file} have no {columns.label or 'label'!r}; their properties are "
            f"{some_of(names, limit=9) or 'none'}. Give each a class, or name its property with "
            "--label-column."
        )
    shapes, left_out = [], 0
    for number, (feature, table) in enumerate(zip(features, tables, strict=True), start=1):
        label, parts = _text(table.get(label_key)), list(_parts(feature["geometry"]))
        scene = _text(table.get(path_key)).partition("#x=")[0]
        if label and parts:
            shapes += [Shape(number, label, _text(table.get("group")), scene, p) for p in parts]
        else:
            left_out += 1
    if left_out:
        say(f"{file}: leaving out {counted(left_out, 'shape')} with no class, or no point or area.")
    return shapes


def _key(tables: list[dict[str, Any]], names: Any) -> str:
    """The first of these properties that some feature has a value for, or a blank."""
    return next((n for n in names if any(table.get(n) is not None for table in tables)), "")


def _text(value: Any) -> str:
    if isinstance(value, dict):  # QuPath's classification, whose `names` are of a derived class
        return value.get("name") or ": ".join(value.get("names", ()))
    return "" if value is None else label_text(value) or ""


def _parts(geometry: dict[str, Any] | None) -> Iterator[list[Points]]:
    """The rings of each point and polygon. Lines have none."""
    if not geometry:
        return
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for each in geometry["geometries"]:
            yield from _parts(each)
        return
    places = geometry["coordinates"]
    for part in filter(None, places if kind.startswith("Multi") else [places]):
        if kind.endswith("Point"):
            yield [_points([part])]
        elif kind.endswith("Polygon"):
            yield [_points(ring) for ring in part]


def _points(places: list[list[float]]) -> Points:
    points = np.array([(place[0], place[1]) for place in places], dtype=np.float64)
    if not (points.size and np.isfinite(points).all()):
        raise ValueError("a shape has no proper coordinates")
    return points

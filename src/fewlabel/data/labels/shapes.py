"""The windows that points and polygons label, from GeoJSON files as QGIS and QuPath write them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from fewlabel.data.columns import LABEL_NAMES, PATH_NAMES, Columns, plain
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.exports import MOST_EXPORT_BYTES, with_nested
from fewlabel.data.labels.in_memory import label_text
from fewlabel.data.labels.kin import group_columns, group_in
from fewlabel.data.labels.matching import Matcher
from fewlabel.data.labels.sheets import Row, without_predictions
from fewlabel.data.labels.values import IGNORED, REGION
from fewlabel.data.scenes.grid import Grid, by_grid
from fewlabel.data.scenes.placement import LONGITUDE_LATITUDE, Placement, Points, placement_of
from fewlabel.errors import InputError, counted, first_line, some_of
from fewlabel.runtime.progress import say

_FEATURE = re.compile(rb'"type"\s*:\s*"Feature(Collection)?"')
_AUTHORITY = re.compile(r"(EPSG|ESRI|OGC):(?:[\d.]*:)?(\w+)$", re.IGNORECASE)
_SAMPLES = 16  # along a window's side, at which polygons are drawn


@dataclass(frozen=True)
class Shape:
    row: Row  # with its feature's number from 1, and the image that it says it is on or a blank
    rings: list[Points]  # a polygon's outline and then its holes; or a single point
    is_from_qupath: bool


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
    properties = (with_nested(f.get("properties") or {}, columns.label) for f in features)
    tables = [{plain(name): value for name, value in own.items()} for own in properties]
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
    rows, parts = [], [list(_parts(feature["geometry"])) for feature in features]
    for number, table in enumerate(tables, start=1):
        label, scene = _text(table.get(label_key)), _text(table.get(path_key)).partition("#x=")[0]
        if label and label != REGION and parts[number - 1]:
            # QuPath ignores every class that ends in an asterisk.
            label = IGNORED if label_key == "classification" and label.endswith("*") else label
            group = group_in({name: _text(table[name]) for name in group_columns(table)})
            rows.append(Row(number, scene, label, group, "", _is_predicted(table, label_key)))
    if left_out := len(features) - len(rows):
        say(f"{file}: leaving out {counted(left_out, 'shape')} with no class, or no point or area.")
    return [
        Shape(row, rings, bool(tables[row.line - 1].keys() & {"objecttype", "classification"}))
        for row in without_predictions(rows, file)
        for rings in parts[row.line - 1]
    ]


def _is_predicted(table: dict[str, Any], label_key: str) -> bool:
    """Whether this is a window of a map that `predict` wrote, or what QuPath itself detected."""
    if label_key not in ("label", "classification") and table.keys() & {"label", "classification"}:
        return False  # a person's answer, beside the model's
    confidence = table.get("confidence")
    if "unfamiliar" in table:
        return confidence is not None
    is_fraction = isinstance(confidence, float) and 0 <= confidence <= 1
    return is_fraction or table.get("objecttype") in ("detection", "cell", "tile")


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


def geojson_files(source: Path, images: Images) -> list[Path]:
    """The file itself, or those in a folder, as QuPath writes one for each slide."""
    if source.is_dir():
        return sorted(source.glob("[!.]*.geojson")) if by_grid(images) else []
    return [source] if is_geojson(source) else []


def rows_from_shapes(files: Sequence[Path], images: Images, columns: Columns) -> list[Row]:
    """A row for each window that the shapes give one class."""
    if not columns.syntax.is_exclusive:
        raise InputError(
            f"{files[0]} has shapes, which do not say what other classes a window has. For "
            "several classes a window, use `label --multi-label`, or a CSV file of windows."
        )
    if not (grids := list(by_grid(images))):
        raise InputError(
            f"{files[0]} has shapes, which label the windows of a large image. Add --tile PX."
        )
    placements = {grid: placement_of(grid.scene) for grid in grids}
    claims = defaultdict[str, list[Shape]](list)
    are_named = any(_namesakes(file, grids) for file in files)
    for file in files:
        drawing, used = read_drawing(file, columns), set[int]()
        for grid, shapes in _by_scene(drawing, file, placements, are_named=are_named).items():
            placements[grid].require_transform(grid.name)
            in_pixels = [
                _from_bounds(shape, grid) if shape.is_from_qupath else shape
                for shape in _in_pixels(shapes, drawing.crs, placements[grid])
            ]
            for name, shape in _claims(in_pixels, grid):
                if name in images:
                    claims[name].append(shape)
                    used.add(shape.row.line)
        if unused := {shape.row.line for shape in drawing.shapes} - used:
            say(
                f"{file}: no window comes of {counted(len(unused), 'shape')}, such as number "
                f"{min(unused)}: outside the images, on an empty part, or under other shapes."
            )
    agreed = {n: own[0] for n, own in claims.items() if len({s.row.label for s in own}) == 1}
    if mixed := [name for name in claims if name not in agreed]:
        say(f"Shapes of several classes fall in {some_of(mixed, limit=2)}, which get no label.")
    if not agreed:
        raise InputError(
            f"No shape of {files[0]} labels a window of {some_of(g.name for g in grids)}. Check "
            "that it was drawn on these images, and saved with its coordinate system."
        )
    return [replace(shape.row, path=name) for name, shape in agreed.items()]


def _by_scene(
    drawing: Drawing,
    file: Path,
    placements: dict[Grid, Placement],
    *,
    are_named: bool,  # whether this file, or one beside it, is named after a scene
) -> dict[Grid, list[Shape]]:
    """A shape is on the scene that it or its file names, or else wherever it lies on Earth."""
    grids = {grid.name: grid for grid in placements}
    sources = {name: grid.scene.source for name, grid in grids.items()}
    matcher = Matcher(sources, (), folder=None, beside=file.parent)
    namesakes = _namesakes(file, placements)
    on_earth = [grid for grid, placement in placements.items() if placement.is_on_earth]
    usual = namesakes if len(namesakes) == 1 else on_earth
    has_others = any(
        shape.row.path and not matcher.find(shape.row.path) for shape in drawing.shapes
    )
    # Pixels fit any image, so they go to the only one unless they seem meant for another.
    if not usual and len(grids) == 1 and not (are_named or has_others):
        usual = [*grids.values()]
    found = defaultdict[Grid, list[Shape]](list)
    for shape in drawing.shapes:
        named = matcher.find(shape.row.path) if shape.row.path else []
        if len(named) != 1 and not usual:
            raise InputError(
                f"{file} does not say that it was drawn on one of {some_of(grids, limit=3)}. Name "
                f"it after its image, as in {PurePosixPath(next(iter(grids))).stem}.geojson, or "
                "leave it out; --labels may be a folder of such files."
            )
        for grid in [grids[named[0]]] if len(named) == 1 else usual:
            found[grid].append(shape)
    return found


def _namesakes(file: Path, grids: Iterable[Grid]) -> list[Grid]:
    paths = {grid: PurePosixPath(grid.name) for grid in grids}
    return [grid for grid, path in paths.items() if file.stem in (path.name, path.stem)]


def _in_pixels(shapes: list[Shape], crs: str | None, placement: Placement) -> list[Shape]:
    rings = [ring for shape in shapes for ring in shape.rings]
    points = np.concatenate(rings)
    if not crs and (np.abs(points) <= (360, 90)).all():  # larger numbers are in the scene's system
        crs = LONGITUDE_LATITUDE
    try:
        points = placement.to_pixels(points, crs)
    except Exception:  # GDAL's errors have private classes. One shape may be a continent away.
        if len(shapes) == 1:
            return []
        halves = shapes[: len(shapes) // 2], shapes[len(shapes) // 2 :]
        return [shape for half in halves for shape in _in_pixels(half, crs, placement)]
    if not placement.transform and (points[:, 1] <= 0).all():  # QGIS hangs a picture below its axis
        points = points * (1, -1)
    moved = iter(np.split(points, np.cumsum([len(ring) for ring in rings])[:-1]))
    return [replace(shape, rings=[next(moved) for _ in shape.rings]) for shape in shapes]


def _from_bounds(shape: Shape, grid: Grid) -> Shape:
    """QuPath counts its pixels from the corner of the part of a slide that was scanned."""
    return replace(shape, rings=[ring + grid.scene.bounds_origin for ring in shape.rings])


def _claims(shapes: list[Shape], grid: Grid) -> Iterator[tuple[str, Shape]]:
    """Each window that is mostly under one class, and the one under each point or small polygon."""
    shapes = [shape for shape in shapes if np.isfinite(np.concatenate(shape.rings)).all()]
    polygons = sorted((s for s in shapes if len(s.rings[0]) > 2), key=lambda s: -_area(s.rings[0]))
    covered = dict(_covered(polygons, grid)) if polygons else {}
    yield from covered.items()
    with_windows = set(map(id, covered.values()))
    for shape in shapes:
        outline = shape.rings[0]
        is_small = _area(outline) < grid.across.size**2 and shape.row.label != IGNORED
        if is_small and id(shape) not in with_windows and (inside := _inside(shape.rings)):
            x, y = grid.across.start_for(inside[0]), grid.down.start_for(inside[1])
            if x is not None and y is not None:
                yield grid.name_of(x, y), shape


def _covered(polygons: list[Shape], grid: Grid) -> Iterator[tuple[str, Shape]]:
    """`polygons` are drawn in order, so a later one lies on top."""
    size = grid.across.size
    scale = min(1.0, _SAMPLES / max(size, grid.across.stride))
    extent = np.ceil(np.array([grid.scene.width, grid.scene.height]) * scale).astype(int)
    canvas = np.zeros(extent[::-1], np.min_scalar_type(len(polygons)))
    corners = set[tuple[int, int]]()
    for number, polygon in enumerate(polygons, start=1):
        low, high = polygon.rings[0].min(axis=0), polygon.rings[0].max(axis=0)
        left, top = np.floor(low * scale).clip(0, extent).astype(int)
        right, bottom = np.ceil(high * scale).clip(0, extent).astype(int)
        if left < right and top < bottom:
            rings = [ring * scale - (left, top) for ring in polygon.rings]
            canvas[top:bottom, left:right][_drawn(rings, right - left, bottom - top)] = number
            xs = grid.across.starts_within(low[0], high[0])
            corners.update(product(grid.down.starts_within(low[1], high[1]), xs))
    side = math.ceil(size * scale)
    for y, x in sorted(corners):
        under = canvas[round(y * scale) :, round(x * scale) :][:side, :side]
        numbers, counts = np.unique(under[under > 0], return_counts=True)
        shares = defaultdict[str, int](int)
        for number, count in zip(numbers, counts, strict=True):
            shares[polygons[number - 1].row.label] += count
        for number in numbers[np.argsort(-counts, kind="stable")]:
            if 2 * shares[polygons[number - 1].row.label] > under.size:
                yield grid.name_of(x, y), polygons[number - 1]
                break


def _drawn(rings: list[Points], width: int, height: int) -> NDArray[np.bool_]:
    mask = Image.new("1", (width, height))
    for number, ring in enumerate(rings):
        if len(ring) > 2:  # Pillow's whole coordinates are the pixels' centres
            ImageDraw.Draw(mask).polygon((ring - 0.5).round().ravel().tolist(), fill=number == 0)
    return np.asarray(mask)


def _area(ring: Points) -> float:
    x, y = (ring - ring[0]).T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2


def _inside(rings: list[Points]) -> tuple[float, float] | None:
    """A point of the shape: the middle of its widest stretch at half its height."""
    if len(rings[0]) == 1:
        return rings[0][0, 0], rings[0][0, 1]
    y = (rings[0][:, 1].min() + rings[0][:, 1].max()) / 2
    starts, ends = np.concatenate(rings), np.concatenate([np.roll(r, 1, axis=0) for r in rings])
    crosses = (starts[:, 1] > y) != (ends[:, 1] > y)
    (x1, y1), (x2, y2) = starts[crosses].T, ends[crosses].T
    stretches = np.sort(x1 + (y - y1) / (y2 - y1) * (x2 - x1)).reshape(-1, 2)
    return (stretches[np.diff(stretches).argmax()].mean(), y) if len(stretches) else None

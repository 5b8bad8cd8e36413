"""The windows that points and polygons label."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from fewlabel.data.images.origins import Images
from fewlabel.data.labels.columns import Columns
from fewlabel.data.labels.geojson import Drawing, Shape, is_geojson, read_drawing
from fewlabel.data.labels.matching import Matcher
from fewlabel.data.labels.sheets import Row
from fewlabel.data.scenes.grid import Grid, by_grid
from fewlabel.data.scenes.placement import LONGITUDE_LATITUDE, Placement, Points, placement_of
from fewlabel.errors import InputError, counted, some_of
from fewlabel.runtime.progress import say

_SAMPLES = 16  # along a window's side, at which polygons are drawn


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
            in_pixels = _in_pixels(shapes, drawing.crs, placements[grid])
            for name, shape in _claims(in_pixels, grid):
                if name in images:
                    claims[name].append(shape)
                    used.add(shape.number)
        if unused := {shape.number for shape in drawing.shapes} - used:
            say(
                f"{file}: no window comes of {counted(len(unused), 'shape')}, such as number "
                f"{min(unused)}: outside the images, on an empty part, or under other shapes."
            )
    agreed = {n: own[0] for n, own in claims.items() if len({s.label for s in own}) == 1}
    if mixed := [name for name in claims if name not in agreed]:
        say(f"Shapes of several classes fall in {some_of(mixed, limit=2)}, which get no label.")
    if not agreed:
        raise InputError(
            f"No shape of {files[0]} labels a window of {some_of(g.name for g in grids)}. Check "
            "that it was drawn on these images, and saved with its coordinate system."
        )
    return [Row(shape.number, name, shape.label, shape.group) for name, shape in agreed.items()]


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
    has_others = any(shape.scene and not matcher.find(shape.scene) for shape in drawing.shapes)
    # Pixels fit any image, so they go to the only one unless they seem meant for another.
    if not usual and len(grids) == 1 and not (are_named or has_others):
        usual = [*grids.values()]
    found = defaultdict[Grid, list[Shape]](list)
    for shape in drawing.shapes:
        named = matcher.find(shape.scene) if shape.scene else []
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


def _claims(shapes: list[Shape], grid: Grid) -> Iterator[tuple[str, Shape]]:
    """Each window that is mostly under one class, and the one under each point or small polygon."""
    shapes = [shape for shape in shapes if np.isfinite(np.concatenate(shape.rings)).all()]
    polygons = sorted((s for s in shapes if len(s.rings[0]) > 2), key=lambda s: -_area(s.rings[0]))
    covered = dict(_covered(polygons, grid)) if polygons else {}
    yield from covered.items()
    with_windows = set(map(id, covered.values()))
    for shape in shapes:
        outline = shape.rings[0]
        is_small = _area(outline) < grid.across.size**2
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
            shares[polygons[number - 1].label] += count
        for number in numbers[np.argsort(-counts, kind="stable")]:
            if 2 * shares[polygons[number - 1].label] > under.size:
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

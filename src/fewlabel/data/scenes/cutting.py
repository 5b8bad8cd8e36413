"""Cutting a collection's large images into windows. No window is read until it is wanted."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from heapq import nlargest
from itertools import islice
from statistics import median_low
from typing import TypeVar

from fewlabel.data.images.decode import decoded_or_reason, none_readable, reason_for
from fewlabel.data.images.kinds import is_only_a_scene
from fewlabel.data.images.origins import Images, Origin, Scene, Window, size_of
from fewlabel.data.scenes.emptiness import windows_with_content
from fewlabel.data.scenes.grid import Grid, by_grid, grid_for, scale_for
from fewlabel.data.scenes.readers import KEPT_BYTES, Picture, Unreadable, open_scene
from fewlabel.data.scenes.tiling import NewTiling, Tiling
from fewlabel.errors import InputError, counted, some_of
from fewlabel.runtime.progress import say

Given = TypeVar("Given")
Found = TypeVar("Found")

MOST_WINDOWS = 5_000_000  # their names and places take about 2 GB
# An image is far larger than the model's input at so many times its side. A map seldom has one
# subject, as a photo has, so it is far larger sooner.
_FAR_LARGER, _FAR_LARGER_MAP, _NEVER_LARGE = 8, 3, 512
_WEIGHED, _MEASURED = 20_000, 4  # files, in the search for a large image
_MOST_ENLARGING = 2.2  # beyond which a scene lacks the detail that the model relies on
_STRAY = 8  # a scene whose pixels are so many times the usual size does not set the scale


def cut(images: Images, tiling: Tiling, *, small_too: bool = False) -> dict[str, Origin]:
    """The windows of each image, row by row. One that fits a window stays, unless `small_too`."""
    scenes = {name: _or_reason(open_scene, origin) for name, origin in images.items()}
    readable = {name: scene for name, scene in scenes.items() if isinstance(scene, Scene)}
    if not readable:
        raise none_readable(images, {name: str(reason) for name, reason in scenes.items()})
    tiling = _settled(tiling, readable)
    grids = {}
    for name, scene in readable.items():
        scale = scale_for(scene, tiling)
        if tiling.pixel_metres and scale > _MOST_ENLARGING:
            scenes[name] = (
                f"its pixels are {scale:.3g} times as wide as the model's, so it lacks the detail: "
                "fit on scenes that are as coarse, or lower --magnification for slides"
            )
        elif small_too or is_only_a_scene(name) or _longest(scene, scale) > tiling.tile:
            grids[name] = grid_for(name, scene, tiling)
    _require_few_enough(grids.values())
    found: dict[str, Origin] = {}
    for name, origin in images.items():
        if isinstance(reason := scenes[name], str):
            found[name] = _unreadable(origin, reason)
        elif name in grids:
            found |= _windows(grids[name])
        else:
            found[name] = origin
    if note := cutting_note(found):
        say(note)
    _mention_slow_pictures([grid.scene for grid in grids.values()])
    return found


def cutting_note(images: Images) -> str:
    """What was cut and what was skipped, or a blank if nothing was."""
    if not (grids := by_grid(images)):
        return ""
    tiling, empty = next(iter(grids)).tiling, Counter[str]()
    for grid in grids:
        empty[grid.scene.emptiness] += grid.empty
    windows = counted(sum(map(len, grids.values())), "window")
    has_slides = any(grid.scene.magnification for grid in grids)
    power = f" at {tiling.magnification:g}x" if has_slides else ""
    if tiling.pixel_metres and not has_slides and any(grid.scale != 1 for grid in grids):
        power = f" at {tiling.pixel_metres:.3g} m a pixel"
    skipped = " and ".join(f"{count:,} of {kind}" for kind, count in empty.items() if count)
    note = f"Cut {counted(len(grids), 'image')} into {windows} of {tiling.tile} px{power}"
    return f"{note}, and skipped {skipped}." if skipped else f"{note}."


def large_image_notes(images: Images, image_size: int) -> list[str]:
    """A note if the first images or the largest files hold one that loses most of its detail."""
    names = [n for n in islice(images, _WEIGHED) if not isinstance(images[n], Window)]
    largest = nlargest(_MEASURED, names, key=lambda name: size_of(images[name]) or 0)
    for name in dict.fromkeys([*largest, *names[:_MEASURED]]):
        scene = decoded_or_reason(open_scene, images[name])
        if isinstance(scene, str) or (side := max(scene.width, scene.height)) < _NEVER_LARGE:
            continue
        if side >= image_size * (_FAR_LARGER_MAP if scene.is_placed else _FAR_LARGER):
            return [
                f"{name!r} is {scene.width:,} by {scene.height:,} pixels, and the model sees it "
                f"shrunk to {image_size}, as one image with one label. To classify its parts, cut "
                "it into windows with --tile PX."
            ]
    return []


def _or_reason(read: Callable[[Given], Found], given: Given) -> Found | str:
    try:
        return read(given)
    except InputError:  # a package is missing
        raise
    except Exception as error:  # decoders raise all sorts on a damaged file
        return reason_for(error)


def _windows(grid: Grid) -> dict[str, Origin]:
    source = grid.scene.source
    if isinstance(kept := _or_reason(windows_with_content, grid), str):
        return {grid.name: _unreadable(source, kept)}
    if not kept.any():
        reason = f"its {counted(kept.size, 'window')} would hold mostly {grid.scene.emptiness}"
        return {grid.name: _unreadable(source, reason)}
    grid = replace(grid, empty=int(kept.size - kept.sum()))
    rows, columns = kept.nonzero()
    xs, ys = grid.across.starts, grid.down.starts
    corners = ((xs[column], ys[row]) for row, column in zip(rows, columns, strict=True))
    return {grid.name_of(x, y): grid.window(x, y) for x, y in corners}


def _unreadable(source: Origin, reason: str) -> Window:
    return Window(Unreadable(source, "", 0, 0, reason), 0, 0, 0, 0)


def _longest(scene: Scene, scale: float) -> int:
    return round(max(scene.width, scene.height) * scale)


def _settled(asked: Tiling, scenes: dict[str, Scene]) -> Tiling:
    """By default, scenes and slides are read at the finest scale that all of them have."""
    powers = [scene.magnification for scene in scenes.values() if scene.magnification]
    power, metres = asked.magnification or min(powers, default=None), asked.pixel_metres
    if isinstance(asked, NewTiling):
        sizes = [
            size * (own / asked.magnification if asked.magnification and own else 1)
            for size, own in ((s.pixel_metres, s.magnification) for s in scenes.values())
            if size
        ]
        usual = median_low(sizes or [0.0])
        metres = max((float(f"{s:.6g}") for s in sizes if s <= _STRAY * usual), default=None)
    tiling = Tiling(asked.tile, asked.stride, power, metres)
    unknown = [n for n, s in scenes.items() if not (s.magnification or (metres and s.pixel_metres))]
    if unknown and (power or metres):
        say(
            f"Warning: {some_of(unknown, limit=3)} cannot be brought to the scale of the model or "
            "the other images, for lack of one in the file. The pixels are taken as they are."
        )
    return tiling


def _require_few_enough(grids: Iterable[Grid]) -> None:
    if (count := sum(len(g.across.starts) * len(g.down.starts) for g in grids)) > MOST_WINDOWS:
        raise InputError(
            f"That makes {count:,} windows, and the limit is {MOST_WINDOWS:,}. Raise --tile or "
            "--stride, lower --magnification, or give fewer images at a time."
        )


def _mention_slow_pictures(scenes: list[Scene]) -> None:
    pictures = [scene for scene in scenes if isinstance(scene, Picture)]
    if pictures[1:] and sum(3 * each.width * each.height for each in pictures) > KEPT_BYTES:
        say(
            "These pictures do not fit in memory together, and each is decoded whole to reach a "
            "window. `label` and `fit` are much quicker if you save them as tiled TIFF files."
        )

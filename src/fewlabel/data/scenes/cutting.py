"""Cutting a collection's large images into windows. No window is read until it is wanted."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from heapq import nlargest
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.cache.folder import cache_folder, make_room, mark_used
from fewlabel.data.images.decode import decoded_or_reason, none_readable, reason_for
from fewlabel.data.images.kinds import is_only_a_scene
from fewlabel.data.images.origins import (
    Images,
    Origin,
    Scene,
    Window,
    are_embeddings,
    file_of,
    size_of,
)
from fewlabel.data.scenes.grid import Grid, by_grid, grid_for
from fewlabel.data.scenes.placement import is_placed
from fewlabel.data.scenes.readers import KEPT_BYTES, Picture, Slide, Unreadable, open_scene
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError, counted, some_of
from fewlabel.runtime.files import atomic
from fewlabel.runtime.progress import say, track

MOST_WINDOWS = 5_000_000  # their names and places take about 2 GB
# An image is far larger than the model's input at so many times its side. A map seldom has one
# subject, as a photo has, so it is far larger sooner.
_FAR_LARGER, _FAR_LARGER_MAP, _NEVER_LARGE = 8, 3, 512
_WEIGHED, _MEASURED = 20_000, 4  # files, in the search for a large image
_SAMPLES = 16  # along a window's side
_STRIP = 2048  # the rows of the scene that are looked at together
_WORTH_KEEPING = 100_000_000  # pixels; a look at fewer takes about a second
_LAYOUT = 1  # part of the key: raise it when what counts as empty changes


def cut(images: Images, tiling: Tiling, *, small_too: bool = False) -> dict[str, Origin]:
    """The windows of each image, row by row. One that fits a window stays, unless `small_too`."""
    scenes = {name: _scene_or_reason(origin) for name, origin in images.items()}
    readable = {name: scene for name, scene in scenes.items() if isinstance(scene, Scene)}
    if not readable:
        raise none_readable(images, {name: str(reason) for name, reason in scenes.items()})
    tiling = _with_magnification(tiling, readable)
    grids = {
        name: grid_for(name, scene, tiling)
        for name, scene in readable.items()
        if small_too or is_only_a_scene(name) or max(scene.width, scene.height) > tiling.tile
    }
    _require_few_enough(grids.values())
    found: dict[str, Origin] = {}
    for name, origin in images.items():
        if isinstance(scene := scenes[name], str):
            found[name] = _unreadable(origin, scene)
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
    skipped = " and ".join(f"{count:,} of {kind}" for kind, count in empty.items() if count)
    note = f"Cut {counted(len(grids), 'image')} into {windows} of {tiling.tile} px{power}"
    return f"{note}, and skipped {skipped}." if skipped else f"{note}."


def large_image_notes(images: Images, image_size: int) -> list[str]:
    """A note if the first images or the largest files hold one that loses most of its detail."""
    if are_embeddings(images):
        return []
    names = [n for n in islice(images, _WEIGHED) if not isinstance(images[n], Window)]
    largest = nlargest(_MEASURED, names, key=lambda name: size_of(images[name]) or 0)
    for name in dict.fromkeys([*largest, *names[:_MEASURED]]):
        scene = decoded_or_reason(open_scene, images[name])
        if isinstance(scene, str) or (side := max(scene.width, scene.height)) < _NEVER_LARGE:
            continue
        if side >= image_size * (_FAR_LARGER_MAP if is_placed(scene) else _FAR_LARGER):
            return [
                f"{name!r} is {scene.width:,} by {scene.height:,} pixels, and the model sees it "
                f"shrunk to {image_size}, as one image with one label. To classify its parts, cut "
                "it into windows with --tile PX."
            ]
    return []


def _scene_or_reason(origin: Origin) -> Scene | str:
    try:
        return open_scene(origin)
    except InputError:  # a package is missing
        raise
    except Exception as error:  # decoders raise all sorts on a damaged file
        return reason_for(error)


def _windows(grid: Grid) -> dict[str, Origin]:
    source = grid.scene.source
    try:
        kept = _windows_with_content(grid)
    except InputError:  # a package is missing
        raise
    except Exception as error:  # decoders raise all sorts on a damaged file
        return {grid.name: _unreadable(source, reason_for(error))}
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


def _with_magnification(tiling: Tiling, scenes: dict[str, Scene]) -> Tiling:
    """By default, slides are read at the highest magnification that all of them have."""
    powers = {name: s.magnification for name, s in scenes.items() if isinstance(s, Slide)}
    if not (wanted := tiling.magnification or min(filter(None, powers.values()), default=None)):
        return tiling
    if unknown := [name for name in powers or scenes if not powers.get(name)]:
        say(
            f"Warning: {some_of(unknown, limit=3)} cannot be read at {wanted:g}x, for lack of a "
            "magnification in the file. The pixels are taken as they are."
        )
    if coarse := [name for name, power in powers.items() if power and power < wanted]:
        say(f"Warning: enlarging {some_of(coarse, limit=3)}, scanned at less than {wanted:g}x.")
    return replace(tiling, magnification=wanted)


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


def _windows_with_content(grid: Grid) -> NDArray[np.bool_]:
    """[rows, columns]. The answer for a large scene is kept in the cache."""
    scene = grid.scene
    if not scene.may_have_gaps():
        return np.ones((len(grid.down.starts), len(grid.across.starts)), dtype=bool)
    if scene.width * scene.height < _WORTH_KEEPING or not file_of(scene.source):
        return _look(grid)
    key = os.fsencode(f"{_LAYOUT} {scene.stamp} {grid.across} {grid.down}")
    name = f"{hashlib.sha256(key).hexdigest()[:32]}.rgb"
    with suppress(OSError, ValueError, EOFError, InputError):  # the cache only saves time
        mark_used(cache_folder() / name)
        return np.load(cache_folder() / name)
    found = _look(grid)
    with suppress(OSError, InputError):
        if make_room(found.nbytes):
            with atomic(cache_folder() / name) as scratch, scratch.open("wb") as file:
                np.save(file, found)
    return found


def _look(grid: Grid) -> NDArray[np.bool_]:
    scene, size, starts = grid.scene, grid.across.size, grid.down.starts
    scale = min(1.0, _SAMPLES / size)
    together = max(1, _STRIP // grid.down.stride)
    rows = []
    with track("Looking for empty windows") as update:
        for first in range(0, len(starts), together):
            tops = starts[first : first + together]
            strip = Window(scene, 0, tops[0], scene.width, tops[-1] + size - tops[0], scale)
            shown = _content(strip)
            down = _bounds([top - strip.y for top in tops], size, shown.shape[0] / strip.height)
            across = _bounds(grid.across.starts, size, shown.shape[1] / strip.width)
            for top, bottom in down:
                totals = np.concatenate([[0], shown[top:bottom].mean(axis=0).cumsum()])
                rows.append(np.diff(totals[across])[:, 0] / np.diff(across)[:, 0])
            update(len(rows), len(starts))
    return np.array(rows) >= scene.least_content


def _content(strip: Window) -> NDArray[np.bool_]:
    try:
        return strip.scene.content(strip)
    except Exception:  # it is damaged: each of its windows will be read, or else say why not
        return np.ones(strip.shape, dtype=bool)


def _bounds(starts: list[int], size: int, scale: float) -> NDArray[np.int64]:
    """Each window's first sample, and the one after its last [n, 2]."""
    return np.array([[math.floor(at * scale + 0.5) for at in (s, s + size)] for s in starts])

"""Finding the windows that hold no data, or only glass, from a coarse look at the scene."""

import hashlib
import math
import os
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.cache.folder import cache_folder, make_room, mark_used
from fewlabel.data.images.origins import Window, file_of
from fewlabel.data.scenes.grid import Grid
from fewlabel.errors import InputError
from fewlabel.runtime.files import atomic
from fewlabel.runtime.progress import track

_SAMPLES = 16  # along a window's side
_STRIP = 2048  # the rows of the scene that are looked at together
_WORTH_KEEPING = 100_000_000  # pixels; a look at fewer takes about a second
_LAYOUT = 1  # part of the key: raise it when what counts as empty changes


def windows_with_content(grid: Grid) -> NDArray[np.bool_]:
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

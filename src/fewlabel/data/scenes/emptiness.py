"""Finding the windows that hold no data, or only glass, from a coarse look at the scene."""

import hashlib
import math
import os
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewlabel.data.images.bands import PICTURES
from fewlabel.data.images.origins import Scene, Window, file_of
from fewlabel.data.images.raster import Raster, Values
from fewlabel.data.scenes.grid import Grid
from fewlabel.data.scenes.readers import Picture, RasterScene
from fewlabel.errors import InputError
from fewlabel.runtime.cache import cache_folder, make_room, mark_used
from fewlabel.runtime.files import atomic
from fewlabel.runtime.progress import track

Mask = NDArray[np.bool_]

_SAMPLES = 16  # along a window's side
_STRIP = 2048  # the rows of the scene that are looked at together
_WORTH_KEEPING = 10_000_000  # pixels; a look at fewer is quick
_LAYOUT = 2  # part of the key: raise it when what counts as empty changes
_SMALL_SLIDE = 1_000_000_000  # pixels, which take some seconds to see at a quarter of their size
_LEAST_TISSUE = 0.001  # of a window, and of the slide's tissue
_MOST_DUST = 0.02  # of a window
# Glass is bright and has no colour; what a scanner left out is white or black.
_LEAST_CHROMA, _DARKEST_GLASS, _BLACK = 16, 190, 25
_PALE_CHROMA, _PALE_SHADE = 10, 30  # by which pale tissue differs from the slide's own glass


def windows_with_content(grid: Grid) -> Mask:
    """[rows, columns]. The answer for a large scene is kept in the cache."""
    scene = grid.scene
    if isinstance(scene, Picture) and not (
        scene.has_gaps or scene.may_be_mosaic or scene.is_placed
    ):
        return _all(grid)
    if scene.width * scene.height < _WORTH_KEEPING or not file_of(scene.source):
        return _look(grid)
    key = os.fsencode(f"{_LAYOUT} {scene.stamp} {scene.is_placed} {grid.across} {grid.down}")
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


def _look(grid: Grid) -> Mask:
    scene, size = grid.scene, grid.across.size
    scale = min(1.0, _SAMPLES / size)
    if scene.is_slide:  # fine enough to see single cells, and coarse enough to even out noise
        is_small = scene.width * scene.height < _SMALL_SLIDE
        scale = max(1 / 4 if is_small else min(max(scale, 1 / 16), 1 / 4), scale / 4)
        return _more_than_dust(_shares(grid, scale)[..., 0])
    if not (scene.may_have_gaps() or _may_have_border(scene, scale)):
        return _all(grid)
    data, shown = np.moveaxis(_shares(grid, scale), 2, 0)
    return (data >= 0.5) & ~_border(shown)


def _more_than_dust(tissue: Values) -> Mask:
    """Of the windows with these shares of tissue. On a smear, a single cell is more than that."""
    faint = np.sort(tissue[tissue < _MOST_DUST])
    dust = faint[faint.cumsum() <= _LEAST_TISSUE * tissue.sum()]
    return np.asarray((tissue >= _LEAST_TISSUE) & (tissue >= dust.max(initial=0)))


def _all(grid: Grid) -> Mask:
    return np.ones((len(grid.down.starts), len(grid.across.starts)), dtype=bool)


def _may_have_border(scene: Scene, scale: float) -> bool:
    edges = (Window(scene, 0, y, scene.width, 1, scale) for y in (0, scene.height - 1))
    return not all(_masks(edge).all() for edge in edges)


def _border(shown: Values) -> Mask:
    """The mostly blank windows that reach the edge, given the share of each that is not blank."""
    from scipy.ndimage import binary_fill_holes

    border = ~binary_fill_holes(shown >= 0.5)
    # Where most of what is shown is scattered, as stars or cells are, blank is its background.
    return np.asarray(border & (2 * shown[border].sum() < shown.sum()))


def _shares(grid: Grid, scale: float) -> Values:
    """The part of each window that each of the `_masks` covers [rows, columns, 2]."""
    scene, size, starts = grid.scene, grid.across.size, grid.down.starts
    together = max(1, _STRIP // grid.down.stride)
    # A sample on the rim may show the neighbour's tissue.
    rim = int(scene.is_slide and size * scale >= 8)
    rows = []
    with track("Looking for empty windows") as update:
        for first in range(0, len(starts), together):
            tops = starts[first : first + together]
            strip = Window(scene, 0, tops[0], scene.width, tops[-1] + size - tops[0], scale)
            masks = _masks(replace(strip, grid=grid) if scene.is_slide else strip)
            down = [top - strip.y for top in tops]
            across = _bounds(grid.across.starts, size, masks.shape[1] / strip.width, rim)
            for top, bottom in _bounds(down, size, masks.shape[0] / strip.height, rim):
                totals = np.concatenate([[[0, 0]], masks[top:bottom].mean(axis=0).cumsum(axis=0)])
                rows.append((totals[across[:, 1]] - totals[across[:, 0]]) / np.diff(across))
            update(len(rows), len(starts))
    return np.array(rows)


def _bounds(starts: list[int], size: int, scale: float, rim: int) -> NDArray[np.int64]:
    """Each window's first sample, and the one after its last [n, 2]."""
    ends = np.array([[math.floor(at * scale + 0.5) for at in (s, s + size)] for s in starts])
    return ends + np.array([rim, -rim])


def _masks(window: Window) -> Mask:
    """[H, W, 2]: the pixels that hold data or tissue, and those of them that are not blank."""
    scene = window.scene
    try:
        read = scene.with_gaps if isinstance(scene, RasterScene) else scene.read
        image = read(window, PICTURES.reading)
        values = image.read() if isinstance(image, Raster) else image
        declared = scene.data_mask(window)
    except InputError:  # a package is missing
        raise
    except Exception:  # it is damaged: each of its windows will be read, or else say why not
        return np.ones((*window.shape, 2), dtype=bool)
    if scene.is_slide or not isinstance(image, Raster):
        return _tissue(values, window.shape)[..., None].repeat(2, axis=2)
    data = image.is_data(values).any(axis=2) & declared
    if image.extra in ("alpha", "premultiplied"):
        data &= values[..., -1] > 0
    return np.stack([data, data & ~_blank(values, is_placed=scene.is_placed)], axis=2)


def _blank(values: Values, *, is_placed: bool) -> Mask:
    """What may be a border that the file does not declare: pure black or, on a map, pure white."""
    # In one band of measurements, or in a microscope's channels, a zero is a value like any other.
    is_picture = values.dtype == np.uint8 and values.shape[2] in (3, 4)
    is_imagery = is_placed and (values.shape[2] > 1 or values.dtype.kind == "u")
    if not (is_picture or is_imagery):
        return np.zeros(values.shape[:2], dtype=bool)
    blank = ~values[..., : 3 if is_picture else None].any(axis=2)
    return np.asarray(blank | (values == 255).all(axis=2) if is_picture and is_placed else blank)


def _tissue(pixels: Values, shape: tuple[int, int]) -> Mask:
    if pixels.shape[:2] != shape:
        pixels = np.asarray(Image.fromarray(pixels).resize(shape[::-1], Image.Resampling.BOX))
    red, green, blue = np.moveaxis(pixels, 2, 0).astype(np.int16)
    high, low = np.maximum.reduce([red, green, blue]), np.minimum.reduce([red, green, blue])
    is_coloured, is_bright = high - low >= _LEAST_CHROMA, high >= _DARKEST_GLASS
    is_clear = is_bright & ~is_coloured
    scanned = is_clear & (low < 255)
    glass = pixels[scanned if 20 * scanned.sum() > is_clear.sum() else is_clear][::7]
    tint = np.median(glass, axis=0).astype(np.int16) if len(glass) else np.full(3, 255)
    shades = [own - usual for own, usual in zip((red, green, blue), tint, strict=True)]
    most, least = np.maximum.reduce(shades), np.minimum.reduce(shades)
    is_pale = scanned & ((most - least >= _PALE_CHROMA) | (most <= -_PALE_SHADE))
    return np.asarray(is_coloured | is_pale | (~is_bright & (high > _BLACK)))

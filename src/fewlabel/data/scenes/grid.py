"""The windows of one scene: where they lie, and the part of it that each speaks for."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from fewlabel.data.images.origins import Images, Scene, Window, are_embeddings
from fewlabel.data.scenes.tiling import Tiling


@dataclass(frozen=True)
class Axis:
    """Windows along one edge, in the scene's own pixels."""

    length: int
    size: int
    stride: int

    @cached_property
    def starts(self) -> list[int]:
        """Unless the stride leaves gaps, a last window is moved back to end at the edge."""
        last = self.length - self.size
        starts = list(range(0, last + 1, self.stride))
        return [*starts, last] if starts[-1] < last and self.stride <= self.size else starts

    @cached_property
    def spans(self) -> dict[int, tuple[int, int]]:
        """By its start, the pixels of each window that are nearer to its centre than to another."""
        middles = [(one + other + self.size) // 2 for one, other in pairwise(self.starts)]
        bounds = pairwise([0, *middles, self.length])
        return {
            start: (max(start, low), min(start + self.size, high))
            for start, (low, high) in zip(self.starts, bounds, strict=True)
        }

    def start_for(self, at: float) -> int | None:
        """The start of the window that speaks for this place, if one does."""
        after = bisect_right(self.starts, at, key=lambda start: self.spans[start][0])
        if after and at < self.spans[self.starts[after - 1]][1]:
            return self.starts[after - 1]
        return None

    def starts_within(self, low: float, high: float) -> list[int]:
        """Of the windows that reach into this stretch."""
        return self.starts[
            bisect_right(self.starts, low - self.size) : bisect_left(self.starts, high)
        ]


@dataclass(frozen=True, eq=False)
class Grid:
    name: str  # of the scene
    scene: Scene
    tiling: Tiling
    across: Axis
    down: Axis
    scale: float  # pixels that are read, for each of the scene's own
    empty: int = 0  # windows that were skipped

    def name_of(self, x: int, y: int) -> str:
        return f"{self.name}#x={x},y={y},size={self.across.size}"

    def window(self, x: int, y: int) -> Window:
        return Window(self.scene, x, y, self.across.size, self.down.size, self.scale, self)

    def cell(self, window: Window) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of what the window speaks for. No two cells overlap."""
        (left, right), (top, bottom) = self.across.spans[window.x], self.down.spans[window.y]
        return left, top, right, bottom


def scale_for(scene: Scene, tiling: Tiling) -> float:
    """The pixels that are read for each of the scene's own."""
    if tiling.pixel_metres and scene.pixel_metres:
        scale = scene.pixel_metres / tiling.pixel_metres
        whole = round(scale) if scale > 1 else 1 / round(1 / scale)
        # Two scanners, or two places on a map, never quite agree. That is not worth resampling.
        return float(whole) if math.isclose(scale, whole, rel_tol=0.05) else scale
    if tiling.magnification and scene.magnification:
        return tiling.magnification / scene.magnification
    return 1.0


def grid_for(name: str, scene: Scene, tiling: Tiling) -> Grid:
    scale = scale_for(scene, tiling)
    size, stride = (max(1, round(pixels / scale)) for pixels in (tiling.tile, tiling.stride))
    if (shortest := min(scene.width, scene.height)) < size:
        size, stride = shortest, max(1, stride * shortest // size)
    across, down = Axis(scene.width, size, stride), Axis(scene.height, size, stride)
    return Grid(name, scene, tiling, across, down, scale)


def by_grid(images: Images) -> dict[Grid, dict[str, Window]]:
    """The windows among `images`, scene by scene."""
    found = defaultdict[Grid, dict[str, Window]](dict)
    for name, origin in () if are_embeddings(images) else images.items():  # there may be millions
        if isinstance(origin, Window) and isinstance(origin.grid, Grid):
            found[origin.grid][name] = origin
    return dict(found)


def tiling_of(images: Images) -> Tiling | None:
    """How these images were cut, if any was."""
    grids = (origin.grid for origin in images.values() if isinstance(origin, Window))
    return next((grid.tiling for grid in grids if isinstance(grid, Grid)), None)


def empty_windows(images: Images) -> int:
    """How many windows of these images' scenes were skipped."""
    return sum(grid.empty for grid in by_grid(images))

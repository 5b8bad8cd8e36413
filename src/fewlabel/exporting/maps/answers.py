"""The answers for one scene, as every format of map draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.images.origins import Window
from fewlabel.data.scenes.grid import Axis, Grid

Colour = tuple[int, int, int]
NO_ANSWER = "(no answer)"
_GREY = (150, 150, 150)


@dataclass(frozen=True)
class Cell:
    name: str
    window: Window
    label: str  # blank if it was withheld
    confidence: float
    unfamiliar: bool


@dataclass(frozen=True)
class SceneAnswers:
    grid: Grid
    cells: list[Cell]
    legend: dict[str, Colour]  # by label; a map's values count them from 1, and 0 is no window

    def values_at(self, xs: NDArray[np.int64], ys: NDArray[np.int64]) -> NDArray[np.integer]:
        """The map [2, len(ys), len(xs)] at these pixels: the labels, and 1 where unfamiliar."""
        rows, repeats = np.unique(_places(self.grid.down, ys), return_inverse=True)
        return self._table[:, rows].take(_places(self.grid.across, xs), axis=2)[:, repeats]

    @cached_property
    def _table(self) -> NDArray[np.integer]:
        """[2, rows + 1, columns + 1], where the last row and column stand for the gaps."""
        numbers = {label: number for number, label in enumerate(self.legend, start=1)}
        rows, columns = (
            {start: at for at, start in enumerate(axis.starts)}
            for axis in (self.grid.down, self.grid.across)
        )
        table = np.zeros((2, len(rows) + 1, len(columns) + 1), np.min_scalar_type(len(numbers)))
        for cell in self.cells:
            row, column = rows[cell.window.y], columns[cell.window.x]
            table[:, row, column] = numbers[cell.label], cell.unfamiliar
        return table


def legend_for(classes: Sequence[str], labels: Sequence[str]) -> dict[str, Colour]:
    """The model's classes first, so that each has the same value and colour in all its maps."""
    from matplotlib import colormaps

    names = dict.fromkeys([*classes, *sorted(set(labels), key=lambda label: (not label, label))])
    order = [*range(0, 14, 2), 16, 18, *range(1, 14, 2), 17, 19]  # strong ones first, and no grey
    legend = {}
    for number, name in enumerate(names):
        is_listed = number < len(order)
        palette, at = ("tab20", order[number]) if is_listed else ("turbo", number * 0.618034 % 1)
        red, green, blue, _ = map(int, colormaps[palette](at, bytes=True))
        legend[name] = (red, green, blue) if name else _GREY
    return legend


def _places(axis: Axis, pixels: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each pixel, the number of the window that speaks for it, or -1."""
    lows, highs = np.array(list(axis.spans.values())).T
    places = np.searchsorted(lows, pixels, side="right") - 1
    return np.where(pixels < highs[places], places, -1)

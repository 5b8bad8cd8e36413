"""A map of a collection: a grid on which similar images lie near each other."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fewlabel.losses.numerics import unit
from fewlabel.reporting.gallery import MOST_IMAGES, Gallery, address

_TILE, _FEWEST_TILES, _TILES_A_SECOND = 56, 96, 100
_ROUNDS, _LAST_RADIUS = 16, 0.7  # the radius is in cells


@dataclass(frozen=True)
class Tile:
    column: int
    row: int
    name: str
    label: str
    mark: str  # the class that it is marked with


@dataclass(frozen=True)
class Atlas:
    address: str
    columns: int
    rows: int
    tiles: list[Tile]
    classes: list[str]  # that were predicted for them


def draw_atlas(gallery: Gallery) -> Atlas | None:
    count = min(MOST_IMAGES, max(_FEWEST_TILES, int(_TILES_A_SECOND * gallery.seconds)))
    numbers = {name: number for number, name in enumerate(gallery.pool.names[:count])}
    if not (squares := gallery.squares(numbers, _TILE, max(0.25, gallery.seconds / 4))):
        return None
    places = grid_places(gallery.pool.features[[numbers[name] for name in squares]])
    columns, rows = (1 + max(each) for each in zip(*places, strict=True))
    sheet, tiles = Image.new("RGB", (_TILE * columns, _TILE * rows), "white"), []
    marks = _marks(gallery)
    for (name, square), (column, row) in zip(squares.items(), places, strict=True):
        sheet.paste(square, (_TILE * column, _TILE * row))
        tiles.append(Tile(column, row, name, gallery.predicted.get(name, ""), marks.get(name, "")))
    classes = sorted({tile.mark for tile in tiles} - {""})
    return Atlas(address(sheet), columns, rows, tiles, classes)


def _marks(gallery: Gallery) -> dict[str, str]:
    """Each image's rarest predicted class, which tells most about an image that has several."""
    if not (classifier := gallery.bundle.classifier):
        return {}
    classes = {name: classifier.syntax.classes_in(own) for name, own in gallery.predicted.items()}
    counts = Counter(each for own in classes.values() for each in own)
    return {
        name: min(own, key=counts.__getitem__, default=gallery.predicted[name])
        for name, own in classes.items()
    }


def grid_places(features: Tensor) -> list[tuple[int, int]]:
    """The column and row for each of `features` [N, D], on a grid about 3 wide to 2 high.

    Each round blurs the grid, and deals the images to the cells that they then resemble most.
    The blur shrinks, so the broad order comes first and the fine one last.
    """
    count = len(features)
    columns = math.ceil(math.sqrt(1.5 * count))
    cells = torch.tensor([(number % columns, number // columns) for number in range(count)])
    distances = torch.cdist(cells.float(), cells.float())
    vectors = unit(features - features.mean(dim=0))
    similarities, places = vectors @ vectors.T, torch.arange(count)
    for radius in torch.logspace(math.log10(columns / 3), math.log10(_LAST_RADIUS), _ROUNDS):
        # The floor avoids subnormal numbers, which a CPU computes very slowly.
        blur = (-0.5 * (distances[places] / radius).square()).clamp(min=-30).softmax(dim=0)
        places = torch.from_numpy(linear_sum_assignment(similarities @ blur, maximize=True)[1])
    return [(column, row) for column, row in cells[places].tolist()]

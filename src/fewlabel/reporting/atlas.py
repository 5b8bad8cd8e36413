"""A map of a collection: a grid on which similar images lie near each other."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import Tensor

from fewlabel.losses.numerics import eigenpairs, unit
from fewlabel.models.classifier import Classifier
from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.pictures import address

_FEWEST_FOR_TSNE, _DIRECTIONS = 100, 32
_TILE, _MOST_TILES, _TILES_A_SECOND = 56, 600, 100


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
    count = min(_MOST_TILES, max(64, int(_TILES_A_SECOND * gallery.seconds)))
    numbers = {name: number for number, name in enumerate(gallery.pool.names[:count])}
    squares = gallery.squares(numbers, _TILE, gallery.seconds / 4)
    if not squares:
        return None
    places = grid_places(gallery.pool.features[[numbers[name] for name in squares]])
    columns, rows = (1 + max(each) for each in zip(*places, strict=True))
    sheet, tiles = Image.new("RGB", (_TILE * columns, _TILE * rows), "white"), []
    labels = gallery.predictions.labels if gallery.predictions else []
    marks = _marks(labels, gallery.bundle.classifier)
    for (name, square), (column, row) in zip(squares.items(), places, strict=True):
        sheet.paste(square, (_TILE * column, _TILE * row))
        label = labels[numbers[name]] if labels else ""
        tiles.append(Tile(column, row, name, label, marks.get(label, "")))
    classes = sorted({tile.mark for tile in tiles} - {""})
    return Atlas(address(sheet), columns, rows, tiles, classes)


def _marks(labels: list[str], classifier: Classifier | None) -> dict[str, str]:
    """For each label, its rarest class, which tells most about an image that has several."""
    classes = [classifier.syntax.classes_in(label) for label in labels] if classifier else []
    counts = Counter(name for own in classes for name in own)
    return {
        label: min(own, key=counts.__getitem__, default=label)
        for label, own in zip(labels, classes, strict=True)
    }


def grid_places(features: Tensor) -> list[tuple[int, int]]:
    """The column and row for each of `features` [N, D], on a grid about 3 wide to 2 high."""
    count = len(features)
    columns = math.ceil(math.sqrt(1.5 * count))
    cells = np.array([(number % columns, number // columns) for number in range(count)])
    if count > 2:
        vectors = unit(features - features.mean(dim=0))
        _, axes = eigenpairs(vectors.T @ vectors)
        points = (vectors @ axes.flip(1)[:, :_DIRECTIONS]).numpy()
        if count >= _FEWEST_FOR_TSNE and points.std(axis=0).max() > 1e-6:
            from sklearn.manifold import TSNE  # which takes seconds

            points = TSNE(perplexity=20, max_iter=400, random_state=0).fit_transform(points)
        # Ranks spread the points evenly, so the cells that they are then dealt are near.
        even = points[:, :2].argsort(axis=0).argsort(axis=0) / count * cells.max(axis=0)
        cells = cells[linear_sum_assignment(cdist(even, cells, "sqeuclidean"))[1]]
    return [(column, row) for column, row in cells.tolist()]

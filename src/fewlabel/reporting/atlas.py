"""A map of a collection: a grid on which similar images lie near each other."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE
from torch import Tensor

from fewlabel.losses.numerics import eigenpairs, unit

_FEWEST_FOR_TSNE, _DIRECTIONS = 100, 32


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
            points = TSNE(perplexity=20, max_iter=400, random_state=0).fit_transform(points)
        # Ranks spread the points evenly, so the cells that they are then dealt are near.
        even = points[:, :2].argsort(axis=0).argsort(axis=0) / count * cells.max(axis=0)
        cells = cells[linear_sum_assignment(cdist(even, cells, "sqeuclidean"))[1]]
    return [(column, row) for column, row in cells.tolist()]

"""Copies and near copies among labelled images, which would flatter any split that parts them."""

from collections.abc import Hashable, Sequence

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from fewlabel.classify.folds import Groups

_NEAR = 0.25  # of the usual distance between two images of a class
_ROUNDING = 1e-3  # of the vectors' spread
_MOST_COMPARED, _BLOCK = 500, 1000  # rows


def with_copies(groups: Groups, vectors: Tensor, labels: Sequence[str]) -> list[Hashable] | None:
    """`groups`, joined wherever two rows of `vectors` [L, D] are near copies.

    Nearness is relative to the classes' own spread, since all parts under one camera look alike.
    A copy joins the first original that it is near, so a run of similar images is not one chain.
    """
    vectors = (vectors - vectors.mean(dim=0)).double()
    spread = float(vectors.norm(dim=1).mean())
    radius = max(_NEAR * _usual_distance(vectors, labels), _ROUNDING * spread)
    names = list(groups or range(len(labels)))
    joined, is_original = DisjointSet(names), torch.ones(len(labels), dtype=torch.bool)
    for rows in torch.arange(len(labels)).split(_BLOCK):
        near = (torch.cdist(vectors[rows], vectors) < radius).tril(int(rows[0]) - 1)
        for at in near.any(dim=1).nonzero()[:, 0].tolist():
            if originals := (near[at] & is_original).nonzero()[:, 0].tolist():
                joined.merge(names[originals[0]], names[rows[at]])
                is_original[rows[at]] = False
    return [joined[name] for name in names] if groups or not is_original.all() else None


def _usual_distance(vectors: Tensor, labels: Sequence[str]) -> float:
    """Between two rows with one label: the upper quartile, as many pairs may be copies."""
    rows = sorted(range(len(labels)), key=labels.__getitem__)
    distances = []
    for block in torch.tensor(rows).split(_MOST_COMPARED):
        _, classes = torch.tensor([hash(labels[row]) for row in block]).unique(return_inverse=True)
        pairs = (classes[:, None] == classes).triu(1)
        distances.append(torch.cdist(vectors[block], vectors[block])[pairs])
    every = torch.cat(distances)
    return float(every.kthvalue(1 + 3 * len(every) // 4).values) if len(every) else 0.0

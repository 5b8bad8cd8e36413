"""The images most worth labelling."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fewlabel.classify.clusters import cluster
from fewlabel.classify.graph import Graph, find_neighbours
from fewlabel.classify.neighbours import nearest
from fewlabel.classify.probe import fit_probe
from fewlabel.losses.numerics import unit
from fewlabel.models.classifier import Classifier

_LEAST_WEIGHT = 0.2  # a classifier can be sure of a class that it has never been shown


def rows_to_label(
    features: Tensor,  # [N, D]; the labelled images come first
    labels: Sequence[str],
    count: int,
    *,
    seed: int,
    probe: Callable[[Tensor, Sequence[str]], Classifier] = fit_probe,  # the task's
) -> list[int]:
    """The row at the heart of each of `count` clusters, the largest cluster first.

    Labelled images are centres that cannot move, so the new ones go where none is near, which
    finds rare and unseen classes. An image counts for more the less sure its class is.
    """
    known = len(labels)
    if count >= len(features) - known:
        return list(range(known, len(features)))
    # Blending damps what is peculiar to one image, so clusters follow the kinds.
    graph = Graph(*find_neighbours(unit(features - features.mean(dim=0))))
    centred = (features + graph.blend(features)) / 2 - features.mean(dim=0)
    # Directions alone would make the commonest class, which surrounds the mean, the most varied.
    height = 2 * centred.norm(dim=1).median().clamp(min=1e-6)
    vectors = unit(torch.cat([centred, height.expand(len(centred), 1)], dim=1))
    free, weights, taken = vectors[known:], torch.ones(len(features) - known), None
    if known:
        taken = nearest(vectors[:known], free, k=1)[0][:, 0]
    if len(set(labels)) > 1:
        weights = _LEAST_WEIGHT + 1 - probe(features[:known], labels).margins(features[known:])
    centres = cluster(
        free, count, torch.Generator().manual_seed(seed), weights=weights, taken=taken
    )
    similarity, own = (each[:, 0] for each in nearest(centres, free, k=1))
    gains = weights * (similarity - (-1 if taken is None else taken)).clamp(min=0)
    order = torch.zeros(count).index_add_(0, own, gains).argsort(descending=True, stable=True)
    chosen: dict[int, None] = {}
    for rows in nearest(free, centres[order], k=count)[1].tolist():
        chosen[next(row for row in rows if row not in chosen)] = None
    return [known + row for row in chosen]

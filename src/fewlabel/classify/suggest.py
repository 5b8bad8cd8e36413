"""The images most worth labelling."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fewlabel.classify.clusters import cluster
from fewlabel.classify.graph import Graph, find_neighbours
from fewlabel.classify.neighbours import nearest
from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.space import Space
from fewlabel.losses.numerics import eigenpairs, unit
from fewlabel.models.classifier import Classifier
from fewlabel.runtime.progress import track

_LEAST_WEIGHT = 0.2  # a classifier can be sure of a class that it has never been shown
_SAMPLE, _ROWS_A_CLUSTER = 12_000, 10  # that are clustered; more give no better labels
_RARE_SHARE = 0.1  # of the suggestions, at most
_USUAL_ROWS, _USUAL_DIRECTIONS, _BLOCK = 4000, 64, 1024
_UNUSUAL_SHARE, _FEWEST_UNUSUAL, _MOST_UNUSUAL = 0.01, 1000, 8000
# A rare kind's rows are nearer to so many of each other than to so many of the usual rows.
_OWN_NEIGHBOURS, _USUAL_NEIGHBOURS = 7, 15
_STANDING_OUT = 6.0  # in median deviations

Probe = Callable[[Tensor, Sequence[str]], Classifier]


def _one_class_each(features: Tensor, labels: Sequence[str]) -> Classifier:
    return SelfTraining([Space.of(features)], labels).fit()


def rows_to_label(
    features: Tensor,  # [N, D]
    labels: Sequence[str],
    count: int,
    *,
    seed: int,
    probe: Probe = _one_class_each,  # the task's
    labelled: Sequence[int] | None = None,  # the labels' rows, if they are not the first
) -> list[int]:
    """Typical rows of the kinds that the labels do not cover, the commonest kind first.

    Of a large collection, a sample shows the common kinds, and all rows are searched for rare ones.
    """
    known = torch.tensor(range(len(labels)) if labelled is None else labelled, dtype=torch.int64)
    free = torch.ones(len(features), dtype=torch.bool).index_fill_(0, known, False).nonzero()[:, 0]
    if count >= len(free):
        return free.tolist()
    generator, rare = torch.Generator().manual_seed(seed), list[int]()
    if len(free) > (most := max(_SAMPLE, _ROWS_A_CLUSTER * count)):
        free = free[torch.randperm(len(free), generator=generator)[:most]]
        rare = _rare_rows(features, free[:_USUAL_ROWS], known, round(_RARE_SHARE * count))
        free = free[~torch.isin(free, torch.tensor(rare, dtype=torch.int64))]
    rows = torch.cat([known, free])
    common = _typical_rows(features[rows], labels, count - len(rare), generator, probe)
    return rows[common].tolist() + rare


def _rare_rows(features: Tensor, sample: Tensor, known: Tensor, most: int) -> list[int]:
    """A row of each tight group that is far from the `known` rows and from most of the `sample`.

    An odd image that is like no other is not of a kind, and its label would teach nothing.
    """
    centre = features[sample].mean(dim=0)
    usual = unit(features[sample] - centre)
    rows = _least_usual(features, centre, usual)
    rows = rows[~torch.isin(rows, known)]
    if len(rows) <= _OWN_NEIGHBOURS:
        return []
    vectors = unit(features[rows] - centre)
    within = (1 - nearest(vectors, k=_OWN_NEIGHBOURS)[0][:, -1]).clamp(min=1e-3)
    apart = 1 - nearest(usual, vectors, k=_USUAL_NEIGHBOURS)[0][:, -1]
    ratios, reach = apart / within, (apart + within) / 2  # a label within reach serves a row
    median = ratios.median()
    is_open = ratios > (median + _STANDING_OUT * (ratios - median).abs().median()).clamp(min=1)
    if len(known):
        is_open &= 1 - nearest(unit(features[known] - centre), vectors, k=1)[0][:, 0] > reach
    chosen = list[int]()
    while len(chosen) < most and is_open.any():
        best = (ratios * is_open).argmax()
        chosen.append(int(rows[best]))
        is_open &= 1 - vectors @ vectors[best] > reach
    return chosen


def _least_usual(features: Tensor, centre: Tensor, usual: Tensor) -> Tensor:
    """The rows that lie least along the main directions of the `usual` ones [n, D]."""
    count = min(_USUAL_DIRECTIONS, math.ceil(len(centre) / 4))
    directions = eigenpairs(usual.T @ usual)[1][:, -count:].contiguous()
    along = torch.empty(len(features))
    with track("Looking for rare kinds") as update:
        for start in range(0, len(features), _BLOCK):
            block = features[start : start + _BLOCK] - centre
            along[start : start + _BLOCK] = (block @ directions).norm(dim=1) / block.norm(dim=1)
            update(start + len(block), len(features))
    wanted = min(max(round(_UNUSUAL_SHARE * len(features)), _FEWEST_UNUSUAL), _MOST_UNUSUAL)
    return along.nan_to_num_(1.0).topk(wanted, largest=False).indices


def _typical_rows(
    features: Tensor,  # [N, D]; the labelled images come first
    labels: Sequence[str],
    count: int,
    generator: torch.Generator,
    probe: Probe,
) -> list[int]:
    """The row at the heart of each of `count` clusters, the largest cluster first.

    Labelled images are centres that cannot move, so the new ones go where none is near, which
    finds unseen classes. An image counts for more the less sure its class is.
    """
    known = len(labels)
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
    centres = cluster(free, count, generator, weights=weights, taken=taken)
    similarity, own = (each[:, 0] for each in nearest(centres, free, k=1))
    gains = weights * (similarity - (-1 if taken is None else taken)).clamp(min=0)
    order = torch.zeros(count).index_add_(0, own, gains).argsort(descending=True, stable=True)
    chosen: dict[int, None] = {}
    for rows in nearest(free, centres[order], k=count)[1].tolist():
        chosen[next(row for row in rows if row not in chosen)] = None
    return [known + row for row in chosen]

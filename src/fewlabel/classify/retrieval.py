"""Judging features by how well they find each labelled image's classmates."""

from collections.abc import Hashable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fewlabel.classify.folds import HELD_OUT_ENOUGH, Groups
from fewlabel.losses.numerics import unit

Classes = Sequence[str | tuple[str, ...]]  # each image's class, or all of its classes

_MOST_REGRESSED, _RIDGE = 450, 0.5


def retrieval_map(features: Tensor, labels: Classes, groups: Groups = None) -> float | None:
    """Mean average precision of finding each image's classmates, outside its group, by similarity.

    It uses every pair of images, so it ranks encoders with less noise than an accuracy does.
    An image searches once for each of its classes.
    """
    precisions = _average_precisions(features, labels, groups)
    return float(precisions.mean()) if len(precisions) else None


def regression_map(features: Tensor, labels: Classes, groups: Groups = None) -> float | None:
    """Mean average precision of a ridge regression for each class, with each group held out.

    Unlike a similarity, it finds the few directions that matter among many. It needs more labels.
    """
    has, related = memberships(labels), numbered(groups or range(len(labels)))
    if not has.numel():
        return None
    # An even share of every class, since the time grows with the cube of their number.
    rows = has.int().argmax(dim=1).argsort(stable=True)[:: 1 + len(labels) // _MOST_REGRESSED]
    has, related, centred = has[rows], related[rows], features[rows] - features.mean(dim=0)
    if not (has := has[:, has.sum(dim=0) > 1].float()).numel():
        return None
    kernel = centred @ centred.T / centred.square().sum(dim=1).mean().clamp(min=1e-12)
    inverse, targets = (kernel + _RIDGE * torch.eye(len(rows))).inverse(), has - has.mean(dim=0)
    held_out = targets - torch.linalg.solve(
        inverse * (related[:, None] == related), inverse @ targets
    )
    hits = has.gather(0, held_out.argsort(dim=0, descending=True, stable=True))
    return float(_precisions(hits.T).mean())


def is_clearly_better(
    learnt: Tensor, start: Tensor, labels: Classes, groups: Groups = None
) -> bool:
    """Whether these features separate the classes better than those, by a standard error.

    Without that margin, a worse encoder now and then wins by the luck of the labels. Labels too
    few to compare by give learning the benefit.
    """
    after, before = (_average_precisions(each, labels, groups) for each in (learnt, start))
    gains = after - before
    # A pair counts for both of its images, which about doubles the variance.
    return len(gains) < 2 or bool(gains.mean() > (2 * gains.var() / len(gains)).sqrt())


def _average_precisions(features: Tensor, labels: Classes, groups: Groups) -> Tensor:
    has, related = memberships(labels), numbered(groups or range(len(labels)))
    searches = (has & (has.sum(dim=0) > 1)).nonzero()
    rows, classes = searches[:: 1 + len(searches) // HELD_OUT_ENOUGH].unbind(1)
    directions, apart = unit(features - features.mean(dim=0)), related[rows, None] != related
    similarity = (directions[rows] @ directions.T).where(apart, -2.0)
    order = similarity.argsort(dim=1, descending=True, stable=True)  # its own group comes last
    hits = (has[:, classes].T & apart).gather(1, order)
    return _precisions(hits[hits.any(dim=1)])


def _precisions(hits: Tensor) -> Tensor:
    """The average precision of each row of ranked `hits`."""
    precision = hits.cumsum(dim=1) / torch.arange(1, hits.shape[1] + 1)
    return (precision * hits).sum(dim=1) / hits.sum(dim=1)


def memberships(labels: Classes, classes: Sequence[str] | None = None) -> Tensor:
    """[L, C]: whether each image has each of `classes`, or else each that occurs, in order."""
    own = [(each,) if isinstance(each, str) else each for each in labels]
    index = {name: n for n, name in enumerate(classes or sorted({*chain(*own)}))}
    has = np.zeros((len(own), len(index)), bool)
    for row, names in enumerate(own):
        has[row, [index[name] for name in names if name in index]] = True
    return torch.from_numpy(has)


def numbered(values: Sequence[Hashable]) -> Tensor:
    index = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return torch.tensor([index[value] for value in values])

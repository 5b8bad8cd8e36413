"""F1, precision, recall and average precision, with 95% intervals. N images, C classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.classify.folds import Groups
from fewlabel.classify.retrieval import numbered
from fewlabel.results import ClassScores, Estimate, wilson

_DIGITS = 10  # so that shares which make a whole add up to exactly one


@dataclass(frozen=True)
class Outcomes:
    """What a classifier made of images whose classes are known."""

    classes: Sequence[str]
    probabilities: Tensor  # [N, C]
    given: Tensor  # [N, C] whether each class was in the answer
    truth: Tensor  # [N, C]
    groups: Groups = None
    worth: float = 1.0  # of an image, as a share of a new and independent one
    bias: float = 0.0  # added to every variance, in units of 1 / images
    weight: Tensor | None = None  # [N] the share that each image stands for, if not all alike

    def f1(self) -> Estimate:
        """Over all the classes' answers together. With one class an image it is the accuracy."""
        return self._rate(self._found.sum(dim=1), self._halves.sum(dim=1))

    def mean_f1(self, measured: Tensor) -> Estimate:
        """With each of the `measured` classes [C] counting equally."""
        totals = self._halves[:, measured].sum(dim=0)
        found, halves = (each[:, measured] / totals for each in (self._found, self._halves))
        return self._rate(found.sum(dim=1), halves.sum(dim=1))

    def by_class(self, measured: Tensor) -> ClassScores:
        """Of the `measured` classes [C], which some image must have."""
        columns = {self.classes[at]: at for at in measured.nonzero()[:, 0].tolist()}
        truth, given, found = self._weighted(self.truth), self._weighted(self.given), self._found
        shares = (truth / truth.sum(dim=0))[:, measured]
        parts = _precisions(self.probabilities, self.truth)[:, measured] * shares
        return ClassScores(
            self._rate(parts.sum(dim=1), shares.sum(dim=1), by_images=True),
            dict(zip(columns, parts.sum(dim=0).round(decimals=_DIGITS).tolist(), strict=True)),
            {
                name: self._rate(found[:, at], given[:, at])
                for name, at in columns.items()
                if self.given[:, at].any()
            },
            {name: self._rate(found[:, at], truth[:, at]) for name, at in columns.items()},
        )

    @property
    def _found(self) -> Tensor:
        return self._weighted(self.given & self.truth)

    @property
    def _halves(self) -> Tensor:
        return (self._weighted(self.given) + self._weighted(self.truth)) / 2

    def _weighted(self, has: Tensor) -> Tensor:
        return has.double() if self.weight is None else has * self.weight[:, None]

    def _rate(self, parts: Tensor, wholes: Tensor, *, by_images: bool = False) -> Estimate:
        """The ratio of two sums over the images [N], with Wilson's interval.

        Its count is of the independent trials that would vary as little as the groups do, and at
        least Kish's count of the groups. `by_images` keeps to that, for parts that are related.
        """
        if not wholes.any():  # no image has a class
            return Estimate(0.0, 0.0, 1.0)
        group = numbered(self.groups or range(len(parts)))
        parts, wholes = (group.bincount(each / wholes.sum()) for each in (parts, wholes))
        rate, count = round(float(parts.sum()), _DIGITS), 1 / float(wholes.square().sum())
        if not by_images:
            # One more group, as far off as can be, since a few may agree by luck.
            variance = float((parts - rate * wholes).square().sum()) + (0.5 / count) ** 2
            count = max(count, rate * (1 - rate) / variance)
        return wilson(rate, 1 / (1 / (self.worth * count) + self.bias))


def _precisions(scores: Tensor, truth: Tensor) -> Tensor:
    """[N, C]: the share that has the class, among the images that score at least as high."""
    ordered, order = (-scores.T).contiguous().sort(dim=1)
    reached = torch.searchsorted(ordered, (-scores.T).contiguous(), right=True)
    hits = truth.T.gather(1, order).cumsum(dim=1)
    return (hits.gather(1, reached - 1).double() / reached).T

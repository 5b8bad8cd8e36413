"""A classifier that unlabelled images help to fit, and that still judges one image by itself."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.classify.folds import Fold, Groups
from fewlabel.classify.retrieval import Classes, regression_map, retrieval_map
from fewlabel.classify.space import Space
from fewlabel.classify.spreading import Spreading
from fewlabel.models.classifier import Classifier
from fewlabel.options.values import ClassWeights
from fewlabel.runtime.progress import track

_MOST_SCORES = 1 << 23  # that are spread at once
# A representation's vote grows e times for this much more of the retrieval score. The first starts
# ahead, and one that is left with less than the least vote is not computed.
_VOTE_SCALE, _HEAD_START, _LEAST_VOTE = 0.04, 0.015, 0.1
_EVEN_LABELS = 100  # with so many, a regression's score counts as much as that of similarity


def votes_by_retrieval(parts: Sequence[Tensor], labels: Classes, groups: Groups) -> list[float]:
    """The share of each representation [L, D], by how well it finds each image's classmates."""
    if len(parts) == 1:
        return [1.0]
    similarity, regression = torch.tensor(
        [
            [score(part, labels, groups) or 0.0 for part in parts]
            for score in (retrieval_map, regression_map)
        ]
    )
    scores = similarity.lerp(regression, len(labels) / (len(labels) + _EVEN_LABELS))
    scores[0] += _HEAD_START
    shares = (scores / _VOTE_SCALE).softmax(dim=0)
    shares[shares < min(_LEAST_VOTE, float(shares.max()))] = 0
    return (shares / shares.sum()).tolist()


class SelfTraining:
    """Fits classifiers on any part of the labels, which are those of the spaces' first rows.

    Each space gets a classifier, and they vote with weights that the labels give them.
    """

    def __init__(
        self,
        spaces: Sequence[Space],
        labels: Sequence[str],
        *,
        weights: ClassWeights = None,
        groups: Groups = None,
    ) -> None:
        self.labels, self._spaces, self._weights, self._groups = labels, spaces, weights, groups
        self.features = torch.cat([space.rows for space in spaces], dim=1)
        self._widths = [space.rows.shape[1] for space in spaces]
        self._spreadings: dict[int, Spreading] = {}

    def votes(self, rows: Sequence[int] | None = None) -> list[float]:
        """Each representation's share, by how well it finds the classmates of `rows`."""
        rows = list(range(len(self.labels)) if rows is None else rows)
        labels = [self.labels[row] for row in rows]
        groups = self._groups and [self._groups[row] for row in rows]
        return votes_by_retrieval(self.features[rows].split(self._widths, dim=1), labels, groups)

    def fit(self, rows: Sequence[int] | None = None) -> Classifier:
        """A classifier from the labels of `rows`. Other labelled images teach it nothing."""
        rest = list(range(len(self.labels)) if rows is None else rows)
        return next(self._voted([Fold(rest, [])]))

    def logits(self, splits: Sequence[Fold]) -> list[Tensor]:
        """For each fold's held images [M, classes], over all the classes in sorted order."""
        every, found = sorted(set(self.labels)), []
        for fold, classifier in zip(splits, self._classifiers(splits), strict=True):
            logits = torch.full((len(fold.held), len(every)), -torch.inf)
            columns = [every.index(name) for name in classifier.classes]
            logits[:, columns] = classifier.logits(self.features[fold.held])
            found.append(logits)
        return found

    def _classifiers(self, subsets: Sequence[Fold]) -> Iterator[Classifier]:
        at_once = max(1, _MOST_SCORES // (len(self.features) * len(set(self.labels))))
        with track("Fitting") as update:
            for start in range(0, len(subsets), at_once):
                update(start, len(subsets))
                yield from self._voted(subsets[start : start + at_once])

    def _voted(self, subsets: Sequence[Fold]) -> Iterator[Classifier]:
        classes = sorted(set(self.labels))
        one_hot = F.one_hot(torch.tensor([classes.index(label) for label in self.labels])).float()
        known = torch.zeros(len(one_hot), len(subsets), len(classes))
        for number, fold in enumerate(subsets):
            known[fold.rest, number] = one_hot[fold.rest]
        votes = torch.tensor([self.votes(fold.voters or fold.rest) for fold in subsets])
        weight = torch.zeros(self.features.shape[1], *known.shape[1:])
        bias, shares = torch.zeros(2, *known.shape[1:])
        for part, (vote, own) in enumerate(zip(votes.T, weight.split(self._widths), strict=True)):
            if (counts := vote > 0).any():
                fitted, share = self._spreading(part).fit(known[:, counts]), vote[counts, None]
                own[:, counts] = share * fitted[0]
                bias[counts] += share * fitted[1]
                shares[counts] += share * fitted[2]
        if isinstance(self._weights, Mapping):
            bias += torch.tensor([self._weights.get(name, 1.0) for name in classes]).log()
        elif self._weights == "balanced":
            bias -= shares.clamp(min=1e-6).log()
        centre = self.features.mean(dim=0)
        for number, is_known in enumerate(known.any(dim=0)):
            names = tuple(name for name, has in zip(classes, is_known, strict=True) if has)
            yield _as_classifier(
                names,
                weight[:, number, is_known].T,
                bias[number, is_known],
                centre,
                self.features[:256],
            )

    def _spreading(self, part: int) -> Spreading:
        if part not in self._spreadings:
            self._spreadings[part] = Spreading(self._spaces[part])
        return self._spreadings[part]


def _as_classifier(
    classes: tuple[str, ...], weight: Tensor, bias: Tensor, centre: Tensor, sample: Tensor
) -> Classifier:
    """The same answers in a model's form, which has no bias: the centre moves instead.

    `weight` [classes, D] and `bias` are for features, such as `sample` [n, D], less `centre`.
    """
    weight, bias = (weight - weight.mean(dim=0)), (bias - bias.mean()).double()
    rows = weight.double()
    shift = rows.T @ (torch.linalg.pinv(rows @ rows.T, rtol=1e-10, hermitian=True) @ bias)
    mean = (centre - shift).float()
    return Classifier(classes, mean, weight * (sample - mean).norm(dim=1).mean())

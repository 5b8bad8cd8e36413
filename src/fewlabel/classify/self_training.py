"""A classifier that unlabelled images help to fit, and that still judges one image by itself."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.classify.folds import Fold
from fewlabel.classify.graph import Graph
from fewlabel.classify.probe import fit_probe
from fewlabel.models.classifier import Classifier
from fewlabel.options.values import ClassWeights

_MOST_CLASSES = 200  # each fit spreads a score for every class and image, and there are dozens
_LEAST_UNLABELLED = 10  # for each label; with fewer, they add more noise than knowledge
_SURE_SHARE = 0.7  # of the images that spreading gives to a class
_MOST_PSEUDO_LABELS = 1500
_TRUST = 2.0  # what a class's guessed labels count together, as a multiple of its given ones


def enough_unlabelled(count: int, *, labels: int, classes: int) -> bool:
    """Whether `count` unlabelled images are worth using beside these many labels."""
    return count >= _LEAST_UNLABELLED * labels and classes <= _MOST_CLASSES


class SelfTraining:
    """Fits classifiers on any part of the labels. Without enough `unlabelled`, they are plain."""

    def __init__(
        self,
        features: Tensor,  # [L, D]
        labels: Sequence[str],
        unlabelled: Tensor | None = None,  # [U, D]
        *,
        weights: ClassWeights = None,
    ) -> None:
        self.features, self.labels, self._weights = features, labels, weights
        self._graph = None
        if unlabelled is not None and enough_unlabelled(
            len(unlabelled), labels=len(labels), classes=len(set(labels))
        ):
            self.features = torch.cat([features, unlabelled])
            self._graph = Graph(self.features)

    @property
    def unlabelled(self) -> int:
        return len(self.features) - len(self.labels)

    def fit(self, rows: Sequence[int] | None = None) -> Classifier:
        """A classifier from the labels of `rows`. Other labelled images get no pseudo-label."""
        rows = list(range(len(self.labels)) if rows is None else rows)
        labels = [self.labels[row] for row in rows]
        plain = fit_probe(self.features[rows], labels, weights=self._weights)
        if self._graph is None:
            return plain
        numbers = torch.tensor([plain.classes.index(label) for label in labels])
        scores = torch.zeros(len(self.features), len(plain.classes))
        scores[rows] = F.one_hot(numbers).float()
        # The plain classifier's guesses start everywhere, so no image is out of the labels' reach.
        scores += _TRUST * len(rows) / len(scores) * plain.probabilities(self.features)
        scores = self._graph.spread(scores)
        shares, guesses = F.normalize(scores[len(self.labels) :], p=1, dim=1).max(dim=1)
        # Each class keeps the surest of its own guesses, however many it has, and they count in
        # proportion to its labels. So no class is assumed to be as common as another.
        counts, importance = Counter(labels), [1.0] * len(rows)
        for number, name in enumerate(plain.classes):
            own = (guesses == number).nonzero()[:, 0]
            sure = own[shares[own].topk(round(_SURE_SHARE * len(own))).indices].sort().values
            sure = sure[: max(10, _MOST_PSEUDO_LABELS // len(counts))]  # the images are in no order
            rows += (len(self.labels) + sure).tolist()
            labels += [name] * len(sure)
            importance += [min(1.0, _TRUST * counts[name] / max(len(sure), 1))] * len(sure)
        return fit_probe(self.features[rows], labels, weights=self._weights, importance=importance)

    def logits(self, splits: Sequence[Fold]) -> list[Tensor]:
        return [*map(self._logits, splits)]

    def _logits(self, fold: Fold) -> Tensor:
        """For the held images [M, classes], over all the classes in sorted order."""
        classifier, every = self.fit(fold.rest), sorted(set(self.labels))
        logits = torch.full((len(fold.held), len(every)), -torch.inf)
        columns = [every.index(name) for name in classifier.classes]
        logits[:, columns] = classifier.logits(self.features[fold.held])
        return logits

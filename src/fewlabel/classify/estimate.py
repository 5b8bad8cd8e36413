"""What the labelled images alone say about accuracy."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.classify.folds import Fold, Groups
from fewlabel.classify.retrieval import numbered
from fewlabel.models.classifier import Answers
from fewlabel.results import Estimate, Measurement, wilson

_DOUBTFUL = 0.5  # of a label's probability by chance; at 1, twice as many right labels are doubted

Tally = list[tuple[str, str, int]]  # the true class, the predicted one, and how often


@dataclass(frozen=True)
class HeldOut:
    """Predictions for labelled images, each made without its label. An image may have several."""

    rows: list[int]
    logits: Tensor  # [M, classes]
    truth: Tensor  # [M]
    classes: list[str]

    @classmethod
    def of(
        cls, splits: Sequence[Fold], logits: Sequence[Tensor], labels: Sequence[str]
    ) -> "HeldOut":
        rows, classes = [row for fold in splits for row in fold.held], sorted(set(labels))
        index = {name: number for number, name in enumerate(classes)}
        return cls(
            rows, torch.cat([*logits]), torch.tensor([index[labels[r]] for r in rows]), classes
        )

    @property
    def hits(self) -> list[bool]:
        return (self.logits.argmax(dim=1) == self.truth).tolist()

    @property
    def accuracy(self) -> float:
        return statistics.fmean(self.hits)

    def answers(self, groups: Groups, weight: Tensor) -> Answers:
        """What a model keeps of these. `weight` [M] is the share that each stands for."""
        probabilities, rows = self.logits.softmax(dim=1), torch.tensor(self.rows)
        confidence, predicted = probabilities.max(dim=1)
        group = numbered(groups)[rows] if groups else rows.clone()
        return Answers(confidence, predicted, self.truth, weight, rows, group, probabilities)

    def predicted(self) -> list[tuple[int, str]]:
        """Each row, with the class that it was given on the whole."""
        rows, chances, _ = self._by_row()
        return list(zip(rows.tolist(), top_classes(chances, self.classes), strict=True))

    def doubts(self) -> list[tuple[int, str, float]]:
        """Rows whose label is far less likely than by chance, the least likely first.

        Each comes with the likeliest other class and its probability, so calibrate the logits.
        """
        rows, chances, truth = self._by_row()
        own = chances.gather(1, truth[:, None])[:, 0]
        confidences, guesses = chances.scatter(1, truth[:, None], -1).max(dim=1)
        return [
            (int(rows[at]), self.classes[guesses[at]], float(confidences[at]))
            for at in own.argsort(stable=True).tolist()
            if own[at] < _DOUBTFUL / len(self.classes)
        ]

    def _by_row(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows [R], their mean probabilities [R, classes], and their true classes [R]."""
        rows, places = torch.tensor(self.rows).unique(return_inverse=True)
        chances = self.logits.double().softmax(dim=1)
        totals = chances.new_zeros(len(rows), len(self.classes)).index_add_(0, places, chances)
        truth = torch.zeros_like(rows).scatter_(0, places, self.truth)
        return rows, totals / places.bincount()[:, None], truth


def measure(predicted: Sequence[str], truth: Sequence[str]) -> Measurement:
    """Score predictions. Classes match by name; one that was never labelled counts as missed."""
    right = sum(guess == label for guess, label in zip(predicted, truth, strict=True))
    balanced = statistics.fmean(recall(predicted, truth).values())
    return Measurement(right / len(truth), balanced, len(truth))


def recall(predicted: Sequence[str], truth: Sequence[str]) -> dict[str, float]:
    """The share of each class's images that were given their class."""
    right = Counter(label for guess, label in zip(predicted, truth, strict=True) if guess == label)
    return {name: right[name] / total for name, total in sorted(Counter(truth).items())}


def area_under_roc(scores: Tensor, is_positive: Tensor) -> float | None:
    """How often a positive image scores above another. None unless there are both."""
    positive, others = scores[is_positive], scores[~is_positive].sort().values
    if not (len(positive) and len(others)):
        return None
    below = torch.searchsorted(others, positive) + torch.searchsorted(others, positive, right=True)
    return float(below.double().mean() / (2 * len(others)))


def found_of_each(counts: Tally) -> dict[str, tuple[int, int]]:
    """How many images of each class were given it, and how many there were."""
    totals = Counter[str]()
    for truth, _, count in counts:
        totals[truth] += count
    right = {truth: count for truth, guess, count in counts if truth == guess}
    return {name: (right.get(name, 0), total) for name, total in totals.items()}


def recall_intervals(counts: Tally) -> dict[str, Estimate]:
    """Each class's recall, from a tally of independent images."""
    found = found_of_each(counts)
    return {name: wilson(right / total, total) for name, (right, total) in found.items()}


def top_classes(scores: Tensor, classes: Sequence[str]) -> list[str]:
    return [classes[number] for number in scores.argmax(dim=1).tolist()]


def top5_accuracy(scores: Tensor, classes: Sequence[str], truth: Sequence[str]) -> float:
    """How often the true class is among the five best `scores` [M, classes]. Ties count against."""
    index = {name: number for number, name in enumerate(classes)}
    numbers = torch.tensor([index.get(label, -1) for label in truth])
    own = scores.gather(1, numbers.clamp(min=0)[:, None])
    return float((((scores >= own).sum(dim=1) <= 5) & (numbers >= 0)).double().mean())


def tally(predicted: Sequence[str], truth: Sequence[str]) -> Tally:
    pairs = Counter(zip(truth, predicted, strict=True))
    return [(*pair, count) for pair, count in sorted(pairs.items())]

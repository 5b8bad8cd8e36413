"""What the labelled images alone say about accuracy."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.classify.folds import HELD_OUT_ENOUGH, Fold, Groups, folds
from fewlabel.classify.self_training import SelfTraining
from fewlabel.losses.numerics import unit
from fewlabel.options.values import ClassWeights
from fewlabel.results import Estimate, Measurement, wilson

_FIRM = 0.7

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

    def estimate(self, groups: Groups) -> Estimate:
        """Repeats add no images, and related images count for less the more they err together."""
        accuracy, count = self.accuracy, len(set(self.rows))
        if not groups:
            return wilson(accuracy, count)
        excess: dict[Hashable, float] = defaultdict(float)
        for row, hit in zip(self.rows, self.hits, strict=True):
            excess[groups[row]] += (hit - accuracy) / len(self.rows)
        variance = sum(each**2 for each in excess.values()) * len(excess) / max(len(excess) - 1, 1)
        effective = accuracy * (1 - accuracy) / variance if variance > 1e-12 else 0
        # The interval is never wider than for one image a group, nor narrower than with no groups.
        return wilson(accuracy, round(min(max(effective, len(excess)), count)))

    def answers(self) -> tuple[list[str], list[str]]:
        """The predicted classes, and the true ones."""
        truth = [self.classes[number] for number in self.truth.tolist()]
        return top_classes(self.logits, self.classes), truth

    def contradicted(self, inverse_temperature: float) -> list[tuple[int, str, float]]:
        """The rows that were firmly given another class, with it and its mean probability."""
        rows, places = torch.tensor(self.rows).unique(return_inverse=True)
        chances = (inverse_temperature * self.logits).softmax(dim=1)
        means = chances.new_zeros(len(rows), len(self.classes)).index_add_(0, places, chances)
        confidences, guesses = (means / places.bincount()[:, None]).max(dim=1)
        truth = torch.zeros_like(rows).scatter_(0, places, self.truth)
        return [
            (int(rows[at]), self.classes[guesses[at]], float(confidences[at]))
            for at in confidences.argsort(descending=True).tolist()
            if guesses[at] != truth[at] and confidences[at] >= _FIRM
        ]


def cross_validate(
    features: Tensor,
    labels: Sequence[str],
    *,
    seed: int,
    weights: ClassWeights = None,
    groups: Groups = None,
) -> Estimate | None:
    """The plain classifier's accuracy. With one label a class there is no estimate."""
    splits, self_training = (
        folds(labels, groups, seed=seed),
        SelfTraining(features, labels, weights=weights),
    )
    if not splits:
        return None
    return HeldOut.of(splits, [*map(self_training.logits, splits)], labels).estimate(groups)


def retrieval_map(
    features: Tensor, labels: Sequence[str], groups: Groups = None, *, queries: Tensor | None = None
) -> float | None:
    """Mean average precision of finding each image's classmates, outside its group, by similarity.

    It uses every pair of images, so it ranks encoders with less noise than an accuracy does.
    `queries` are other features of the same images, to search with.
    """
    precisions = _average_precisions(features, labels, groups, queries)
    return float(precisions.mean()) if len(precisions) else None


def is_clearly_better(
    learnt: Tensor, start: Tensor, labels: Sequence[str], groups: Groups = None
) -> bool:
    """Whether these features separate the classes better than those, by a standard error.

    Without that margin, a worse encoder now and then wins by the luck of the labels. Labels too
    few to compare by give learning the benefit.
    """
    after, before = (_average_precisions(each, labels, groups) for each in (learnt, start))
    gains = after - before
    # A pair counts for both of its images, which about doubles the variance.
    return len(gains) < 2 or bool(gains.mean() > (2 * gains.var() / len(gains)).sqrt())


def _average_precisions(
    features: Tensor, labels: Sequence[str], groups: Groups, queries: Tensor | None = None
) -> Tensor:
    def numbered(values: Sequence[Hashable]) -> Tensor:
        index = {value: number for number, value in enumerate(dict.fromkeys(values))}
        return torch.tensor([index[value] for value in values])

    classes, related = numbered(labels), numbered(groups or range(len(labels)))
    rows = (classes.bincount()[classes] > 1).nonzero()[:, 0]
    rows = rows[:: 1 + len(rows) // HELD_OUT_ENOUGH]
    mean, apart = features.mean(dim=0), related[rows, None] != related
    asking = (features if queries is None else queries)[rows]
    similarity = (unit(asking - mean) @ unit(features - mean).T).where(apart, -2.0)
    order = similarity.argsort(dim=1, descending=True, stable=True)  # its own group comes last
    hits = ((classes[rows, None] == classes) & apart).gather(1, order)
    hits = hits[hits.any(dim=1)]
    precision = hits.cumsum(dim=1) / torch.arange(1, len(labels) + 1)
    return (precision * hits).sum(dim=1) / hits.sum(dim=1)


def measure(predicted: Sequence[str], truth: Sequence[str]) -> Measurement:
    """Score predictions. Classes match by name; one that was never labelled counts as missed."""
    right = sum(guess == label for guess, label in zip(predicted, truth, strict=True))
    balanced = statistics.fmean(recall(predicted, truth).values())
    return Measurement(right / len(truth), balanced, len(truth))


def recall(predicted: Sequence[str], truth: Sequence[str]) -> dict[str, float]:
    """The share of each class's images that were given their class."""
    right = Counter(label for guess, label in zip(predicted, truth, strict=True) if guess == label)
    return {name: right[name] / total for name, total in sorted(Counter(truth).items())}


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

"""The final classifier: fitted, calibrated, and judged by its own labels."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from fewlabel.classify.advice import advise, is_like_guessing
from fewlabel.classify.calibration import inverse_temperature
from fewlabel.classify.estimate import HeldOut
from fewlabel.classify.folds import HELD_OUT_ENOUGH, Fold, Groups, folds, thinned
from fewlabel.classify.intervals import Weights, estimate, outside_grids
from fewlabel.data.columns import RANDOM
from fewlabel.models.classifier import Classifier
from fewlabel.results import Advice, ClassScores, CurvePoint, Estimate

CURVE_SHARES, CURVE_FOLDS = (0.25, 0.5), 10


class Learner(Protocol):
    """Fits classifiers on any part of the labels, as `SelfTraining` does."""

    @property
    def labels(self) -> Sequence[str]: ...

    @property
    def features(self) -> Tensor:
        """[N, D]: the labelled images, and then an even sample of the others."""

    def fit(self) -> Classifier: ...

    def votes(self) -> list[float]:
        """The share that the labels give each space."""

    def logits(self, splits: Sequence[Fold], /) -> list[Tensor]:
        """For each fold's held images [M, classes], from its other labels alone."""


@dataclass(frozen=True)
class FittedClassifier:
    """If no label can be held out, there are no estimates and the classifier is not calibrated."""

    classifier: Classifier
    counts: dict[str, int]  # of labels, by class
    unlabelled: int  # images that it learnt from
    random: int  # labels that were drawn at random
    estimate: Estimate | None = None  # for the collection as it is
    balanced_estimate: Estimate | None = None
    recall: dict[str, Estimate] = field(default_factory=dict)  # of the classes that were held out
    # The most doubtful first: rows, with their likelier class and its probability.
    doubts: list[tuple[int, str, float]] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    predicted: list[tuple[int, str]] = field(default_factory=list)  # for each row, when held out
    by_class: ClassScores | None = None  # where an image can have several
    shares: dict[str, float] = field(default_factory=dict)  # of the collection, as predicted

    @property
    def advice(self) -> Advice:
        return advise(
            self.counts,
            self.recall,
            doubts=len(self.doubts),
            sampled=self.random,
            has_unlabelled=self.unlabelled > 0,
            is_guessing=is_like_guessing(self.recall),
        )


def fit_and_estimate(
    learner: Learner,
    groups: Groups = None,
    chosen: Sequence[str] | None = None,  # how each label's image was, as `Labelled.how_chosen`
    *,
    seed: int,
    curve: bool = True,
) -> FittedClassifier:
    """The calibrated classifier, with all that cross-validation says of it."""
    labels, features = learner.labels, learner.features
    known, counts = len(labels), dict(sorted(Counter(labels).items()))
    chosen = chosen or [""] * known
    classifier = learner.fit()
    fitted = FittedClassifier(classifier, counts, len(features) - known, chosen.count(RANDOM))
    if not (splits := folds(labels, groups, seed=seed)):
        return fitted
    logits = learner.logits(splits)
    held = HeldOut.of(splits, logits, labels)
    factor = inverse_temperature(held.logits, held.truth, images=len(set(held.rows)))
    held = replace(held, logits=factor * held.logits)

    classes = torch.tensor([held.classes.index(label) for label in labels])
    sizes = torch.cat([classes, classifier.logits(features[known:]).argmax(dim=1)]).bincount()
    weights = Weights.of(classes, chosen, sizes)
    answers = held.answers(groups, weights.weight[held.rows].float())
    return replace(
        fitted,
        classifier=replace(
            classifier, weight=factor * classifier.weight, held_out=outside_grids(answers, weights)
        ),
        estimate=estimate(answers, weights),
        balanced_estimate=estimate(answers, weights.balanced()),
        recall={
            held.classes[number]: estimate(answers, weights.balanced(only=number))
            for number in held.truth.unique().tolist()
        },
        doubts=held.doubts(),
        predicted=held.predicted(),
        shares=dict(zip(held.classes, (sizes / len(features)).tolist(), strict=True)),
        curve=_learning_curve(learner, splits, logits, seed) if curve else [],
    )


def _learning_curve(
    learner: Learner, splits: Sequence[Fold], logits: Sequence[Tensor], seed: int
) -> list[CurvePoint]:
    """Accuracy on the same held images, from a quarter, a half and all of each fold's labels."""

    def size(splits: Sequence[Fold]) -> int:
        return round(statistics.fmean(len(fold.rest) for fold in splits))

    count = min(CURVE_FOLDS, math.ceil(HELD_OUT_ENOUGH / len(splits[0].held)))
    labels, splits, logits = learner.labels, splits[:count], logits[:count]
    points = {size(splits): HeldOut.of(splits, logits, labels).accuracy}
    for share in CURVE_SHARES:
        fewer = [thinned(fold, labels, share, seed=seed) for fold in splits]
        if size(fewer) not in points:
            points[size(fewer)] = HeldOut.of(fewer, learner.logits(fewer), labels).accuracy
    return [CurvePoint(*point) for point in sorted(points.items())]

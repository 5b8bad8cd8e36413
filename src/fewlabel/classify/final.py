"""The final classifier: fitted, calibrated, and judged by its own labels."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from fewlabel.classify import intervals
from fewlabel.classify.advice import advise, headline
from fewlabel.classify.calibration import inverse_temperature
from fewlabel.classify.copies import with_copies
from fewlabel.classify.estimate import HeldOut
from fewlabel.classify.folds import Fold, Groups, folds, thinned
from fewlabel.data.labels.columns import RANDOM, SUGGESTED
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
    copies: int  # labelled images that were found to repeat another
    estimate: Estimate | None = None  # for the collection as it is
    balanced_estimate: Estimate | None = None
    recall: dict[str, Estimate] = field(default_factory=dict)  # of the classes that were held out
    # The most doubtful first: rows, with their likelier class and its probability.
    doubts: list[tuple[int, str, float]] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    predicted: list[tuple[int, str]] = field(default_factory=list)  # for each row, when held out
    by_class: ClassScores | None = None  # where an image can have several

    @property
    def verdict(self) -> str:
        return headline(self.estimate, self.recall)

    @property
    def advice(self) -> Advice:
        return advise(
            self.counts, self.recall, doubts=len(self.doubts), sampled=self.random, curve=self.curve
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
    unrelated = len(set(groups or range(known)))
    groups = with_copies(groups, features[:known], labels)
    copies = unrelated - len(set(groups or range(known)))
    fitted = FittedClassifier(
        classifier, counts, len(features) - known, chosen.count(RANDOM), copies
    )
    if not (splits := folds(labels, groups, seed=seed)):
        return fitted
    logits = learner.logits(splits)
    held = HeldOut.of(splits, logits, labels)
    factor = inverse_temperature(held.logits, held.truth, images=len(set(held.rows)))
    held = replace(held, logits=factor * held.logits)

    classes = torch.tensor([held.classes.index(label) for label in labels])
    shares = torch.cat([classes, classifier.logits(features[known:]).argmax(dim=1)]).bincount()
    is_random = torch.tensor([how == RANDOM for how in chosen])
    weights = intervals.collection_weights(classes, is_random, shares / len(features))
    answers = held.answers(groups, weights[held.rows])
    is_suggested = torch.tensor([how == SUGGESTED for how in chosen])
    estimate = partial(intervals.estimate, answers, is_suggested=is_suggested)
    return replace(
        fitted,
        classifier=replace(classifier, weight=factor * classifier.weight, held_out=answers),
        estimate=estimate(weights),
        balanced_estimate=estimate(1 / classes.bincount()[classes]),
        recall={held.classes[n]: estimate((classes == n).float()) for n in held.truth.unique()},
        doubts=held.doubts(),
        predicted=list(zip(held.rows, held.named()[0], strict=True)),
        curve=_learning_curve(learner, splits[:CURVE_FOLDS], logits[:CURVE_FOLDS], seed)
        if curve
        else [],
    )


def _learning_curve(
    learner: Learner, splits: Sequence[Fold], logits: Sequence[Tensor], seed: int
) -> list[CurvePoint]:
    """Accuracy on the same held images, from a quarter, a half and all of each fold's labels."""

    def size(splits: Sequence[Fold]) -> int:
        return round(statistics.fmean(len(fold.rest) for fold in splits))

    labels = learner.labels
    points = {size(splits): HeldOut.of(splits, logits, labels).accuracy}
    for share in CURVE_SHARES:
        fewer = [thinned(fold, labels, share, seed=seed) for fold in splits]
        if size(fewer) not in points:
            points[size(fewer)] = HeldOut.of(fewer, learner.logits(fewer), labels).accuracy
    return [CurvePoint(*point) for point in sorted(points.items())]

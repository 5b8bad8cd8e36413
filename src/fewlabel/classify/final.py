"""The final classifier: fitted, calibrated, and with its accuracy estimated from the labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fewlabel.classify.calibration import inverse_temperature, with_novelty_detector
from fewlabel.classify.estimate import HeldOut, Tally, is_clearly_better, recall, tally
from fewlabel.classify.folds import Fold, Groups, folds, thinned
from fewlabel.classify.self_training import SelfTraining
from fewlabel.models.bundle import Classifier
from fewlabel.results import CurvePoint, Estimate

_CURVE_SHARES, _CURVE_FOLDS = (0.25, 0.5), 10


@dataclass(frozen=True)
class FittedClassifier:
    classifier: Classifier
    estimate: Estimate | None
    recall: dict[str, float] | None
    curve: list[CurvePoint]
    held_out: Tally
    contradicted: list[tuple[int, str, float]]  # rows, with their likelier class and its chance
    unlabelled: int  # images that it learnt from


def fit_and_estimate(
    kept: SelfTraining,
    start: SelfTraining,
    learnt: SelfTraining | None,
    groups: Groups,
    *,
    seed: int,
    curve: bool = True,
) -> FittedClassifier:
    """The calibrated classifier on `kept`, and its cross-validated accuracy.

    `kept` is `start` or `learnt`. Each fold makes that choice again, without its held-out labels.
    """
    labels = kept.labels
    classifier = with_novelty_detector(kept.fit(), kept.features)
    splits = folds(labels, groups, seed=seed)
    if not splits:
        return FittedClassifier(classifier, None, None, [], [], [], kept.unlabelled)
    own = [kept.logits(fold) for fold in splits]

    def chosen_afresh(fold: Fold, logits: Tensor) -> Tensor:
        if learnt is None:
            return logits
        rest = [labels[row] for row in fold.rest], groups and [groups[row] for row in fold.rest]
        helped = is_clearly_better(learnt.features[fold.rest], start.features[fold.rest], *rest)
        winner = learnt if helped else start
        return logits if winner is kept else winner.logits(fold)

    honest = HeldOut.of(splits, [*map(chosen_afresh, splits, own)], labels)
    held = HeldOut.of(splits, own, labels)
    factor = inverse_temperature(held.logits, held.truth, images=len(set(held.rows)))
    return FittedClassifier(
        replace(classifier, weight=factor * classifier.weight),
        honest.estimate(groups),
        recall(*honest.answers()),
        _learning_curve(kept, splits[:_CURVE_FOLDS], own[:_CURVE_FOLDS], seed) if curve else [],
        tally(*honest.answers()),
        held.contradicted(factor),
        kept.unlabelled,
    )


def _learning_curve(
    self_training: SelfTraining, splits: Sequence[Fold], logits: Sequence[Tensor], seed: int
) -> list[CurvePoint]:
    """Accuracy on the same held images, from a quarter, a half and all of each fold's labels."""

    def size(splits: Sequence[Fold]) -> int:
        return round(float(torch.tensor([float(len(fold.rest)) for fold in splits]).mean()))

    labels = self_training.labels
    points = {size(splits): HeldOut.of(splits, logits, labels).accuracy}
    for share in _CURVE_SHARES:
        fewer = [thinned(fold, labels, share, seed=seed) for fold in splits]
        if size(fewer) not in points:
            points[size(fewer)] = HeldOut.of(
                fewer, [*map(self_training.logits, fewer)], labels
            ).accuracy
    return [CurvePoint(*point) for point in sorted(points.items())]

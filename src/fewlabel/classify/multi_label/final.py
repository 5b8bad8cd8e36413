"""The final classifier of several classes an image: calibrated, and judged by its own labels."""

import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fewlabel.classify.final import CURVE_FOLDS, CURVE_SHARES, FittedClassifier, Learner
from fewlabel.classify.folds import FOLDS, HELD_OUT_ENOUGH, Fold, Groups
from fewlabel.classify.intervals import HELD_OUT_WORTH, Weights
from fewlabel.classify.multi_label.scores import Outcomes
from fewlabel.classify.multi_label.thresholds import best_thresholds, platt_scaling
from fewlabel.classify.retrieval import memberships, numbered
from fewlabel.data.columns import RANDOM
from fewlabel.data.label_syntax import SEVERAL_CLASSES
from fewlabel.models.classifier import Answers, MultiLabelClassifier
from fewlabel.results import CurvePoint

# What a held-out answer is worth to an F1 over all the classes. Labels that lie in a few clumps
# predict each other well and other images badly, so the estimate errs most when the model does.
_OVERALL_WORTH = 0.3
_UNCHECKED_WORTH = 5  # labels, that images confirmed together are worth to all the others
_DOUBTFUL = 0.02  # the most that the held-out answer gives to what the label says of a class


def folds(labels: Sequence[str], groups: Groups, *, seed: int) -> list[Fold]:
    """Five folds of whole groups, repeated up to five times. Rare classes are dealt out first.

    Every image is held out, so a class's only image counts as missed, as unseen classes would be.
    """
    has = memberships([*map(SEVERAL_CLASSES.classes_in, labels)])
    counts, members = has.sum(dim=0).tolist(), defaultdict(list)
    for row in range(len(labels)):
        members[groups[row] if groups else row].append(row)
    spans = torch.stack([has[rows].any(dim=0) for rows in members.values()]).sum(dim=0)
    if not (spans > 1).any():
        return []

    def rarest(rows: list[int]) -> list[tuple[int, int]]:
        return sorted((counts[at], at) for at in has[rows].any(dim=0).nonzero()[:, 0].tolist())[:1]

    keyed = [(rarest(rows), rows) for rows in members.values()]
    generator, splits = random.Random(seed), []
    for _ in range(min(5, max(1, HELD_OUT_ENOUGH // len(labels)))):
        generator.shuffle(keyed)
        dealt = sorted(keyed, key=lambda each: each[0])
        for number in range(min(FOLDS, len(dealt))):
            held = [row for _, rows in dealt[number::FOLDS] for row in rows]
            splits.append(Fold(sorted(set(range(len(labels))) - set(held)), held))
    return splits


def fit_and_estimate(
    learner: Learner,
    groups: Groups = None,
    chosen: Sequence[str] | None = None,  # how each label's image was, as `Labelled.how_chosen`
    *,
    seed: int,
    curve: bool = True,
) -> FittedClassifier:
    """The calibrated classifier with its thresholds, and all that cross-validation says of it."""
    labels, features, classifier = learner.labels, learner.features, learner.fit()
    known, classes, chosen = len(labels), classifier.classes, chosen or [""] * len(labels)
    truth = memberships([*map(SEVERAL_CLASSES.classes_in, labels)])
    assert isinstance(classifier, MultiLabelClassifier)
    fitted = FittedClassifier(
        classifier,
        dict(zip(classes, truth.sum(dim=0).tolist(), strict=True)),
        len(features) - known,
        chosen.count(RANDOM),
    )
    if not (splits := folds(labels, groups, seed=seed)):
        return fitted
    by_fold = learner.logits(splits)
    logits = _mean_by_row(splits, by_fold)
    slope, offset = platt_scaling(logits, truth)
    probabilities = (slope * logits + offset).sigmoid()
    classifier = replace(
        classifier, weight=slope[:, None] * classifier.weight, bias=slope * classifier.bias + offset
    )
    collection = torch.cat([probabilities, classifier.probabilities(features[known:])])
    classifier = replace(classifier, thresholds=best_thresholds(collection))
    given = probabilities >= classifier.thresholds
    weights = Weights.of(
        torch.zeros(known, dtype=torch.int64), chosen, torch.tensor([len(features)])
    )
    weight, unchecked = weights.weight[:known], float(weights.weight[known])
    bias = weights.bias + unchecked**2 / _UNCHECKED_WORTH
    outcomes = Outcomes(classes, probabilities, given, truth, groups, HELD_OUT_WORTH, bias, weight)
    measured = (truth & logits.isfinite()).any(dim=0)
    scores, overall = outcomes.by_class(measured), replace(outcomes, worth=_OVERALL_WORTH)
    predicted, confidence = classifier.answers(probabilities)

    def point(splits: Sequence[Fold], logits: Sequence[Tensor]) -> CurvePoint:
        chances = (slope * torch.cat([*logits]) + offset).sigmoid()
        own = truth[[row for fold in splits for row in fold.held]]
        score = Outcomes(classes, chances, chances >= classifier.thresholds, own).f1().accuracy
        return CurvePoint(round(statistics.fmean(len(fold.rest) for fold in splits)), score)

    answers = _answers(predicted, labels, confidence, groups)
    answers = replace(answers, probabilities=probabilities, present=truth)
    points = [point(splits[:CURVE_FOLDS], by_fold[:CURVE_FOLDS])] if curve else []
    for share in CURVE_SHARES if curve else ():
        fewer = [_thinned(fold, share, seed) for fold in splits[:CURVE_FOLDS]]
        points.append(point(fewer, learner.logits(fewer)))
    return replace(
        fitted,
        classifier=replace(classifier, held_out=answers),
        estimate=overall.f1(),
        balanced_estimate=overall.mean_f1(measured),
        recall=scores.recall,
        by_class=scores,
        doubts=_doubts(outcomes, logits.isfinite()),
        predicted=list(enumerate(predicted)),
        curve=[each for _, each in sorted({p.labels: p for p in reversed(points)}.items())],
    )


def _mean_by_row(splits: Sequence[Fold], logits: Sequence[Tensor]) -> Tensor:
    """[L, C], over the folds that held each image out and had a label of the class."""
    rows, every = torch.tensor([row for fold in splits for row in fold.held]), torch.cat([*logits])
    zeros, known = torch.zeros(int(rows.max()) + 1, every.shape[1]), every.isfinite()
    counts = zeros.index_add(0, rows, known.float())
    return (zeros.index_add(0, rows, every.where(known, 0)) / counts).where(counts > 0, -torch.inf)


def _thinned(fold: Fold, share: float, seed: int) -> Fold:
    generator = random.Random(f"{seed} {fold.held[0]}")
    kept = generator.sample(fold.rest, max(1, round(share * len(fold.rest))))
    return Fold(sorted(kept), fold.held)


def _answers(
    predicted: Sequence[str], labels: Sequence[str], confidence: Tensor, groups: Groups
) -> Answers:
    """Whole labels are numbered here, so an answer is right only if all of it is."""
    rows, (answers, truth) = torch.arange(len(labels)), numbered([*predicted, *labels]).chunk(2)
    weight, group = torch.full((len(rows),), 1 / len(rows)), numbered(groups or range(len(rows)))
    return Answers(confidence, answers.clone(), truth.clone(), weight, rows, group)


def _doubts(outcomes: Outcomes, known: Tensor) -> list[tuple[int, str, float]]:
    """Rows that the others contradict on some class, each with the label that mends it."""
    truth = outcomes.truth
    against = (outcomes.probabilities - truth.float()).abs() * known
    is_doubtful, worst = against > 1 - _DOUBTFUL, against.amax(dim=1)

    def mended(row: int) -> str:
        columns = (truth[row] ^ is_doubtful[row]).nonzero()[:, 0].tolist()
        return SEVERAL_CLASSES.label_of(outcomes.classes[at] for at in columns)

    rows = worst.argsort(descending=True, stable=True).tolist()
    return [(row, mended(row), float(worst[row])) for row in rows if is_doubtful[row].any()]

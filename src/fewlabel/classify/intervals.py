"""Rates with 95% intervals, from held-out answers that are weighted, repeated and related."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewlabel.models.classifier import Answers
from fewlabel.results import Estimate, wilson


def weighted_rate(hits: Tensor, weight: Tensor, row: Tensor, group: Tensor) -> tuple[float, float]:
    """The weighted mean of `hits` [M], and how many independent images would tell as much.

    That is Kish's count of the images, lowered as far as the images of a group err together, but
    never below Kish's count of the groups. Repeated answers for one `row` add nothing.
    """
    weight = weight.double() / weight.double().sum()
    rate = min(1.0, float(weight @ hits.double()))
    images, groups = (1 / float(each.bincount(weight).square().sum()) for each in (row, group))
    excess, count = group.bincount(weight * (hits.double() - rate)), len(group.unique())
    variance = float(excess.square().sum()) * count / max(count - 1, 1)
    effective = rate * (1 - rate) / variance if variance > 1e-12 else 0
    return rate, min(max(effective, groups), images)


def accuracy(answers: Answers, weight: Tensor | None = None) -> Estimate:
    """With the answers' own weights, unless others [M] are given."""
    weight = answers.weight if weight is None else weight
    hits, used = answers.predicted == answers.truth, weight > 0
    return wilson(*weighted_rate(hits[used], weight[used], answers.row[used], answers.group[used]))


def recalls(answers: Answers, classes: Sequence[str]) -> dict[str, Estimate]:
    """Of each class that was held out."""
    numbers = answers.truth.unique().tolist()
    return {classes[n]: accuracy(answers, (answers.truth == n).double()) for n in numbers}


def balanced_accuracy(answers: Answers) -> Estimate:
    return accuracy(answers, 1 / answers.truth.bincount()[answers.truth])


def collection_weights(truth: Tensor, is_random: Tensor, shares: Tensor) -> Tensor:
    """The share of the collection that each answer [M] stands for.

    Random labels stand for it as they are. The others are weighted to the classes' `shares`.
    """
    counts = truth[~is_random].bincount(minlength=len(shares)).clamp(min=1)
    others = (shares / counts)[truth] * ~is_random
    others = others * others.sum() / others.square().sum().clamp(min=1e-12)  # to Kish's count
    weight = torch.where(is_random, 1.0, others)
    return weight / weight.sum()

"""Rates with 95% intervals, from held-out answers that are weighted, repeated and related."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.models.classifier import Answers
from fewlabel.results import Estimate, wilson

# Held-out answers share their training labels, and the final model is not quite any fold's. So
# each tells this much as an answer on a new image would.
HELD_OUT_WORTH = 0.7
MOST_SUGGESTED = 120  # random labels, that any number of picked ones are worth: they are biased
_UNHELD_RATIOS = (
    0.4,
    0.65,
    1.0,
)  # a class with one label does so well beside the rest: low to high


def weighted_rate(hits: Tensor, weight: Tensor, row: Tensor, group: Tensor) -> tuple[float, float]:
    """The weighted mean of `hits` [M], and how many independent images would tell as much.

    That is Kish's count of the images, lowered as far as the images of a group err together, but
    never below Kish's count of the groups. Repeated answers for one `row` add nothing.
    """
    weight = weight.double() / weight.double().sum()
    rate = float(weight[hits].sum() / weight.sum())
    images, groups = (1 / float(each.bincount(weight).square().sum()) for each in (row, group))
    excess, count = group.bincount(weight * (hits.double() - rate)), len(group.unique())
    variance = float(excess.square().sum()) * count / max(count - 1, 1)
    effective = rate * (1 - rate) / variance if variance > 1e-12 else 0
    return rate, min(max(effective, groups), images)


def estimate(answers: Answers, weights: Tensor, is_suggested: Tensor) -> Estimate:
    """The accuracy on the images that the labels stand for, each with its part of `weights` [L].

    A label that was never held out, as a class's only one is not, leaves its part in doubt.
    """
    weights, repeats = weights / weights.sum(), answers.row.bincount(minlength=len(weights))
    weight = (weights / repeats.clamp(min=1))[answers.row]
    hits, used = answers.predicted == answers.truth, weight > 0
    rate, count = weighted_rate(hits[used], weight[used], answers.row[used], answers.group[used])
    unheld = weights[repeats == 0]
    known = 1 - float(unheld.sum())
    variance = (known**2 / count + float(unheld.square().sum())) / HELD_OUT_WORTH
    variance += float(weights[is_suggested].sum()) ** 2 / MOST_SUGGESTED
    low, middle, high = (
        wilson(rate * (known + (1 - known) * ratio), 1 / variance) for ratio in _UNHELD_RATIOS
    )
    return Estimate(middle.accuracy, low.low, high.high)


def collection_weights(classes: Tensor, is_random: Tensor, shares: Tensor) -> Tensor:
    """The part of the collection that each label stands for, from the labels' `classes` [L].

    Random labels stand for it as they are. The others are weighted to the classes' `shares`.
    """
    counts = classes[~is_random].bincount(minlength=len(shares)).clamp(min=1)
    others = F.normalize((shares / counts)[classes] * ~is_random, p=1, dim=0)
    worth = 1 / (others.square().sum() + 1 / MOST_SUGGESTED)  # in random labels
    return F.normalize(torch.where(is_random, 1.0, worth * others), p=1, dim=0)

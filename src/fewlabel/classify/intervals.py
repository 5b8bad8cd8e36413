"""Rates with 95% intervals, from held-out answers that are weighted, repeated and related.

The constants were chosen with benchmarks/trust.py. L labels, M answers, C classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.data.columns import CONFIRMED_TOGETHER, RANDOM, SUGGESTED
from fewlabel.models.classifier import Answers
from fewlabel.results import Estimate, wilson

# Held-out answers share their training labels, and the final model is not quite any fold's. So
# each tells this much as an answer on a new image would.
HELD_OUT_WORTH = 0.7
# Labels that were not drawn at random are biased, so any number of them is worth only this many
# random ones: in an interval, and when they are weighed against random labels.
_MOST_PICKED, _MOST_BESIDE_RANDOM = 120, 50
_MOST_CONFIRMED = 5  # the same for one class's labels from grids, whose bias is that class's own
# Suggested images are hard, so their errors are discounted. This is the discount for a nearly
# perfect model. A poor one errs on any image, so it falls with the square of the accuracy.
_SUGGESTED_DISCOUNT = 0.4
_CONFIRMED_IMAGES = 1.5  # that a label from a grid stands for: its own, and a little around it
_UNCHECKED_RATIOS = (0.6, 0.75, 1.0)  # how well an unchecked part does beside the rest: low to high


@dataclass(frozen=True)
class Weights:
    """The part of a collection that each label stands for.

    After the labels come C further rows, one for the part of each class that no label stands for.
    """

    weight: Tensor  # [L + C]
    classes: Tensor  # [L + C]
    is_suggested: Tensor  # [L + C]
    is_confirmed: Tensor  # [L + C]
    is_unseen: Tensor  # [L + C] whether it stands for classes that no label has
    unlabelled: float  # the share of the images; at 0 it does not matter how labels were chosen

    @classmethod
    def of(cls, classes: Tensor, chosen: Sequence[str], sizes: Tensor) -> "Weights":
        """From the labels' `classes` [L], and the collection's number of images of each [C].

        Random labels stand for the collection as it is. Those that were confirmed together are
        the easy ones, and stand for little but themselves. Others share the rest of a class.
        """
        C, unlabelled = len(sizes), 1 - len(classes) / float(sizes.sum())
        is_random, is_suggested, is_confirmed = (
            torch.tensor([how == way for how in chosen] + [False] * C)
            for way in (RANDOM, SUGGESTED, CONFIRMED_TOGETHER)
        )
        is_single = F.pad(~is_random[:-C] & ~is_confirmed[:-C], (0, C))
        is_alone = F.pad(classes.bincount()[classes] == 1, (0, C))
        classes = torch.cat([classes, torch.arange(C)])
        singles, confirmed = (
            classes[own].bincount(minlength=C) for own in (is_single, is_confirmed)
        )
        each = (sizes / (singles + confirmed).clamp(min=1)).clamp(max=_CONFIRMED_IMAGES)
        rest = (sizes - confirmed * each).clamp(min=0)
        others = is_confirmed * each[classes] + is_single * (rest / singles.clamp(min=1))[classes]
        others[-C:] = rest * (singles == 0) * (confirmed > 0)
        others = F.normalize(others.double(), p=1, dim=0)
        worth = 1 / (others.square().sum() + unlabelled / _MOST_BESIDE_RANDOM + 1e-12)
        weight = F.normalize(torch.where(is_random, 1.0, worth * others), p=1, dim=0)
        # As Good and Turing found, classes that a sample has once tell the share of those it lacks.
        return cls(weight, classes, is_suggested, is_confirmed, is_random & is_alone, unlabelled)

    def balanced(self, only: int | None = None) -> "Weights":
        """The weights if the labelled classes were equally common, or there were `only` one."""
        weight = self.weight / self.classes.bincount(self.weight)[self.classes]
        weight = weight if only is None else weight * (self.classes == only)
        none = torch.zeros_like(self.is_unseen)
        return replace(self, weight=weight / weight.sum(), is_unseen=none)

    @property
    def bias(self) -> float:
        """What picking labels adds to a rate's variance, in units of 1 / images."""
        picked = float(self.weight[self.is_suggested | self.is_confirmed].sum())
        confirmed = float(self.classes.bincount(self.weight * self.is_confirmed).square().sum())
        return self.unlabelled * (picked**2 / _MOST_PICKED + confirmed / _MOST_CONFIRMED)


def outside_grids(answers: Answers, weights: Weights) -> Answers:
    """The answers that can vouch for an error rate on new images.

    An image from a grid has labelled neighbours, so it is right more often than a new one that is
    as confident. If there are no others, they all count as one group, which vouches for nothing.
    """
    if not (kept := ~weights.is_confirmed[answers.row]).any():
        return replace(answers, group=torch.zeros_like(answers.group))
    columns = {name: own[kept] for name, own in vars(answers).items() if own is not None}
    rest = Answers(**columns)
    return replace(rest, weight=rest.weight / rest.weight.sum())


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


def estimate(answers: Answers, weights: Weights) -> Estimate:
    """The accuracy on the images that the labels stand for.

    A label that was never held out, as a class's only one is not, leaves its part in doubt.
    """
    repeats = answers.row.bincount(minlength=len(weights.weight))
    weight = (weights.weight / repeats.clamp(min=1))[answers.row]
    hits, used = answers.predicted == answers.truth, weight > 0
    rate, count = weighted_rate(hits[used], weight[used], answers.row[used], answers.group[used])
    discount = _SUGGESTED_DISCOUNT * rate**2 * weights.unlabelled
    eased = 1 - discount * weights.is_suggested[answers.row]
    right, wrong = float(weight[hits].sum()), float((eased * weight)[~hits].sum())
    checked = float(weight.sum())
    unchecked = float(weights.weight[(repeats == 0) & ~weights.is_unseen].sum())
    variance = checked**2 / count + float(weights.weight[repeats == 0].square().sum())
    count = 1 / (variance / HELD_OUT_WORTH + weights.bias)
    low, middle, high = (
        wilson(min(1.0, right / (right + wrong) * (checked + unchecked * ratio)), count)
        for ratio in _UNCHECKED_RATIOS
    )
    return Estimate(round(middle.accuracy, 12), low.low, high.high)

"""Answering only where the error should stay under a given rate."""

import math

import torch
from scipy.stats import beta
from torch import Tensor

from fewlabel.classify.intervals import HELD_OUT_WORTH, weighted_rate
from fewlabel.models.classifier import Answers

_SURENESS = 0.9  # that the error is under its bound
_THRESHOLDS = 20  # that are tried; the more, the likelier that one passes by luck


def error_bounds(answers: Answers) -> dict[float, float]:
    """By least confidence, Clopper and Pearson's upper bound on the error of the answers given."""
    ordered, bounds = answers.confidence.sort().values, {}
    for least in (0.0, *ordered[:: math.ceil(len(ordered) / _THRESHOLDS)][1:].tolist()):
        kept = (answers.confidence >= least) & (answers.weight > 0)
        if kept.any():
            wrong = answers.predicted != answers.truth
            parts = (each[kept] for each in (wrong, answers.weight, answers.row, answers.group))
            rate, count = weighted_rate(*parts)
            # Some threshold will look good by luck, so the model's own doubts count too.
            weight = answers.weight[kept]
            rate = max(rate, float(weight @ (1 - answers.confidence[kept]) / weight.sum()))
            count *= HELD_OUT_WORTH
            bounds[least] = float(beta.ppf(_SURENESS, rate * count + 1, (1 - rate) * count + 1e-9))
    return bounds


def least_confidence(answers: Answers, max_error: float) -> float | None:
    """The lowest threshold that keeps to `max_error`, or None if the labels vouch for none."""
    bounds = error_bounds(answers)
    return min((least for least in bounds if bounds[least] <= max_error), default=None)


def labels_needed(max_error: float) -> int:
    """How many held-out answers must be right, with none wrong, to vouch for `max_error`."""
    return math.ceil(math.log(1 - _SURENESS) / math.log(1 - max_error) / HELD_OUT_WORTH)


def most_doubtful_first(confidences: Tensor, withheld: Tensor) -> list[int]:
    """The `withheld` rows, the least confident first."""
    order = torch.argsort(confidences, stable=True)
    return order[withheld[order]].tolist()

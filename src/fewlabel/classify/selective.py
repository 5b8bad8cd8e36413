"""Answering only where the error should stay under a given rate."""

import math

import scipy  # which imports its parts only as they are used
import torch
from torch import Tensor

from fewlabel.classify.intervals import HELD_OUT_WORTH, weighted_rate
from fewlabel.models.classifier import Answers

SURENESS = 0.9  # that an error rate is under its bound
_THRESHOLDS = 20  # that are tried; the more, the likelier that one passes by luck


def error_bounds(answers: Answers) -> dict[float, float]:
    """By least confidence, Clopper and Pearson's upper bound on the error of the answers given."""
    wrong, doubts = answers.predicted != answers.truth, 1 - answers.confidence
    # Some threshold will look good by luck. So the errors are also spread over the answers as the
    # model's own doubts are, and the higher of the two rates counts.
    scale = answers.weight @ wrong.float() / (answers.weight @ doubts).clamp(min=1e-9)
    ordered, bounds = answers.confidence.sort().values, {}
    for least in (0.0, *ordered[:: math.ceil(len(ordered) / _THRESHOLDS)][1:].tolist()):
        kept = answers.confidence >= least
        weight = answers.weight[kept]
        rate, count = weighted_rate(wrong[kept], weight, answers.row[kept], answers.group[kept])
        rate = max(rate, float(scale.clamp(max=1) * weight @ doubts[kept] / weight.sum()))
        count *= HELD_OUT_WORTH
        bounds[least] = float(
            scipy.special.betaincinv(rate * count + 1, (1 - rate) * count + 1e-9, SURENESS)
        )
    return bounds


def least_confidence(answers: Answers, max_error: float) -> float | None:
    """The lowest threshold that keeps to `max_error`, or None if the labels vouch for none."""
    bounds = error_bounds(answers)
    return min((least for least in bounds if bounds[least] <= max_error), default=None)


def labels_needed(max_error: float) -> int:
    """How many held-out answers must be right, with none wrong, to vouch for `max_error`."""
    return math.ceil(math.log(1 - SURENESS) / math.log(1 - max_error) / HELD_OUT_WORTH)


def most_doubtful_first(confidences: Tensor, withheld: Tensor) -> list[int]:
    """The `withheld` rows, the least confident first."""
    order = torch.argsort(confidences, stable=True)
    return order[withheld[order]].tolist()

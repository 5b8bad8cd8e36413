"""Answering one class wherever that is needed to miss at most a given share of it."""

import math

import scipy  # which imports its parts only as they are used
import torch

from fewlabel.classify.selective import SURENESS
from fewlabel.errors import InputError, counted, some_of
from fewlabel.models.classifier import Classifier, MissBound


def bound_misses(classifier: Classifier, name: str, max_miss: float) -> Classifier:
    """The threshold is a low one of the probabilities that the class's labels got when held out."""
    held = classifier.held_out
    if name not in classifier.classes:
        known = some_of(classifier.classes)
        raise InputError(f"--max-miss names {name!r}, which is no class. Use one of {known}.")
    if held is None or held.probabilities is None:
        raise InputError(
            "--max-miss needs a record of the model's answers for its labels, and this model has "
            "none: it is distilled, from an earlier release, or had no label to hold out. Fit it "
            "again, with at least two labels of each class."
        )
    number = classifier.classes.index(name)
    is_own = held.truth == number if held.present is None else held.present[:, number]
    chances = held.probabilities[:, number]
    # Related images, and the several answers for one image, count as one together.
    _, groups, sizes = held.group[is_own].unique(return_inverse=True, return_counts=True)
    if not (rank := _affordable_rank(len(sizes), max_miss)):
        raise InputError(_too_few(name, len(sizes), max_miss))
    ordered, order = chances[is_own].sort()
    counts = (1 / sizes.double())[groups[order]].cumsum(dim=0)
    threshold = float(ordered[int((counts <= rank - 1 + 1e-9).sum())])
    labels = classifier.bounded(MissBound(number, threshold, 0.0)).answers(
        held.probabilities[~is_own]
    )[0]
    flagged = sum(name in classifier.syntax.classes_in(label) for label in labels)
    return classifier.bounded(MissBound(number, threshold, flagged / max(len(labels), 1)))


def describe_bound(classifier: Classifier, max_miss: float) -> str:
    assert classifier.miss_bound
    name, bound = classifier.classes[classifier.miss_bound.number], classifier.miss_bound
    return (
        f"To miss at most {100 * max_miss:g}% of {name!r}, the model answers it from a probability "
        f"of {bound.threshold:.2g}. That gave false alarms for {bound.false_alarms:.0%} of the "
        "other labelled images."
    )


def _affordable_rank(count: int, max_miss: float) -> int:
    """The highest rank among so many whose score leaves at most `max_miss` of new ones below it."""
    ranks = torch.arange(1, count + 1).numpy()
    return int((scipy.special.betaincinv(ranks, count - ranks + 1, SURENESS) <= max_miss).sum())


def _too_few(name: str, count: int, max_miss: float) -> str:
    needed = math.ceil(math.log(1 - SURENESS) / math.log(1 - max_miss))
    lowest = math.ceil(100 * (1 - (1 - SURENESS) ** (1 / count))) / 100 if count else 1
    other = f", or use --max-miss {name}={lowest:g}" if lowest < 1 else ""
    return (
        f"The model has {counted(count, 'unrelated label')} of {name!r} to judge by, and it takes "
        f"{needed:,} to promise that at most {100 * max_miss:g}% are missed. Label more of that "
        f"class and fit again{other}."
    )

"""Which classes are taken for which: as a ranking, and as a matrix."""

from collections import Counter
from dataclasses import dataclass

from fewlabel.classify.estimate import Tally

_MOST_IN_MATRIX = 50


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    share: float  # of the images of `label`


@dataclass(frozen=True)
class Matrix:
    classes: list[str]
    shares: list[list[float | None]]  # of each true class; None if it was never scored
    left_out: int  # classes


def ranked_confusions(counts: Tally) -> list[Confusion]:
    """Every kind of mistake, the one that takes most of its class first."""
    totals = _totals(counts)
    wrong = [Confusion(label, other, n / totals[label]) for label, other, n in counts]
    wrong = [each for each in wrong if each.label != each.predicted]
    return sorted(wrong, key=lambda each: (-each.share, each.label, each.predicted))


def commonest(ranked: list[Confusion], count: int) -> list[Confusion]:
    """The first `count`, and any that tie with the last of those."""
    return [each for each in ranked if each.share >= ranked[:count][-1].share]


def confusion_matrix(counts: Tally) -> Matrix | None:
    """Of very many classes, those with the most errors between them."""
    totals, errors = _totals(counts), Counter[str]()
    for label, predicted, count in counts:
        for name in (label, predicted):
            errors[name] += count * (label != predicted)
    classes = sorted(name for name, _ in errors.most_common(_MOST_IN_MATRIX))
    cells = {(label, predicted): count / totals[label] for label, predicted, count in counts}
    shares = [[cells.get((t, p), 0.0) if totals[t] else None for p in classes] for t in classes]
    return Matrix(classes, shares, len(errors) - len(classes)) if classes else None


def _totals(counts: Tally) -> Counter[str]:
    totals = Counter[str]()
    for label, _, count in counts:
        totals[label] += count
    return totals

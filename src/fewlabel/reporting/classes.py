"""The report's sections on each class: its scores, its mistakes, and the confusion matrix."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from fewlabel.classify.estimate import Tally, found_of_each
from fewlabel.data.label_syntax import NO_CLASS, LabelSyntax
from fewlabel.reporting.gallery import Gallery, Picture
from fewlabel.results import Estimate, FitResult
from fewlabel.storage.evidence import Answer

_MOST_MISTAKES, _MOST_IN_MATRIX = 12, 20


@dataclass(frozen=True)
class Confusion:
    """Where an image can have several classes, one of the two here is `NO_CLASS`."""

    label: str
    predicted: str
    count: int
    total: int  # the images of the class


@dataclass(frozen=True)
class ClassRow:
    name: str
    labels: int
    recall: Estimate | None
    found: int  # the right answers, of this class
    total: int  # the images that have it
    given: int  # the images that were given it
    taken_for: Confusion | None  # its commonest mistake


@dataclass(frozen=True)
class Mistake:
    confusion: Confusion
    pictures: list[Picture]
    comparison: Picture | None  # an image that really is of the predicted class


@dataclass(frozen=True)
class Matrix:
    classes: list[str]
    counts: list[list[int]]  # a row for each true class
    left_out: int  # classes


def ranked_confusions(counts: Tally, syntax: LabelSyntax) -> list[Confusion]:
    """Every kind of mistake, the one that costs its class most first."""
    totals = {name: total for name, (_, total) in found_of_each(counts).items()}
    wrong = [
        Confusion(label, other, count, totals.get(label if syntax.classes_in(label) else other, 0))
        for label, other, count in counts
        if label != other
    ]
    # Two images are added, so that one mistake in a class of one does not come first.
    return sorted(wrong, key=lambda each: -each.count / (each.total + 2))


def class_rows(result: FitResult, counts: Tally, ranked: Sequence[Confusion]) -> list[ClassRow]:
    """The weakest first, and those that were not measured last."""
    recall = result.recall_intervals or result.estimated_recall_intervals
    found, given = found_of_each(counts), Counter[str]()
    for _, answer, count in counts:
        given[answer] += count
    taken_for = {each.label: each for each in reversed(ranked)}
    rows = [
        ClassRow(
            name,
            result.counts.get(name, 0),
            recall.get(name),
            *found.get(name, (0, 0)),
            given[name],
            taken_for.get(name),
        )
        for name in sorted({*result.counts, *recall})
    ]
    return sorted(rows, key=lambda row: row.recall.accuracy if row.recall else 2)


def pictured_mistakes(
    ranked: Sequence[Confusion], answers: Sequence[Answer], gallery: Gallery | None
) -> list[Mistake]:
    paths = defaultdict[tuple[str, str], list[str]](list)
    for answer in answers:
        paths[answer.label, answer.predicted].append(answer.path)
    shown = [each for each in ranked if paths[each.label, each.predicted]][:_MOST_MISTAKES]
    wrong = [paths[each.label, each.predicted] for each in shown]
    # An image of each class: one that got the right answer, if any did.
    true = {each.label: each.path for each in sorted(answers, key=lambda each: each.is_right)}
    others = [true.get(each.predicted, "") if each.predicted != NO_CLASS else "" for each in shown]
    # In turns, so that each confusion has a picture if the time runs out.
    names = filter(None, chain(*zip_longest(*wrong), others))
    found = gallery.pictures(names, max(0.25, gallery.seconds / 4)) if gallery else {}
    return [
        Mistake(confusion, [found.get(name, Picture("", name)) for name in own], found.get(other))
        for confusion, own, other in zip(shown, wrong, others, strict=True)
    ]


def confusion_matrix(counts: Tally) -> Matrix | None:
    """Of many classes, it has those with the most errors between them."""
    errors = Counter[str]()
    for label, predicted, count in counts:
        for name in (label, predicted):
            errors[name] += count * (label != predicted)
    classes = sorted(name for name, _ in errors.most_common(_MOST_IN_MATRIX))
    cells = {(label, predicted): count for label, predicted, count in counts}
    rows = [[cells.get((label, other), 0) for other in classes] for label in classes]
    return Matrix(classes, rows, len(errors) - len(classes)) if errors.total() else None

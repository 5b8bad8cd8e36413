"""The report's sections on classes, where an image can have several."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from fewlabel.classify.estimate import Tally
from fewlabel.data.labels.syntax import NO_CLASS
from fewlabel.reporting.confusions import Confusion
from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.pictures import Picture
from fewlabel.results import ClassScores, Estimate, FitResult
from fewlabel.storage.evidence import Answer

_WEAKEST = 6


@dataclass(frozen=True)
class ClassRow:
    name: str
    labels: int
    threshold: float | None  # None for a class that only the test has
    recall: Estimate | None
    precision: Estimate | None
    average_precision: float | None


@dataclass(frozen=True)
class Errors:
    """A class's misses, or else the images that it was wrongly given to."""

    name: str
    missed: bool
    count: int
    pictures: list[Picture]


def class_sections(
    result: FitResult, counts: Tally, answers: Sequence[Answer], gallery: Gallery | None
) -> dict[str, Any]:
    details = result.multi_label
    assert details
    scores = details.test or details.estimate
    rows = _class_rows(result.counts, details.thresholds, scores)
    return {
        "sections": ("classes_multi_label", "errors"),
        "classes": rows,
        "mean_average_precision": scores and scores.mean_average_precision,
        "errors": _errors([row.name for row in rows[:_WEAKEST]], counts, answers, gallery),
        # A missed class has no answer for a heat map to explain.
        "ranked": [
            Confusion(label, name, 0.0)
            for label, name, _ in sorted(counts, key=lambda each: -each[2])
            if label == NO_CLASS
        ],
    }


def _class_rows(
    counts: dict[str, int], thresholds: dict[str, float], scores: ClassScores | None
) -> list[ClassRow]:
    """The weakest first, and those that were not measured last."""
    measured = sorted(scores.recall, key=scores.f1) if scores else []
    return [
        ClassRow(
            name,
            counts.get(name, 0),
            thresholds.get(name),
            scores.recall.get(name) if scores else None,
            scores.precision.get(name) if scores else None,
            scores.average_precision.get(name) if scores else None,
        )
        for name in dict.fromkeys([*measured, *counts])
    ]


def _errors(
    classes: Sequence[str], counts: Tally, answers: Sequence[Answer], gallery: Gallery | None
) -> list[Errors]:
    totals = {(label, predicted): count for label, predicted, count in counts}
    paths = defaultdict[tuple[str, str], list[str]](list)
    for answer in answers:
        paths[answer.label, answer.predicted].append(answer.path)
    kinds = [
        (name, pair)
        for name in classes
        for pair in ((name, NO_CLASS), (NO_CLASS, name))
        if paths[pair]
    ]
    # In turns, so that each kind has a picture if the time runs out.
    names = filter(None, chain(*zip_longest(*(paths[pair] for _, pair in kinds))))
    found = gallery.pictures(names, gallery.seconds / 4) if gallery else {}
    return [
        Errors(
            name,
            pair[1] == NO_CLASS,
            totals[pair],
            [found.get(path, Picture("", path)) for path in paths[pair]],
        )
        for name, pair in kinds
    ]

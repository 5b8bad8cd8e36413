"""The report's tables and curves, as numbers for its template to draw."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fewlabel.classify.estimate import Tally
from fewlabel.pipeline.evidence import Evidence
from fewlabel.results import CurvePoint, Estimate, FitResult, wilson

_MOST_POINTS, _MOST_IN_MATRIX, _MOST_CLASSES = 200, 20, 1000
_METRICS = {
    "loss": ("Loss", "It should fall, then level off."),
    "knn_accuracy": ("k-NN accuracy", "Of the labelled images, as training went."),
    "feature_spread": ("Feature spread", "Near 0, all images look alike to the model."),
    "feature_rank": ("Feature rank", "The directions that features vary in. Near 1 is a collapse."),
    "prototypes_used": ("Prototypes in use", "A fall to only a few is a collapse."),
    "neighbour_similarity": ("Neighbour similarity", "Of a view and its nearest earlier one."),
    "gradient_norm": ("Gradient norm", "Spikes suggest too high a learning rate."),
    "learning_rate": ("Learning rate", "The schedule that the run followed."),
}


@dataclass(frozen=True)
class Curve:
    title: str
    meaning: str
    points: list[tuple[float, float]]  # each in 0..1
    x_ends: tuple[str, str]
    y_ends: tuple[str, str]


@dataclass(frozen=True)
class ClassRow:
    name: str
    labels: int
    recall: float | None
    interval: Estimate | None
    precision: float | None
    mistaken_for: str | None


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    shares: list[list[float | None]]  # of each true class; None if it was never scored


def training_curves(metrics: Sequence[Mapping[str, float]]) -> Iterator[Curve]:
    for name, (title, meaning) in _METRICS.items():
        rows = np.array([(row["step"], row[name]) for row in metrics if name in row])
        if len(rows):
            parts = np.array_split(rows, min(len(rows), _MOST_POINTS))
            yield _curve(title, meaning, np.stack([p.mean(axis=0) for p in parts]), "step", ".3g")


def learning_curve(points: Sequence[CurvePoint]) -> Curve | None:
    if len(points) < 2:
        return None
    rows = np.array([(point.labels, point.accuracy) for point in points])
    return _curve(
        "Accuracy by the number of labels",
        "While it rises, more labels should pay.",
        rows,
        "",
        ".0%",
    )


def _curve(title: str, meaning: str, rows: np.ndarray, unit: str, form: str) -> Curve:
    low, high = rows.min(axis=0), rows.max(axis=0)
    points = np.divide(rows - low, high - low, out=np.full(rows.shape, 0.5), where=high > low)
    return Curve(
        title,
        meaning,
        [(x, y) for x, y in points.tolist()],
        (f"{unit} {low[0]:,.0f}", f"{high[0]:,.0f}"),
        (format(low[1], form), format(high[1], form)),
    )


def class_rows(result: FitResult, evidence: Evidence) -> list[ClassRow]:
    """The weakest first."""
    recalls = result.recall or result.estimated_recall or {}
    totals, guessed, right = Counter[str](), Counter[str](), Counter[str]()
    mistakes: dict[str, str] = {}
    for truth, guess, count in sorted(evidence.tested or evidence.held_out, key=lambda e: e[2]):
        totals[truth] += count
        guessed[guess] += count
        if truth == guess:
            right[truth] = count
        else:
            mistakes[truth] = guess

    def row(name: str) -> ClassRow:
        # Repeated folds add no images, and related images count for less than their number.
        count = totals[name]
        if not result.recall:
            count = 0 if evidence.grouped else result.counts[name]
        recall = recalls.get(name)
        interval = wilson(recall, count) if count and recall is not None else None
        precision = right[name] / guessed[name] if guessed[name] else None
        labels = result.counts.get(name, 0)
        return ClassRow(name, labels, recall, interval, precision, mistakes.get(name))

    names = sorted({*result.counts, *recalls}, key=lambda name: (recalls.get(name, 2), name))
    return [row(name) for name in names[:_MOST_CLASSES]]


def confusion(counts: Tally) -> Confusion | None:
    """Of many classes, those with the most errors between them."""
    totals, errors = Counter[str](), Counter[str]()
    for truth, guess, count in counts:
        totals[truth] += count
        for name in (truth, guess):
            errors[name] += count * (truth != guess)
    classes = sorted(name for name, _ in errors.most_common(_MOST_IN_MATRIX))
    cells = {(truth, guess): count / totals[truth] for truth, guess, count in counts}
    shares = [[cells.get((t, g), 0.0) if totals[t] else None for g in classes] for t in classes]
    return Confusion(classes, shares) if classes else None

"""The report's curves, as numbers for its template to draw."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fewlabel.reporting.wording import percent
from fewlabel.results import CurvePoint

_MOST_POINTS = 200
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


def training_curves(metrics: Sequence[Mapping[str, float]]) -> Iterator[Curve]:
    for name, (title, meaning) in _METRICS.items():
        rows = np.array([(row["step"], row[name]) for row in metrics if name in row])
        if len(rows):
            parts = np.array_split(rows, min(len(rows), _MOST_POINTS))
            means = np.stack([part.mean(axis=0) for part in parts])
            yield _curve(title, meaning, means, "step", "{:.3g}".format)


def learning_curve(points: Sequence[CurvePoint], score: str = "accuracy") -> Curve | None:
    if len(points) < 2:
        return None
    rows = np.array([(point.labels, point.accuracy) for point in points])
    return _curve(
        f"{score[0].upper()}{score[1:]} by the number of labels",
        "Of held-out labels, learning from fewer others.",
        rows,
        "",
        percent,
        least_span=0.2,  # so that noise does not look like a trend
    )


def _curve(
    title: str,
    meaning: str,
    rows: np.ndarray,
    unit: str,
    written: Callable[[float], str],
    least_span: float = 0,
) -> Curve:
    low, high = rows.min(axis=0), rows.max(axis=0)
    if high[1] - low[1] < least_span:
        low[1] = max(0, high[1] - least_span)
        high[1] = low[1] + least_span
    points = np.divide(rows - low, high - low, out=np.full(rows.shape, 0.5), where=high > low)
    return Curve(
        title,
        meaning,
        [(x, y) for x, y in points.tolist()],
        (f"{unit} {low[0]:,.0f}", f"{high[0]:,.0f}"),
        (written(low[1]), written(high[1])),
    )

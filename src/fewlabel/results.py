"""What the public functions return. `--json` prints the same fields. Accuracies are fractions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


def skipped_list(reasons: Mapping[str, str]) -> list[Skipped]:
    return [Skipped(*entry) for entry in sorted(reasons.items())]


@dataclass(frozen=True)
class Estimate:
    """An accuracy with its 95% interval."""

    accuracy: float
    low: float
    high: float


def wilson(accuracy: float, count: int) -> Estimate:
    """Wilson's score interval, which holds up for few images and near 0 and 1."""
    z = 1.959964
    centre = accuracy + z**2 / (2 * count)
    radius = z * math.sqrt(accuracy * (1 - accuracy) / count + z**2 / (4 * count**2))
    scale = 1 + z**2 / count
    low, high = (centre - radius) / scale, (centre + radius) / scale
    return Estimate(accuracy, max(0.0, min(low, accuracy)), min(1.0, max(high, accuracy)))


@dataclass(frozen=True)
class Measurement:
    """A score on `count` test images."""

    accuracy: float
    balanced_accuracy: float
    count: int


@dataclass(frozen=True)
class Scores:
    """How well one encoder classifies, given the labels."""

    image_size: int
    estimate: Estimate | None
    test: Measurement | None


@dataclass(frozen=True)
class FitResult:
    classes: list[str]
    images: int
    labelled: int
    estimate: Estimate | None
    test: Measurement | None
    skipped: list[Skipped]
    counts: dict[str, int]
    kept: Literal["learnt", "start"]
    start: Scores
    learnt: Scores | None
    steps: int
    notes: list[str]
    model: str


@dataclass(frozen=True)
class PretrainResult:
    steps: int
    images_seen: int
    images_per_second: float
    loss: float | None
    resumed_from_step: int
    skipped: list[Skipped]
    start: Scores | None
    learnt: Scores | None
    notes: list[str]
    model: str


@dataclass(frozen=True)
class ProtocolScore:
    shots: int | None
    accuracy: float
    std: float
    draws: int


@dataclass(frozen=True)
class EvaluateResult:
    protocol: str
    results: list[ProtocolScore]
    test_images: int
    image_size: int
    skipped: list[Skipped]


@dataclass(frozen=True)
class Predictions:
    paths: list[str]
    labels: list[str]
    confidences: list[float]
    skipped: list[Skipped]


@dataclass(frozen=True)
class Embeddings:
    paths: list[str]
    embeddings: NDArray[np.float32]
    skipped: list[Skipped]

"""What the public functions return. `--json` prints the same fields. Accuracies are fractions."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

EMBEDDING_SIZE = 1  # the image size of a model that takes embeddings in place of images
Z_95 = 1.959964  # standard deviations, either side of a 95% interval


class _Table(ABC):
    """A result with a row for each image or score."""

    def to_pandas(self) -> Any:
        return _library("pandas").DataFrame(self.columns())

    def to_polars(self) -> Any:
        return _library("polars").DataFrame(self.columns())

    @abstractmethod
    def columns(self) -> dict[str, list[Any]]: ...


def _library(name: str) -> Any:
    if not find_spec(name):
        raise ModuleNotFoundError(f"This frame needs {name}. Run: pip install {name}", name=name)
    return import_module(name)


def _columns_of(rows: Sequence[Any]) -> dict[str, list[Any]]:
    """Those fields of the rows that hold one value."""
    names = [name for name, value in vars(rows[0]).items() if not isinstance(value, list | dict)]
    return {name: [getattr(row, name) for row in rows] for name in names}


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


def wilson(accuracy: float, count: float) -> Estimate:
    """Wilson's score interval, which holds up for few images and near 0 and 1."""
    z = Z_95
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
    auroc: float | None = None  # of the anomaly score, for a model of one class


@dataclass(frozen=True)
class Scores:
    """How well one encoder classifies, given the labels."""

    image_size: int
    estimate: Estimate | None
    test: Measurement | None
    recall: dict[str, float] | None = None  # of each class, on the test images


@dataclass(frozen=True)
class CurvePoint:
    labels: int
    accuracy: float


@dataclass(frozen=True)
class Doubt:
    """A label that the other labels contradict."""

    path: str
    label: str
    likely: str
    confidence: float  # in the likely class


@dataclass(frozen=True)
class Advice:
    """What to do next: label more images, label a random sample, or use the model."""

    action: Literal["label", "sample", "use"]
    text: str


@dataclass(frozen=True)
class ClassScores:
    """How well each class is found, where an image can have several."""

    mean_average_precision: Estimate
    average_precision: dict[str, float]
    precision: dict[str, Estimate]  # of the classes that were ever given
    recall: dict[str, Estimate]

    def f1(self, name: str) -> float:
        recall = self.recall[name].accuracy
        precision = self.precision[name].accuracy if name in self.precision else 0.0
        return 2 * precision * recall / (precision + recall) if recall else 0.0


@dataclass(frozen=True)
class MultiLabelResult:
    thresholds: dict[str, float]  # the least probability at which each class is given
    estimate: ClassScores | None
    test: ClassScores | None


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
    recall: dict[str, float] | None = None
    estimated_recall: dict[str, float] | None = None
    learning_curve: list[CurvePoint] = field(default_factory=list)
    unlabelled_used: int = 0  # by the classifier
    report: str | None = None
    # Of a joined model: the share of what it learnt, and then that of each encoder's own output.
    votes: list[float] = field(default_factory=list)
    # Earlier releases' runs lack the rest.
    balanced_estimate: Estimate | None = None
    recall_intervals: dict[str, Estimate] = field(default_factory=dict)  # on the test images
    estimated_recall_intervals: dict[str, Estimate] = field(default_factory=dict)
    doubtful_labels: list[Doubt] = field(default_factory=list)  # the most doubtful first
    random_labels: int = 0
    verdict: str = ""
    advice: Advice | None = None
    multi_label: MultiLabelResult | None = None  # with it, every accuracy here is an F1 score

    @property
    def is_of_one_class(self) -> bool:
        return len(self.counts) == 1 and not self.multi_label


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
    uses_labels: bool = False


@dataclass(frozen=True)
class DistillResult:
    classes: list[str]
    images: int  # that the teacher labelled
    held_out: int  # of those, which the student did not train on
    agreement: Estimate  # with the teacher, on the held-out images
    teacher_estimate: Estimate | None
    speed_up: float  # of the network alone, on this machine
    bytes: int
    image_size: int
    steps: int
    skipped: list[Skipped]
    notes: list[str]
    model: str


@dataclass(frozen=True)
class DryRunResult:
    recipe: dict[str, Any]
    init: str | None
    encoder_parameters: int
    trained_parameters: int
    flops_per_image: float
    images: int
    steps: int
    memory_bytes: int
    memory_bytes_per_image: int
    micro_batch: int | None
    seconds: float
    timed: bool  # whether `seconds` comes from real steps, or else from FLOPs
    hardware: str


@dataclass(frozen=True)
class ProtocolScore:
    shots: int | None
    accuracy: float
    std: float
    draws: int
    top5: float
    balanced_accuracy: float
    labels: int
    percent: float | None
    subsets: list[str]
    chosen: list[dict[str, float]]  # for each draw, what the validation split chose
    recall: dict[str, float]

    def describe_labels(self) -> str:
        if self.subsets:
            return f"{self.labels:,} listed labels"
        if self.percent:
            return f"{self.percent:g}% of the labels"
        return f"{self.shots} a class" if self.shots else "all labels"


@dataclass(frozen=True)
class EvaluateResult(_Table):
    protocol: str
    results: list[ProtocolScore]
    test_images: int
    image_size: int
    skipped: list[Skipped]
    uses_labels: bool

    def columns(self) -> dict[str, list[Any]]:
        return _columns_of(self.results)


@dataclass(frozen=True)
class VariantScore:
    """One variant of a study. Scores are means over its seeds."""

    variant: str
    accuracy: float
    std: float | None
    accuracies: list[float]
    top5: float
    balanced_accuracy: float
    image_size: int  # when scored
    batch_size: int
    steps: int
    images_seen: int
    images_per_second: float
    flops_per_image: float
    memory_bytes: int
    uses_labels: bool
    collapsed: int  # how many of the seeds


@dataclass(frozen=True)
class AblateResult(_Table):
    title: str
    finding: str
    measure: str
    seeds: list[int]
    variants: list[VariantScore]
    table: str
    plot: str
    skipped: list[Skipped]

    def columns(self) -> dict[str, list[Any]]:
        return _columns_of(self.variants)


@dataclass(frozen=True)
class Predictions(_Table):
    paths: list[str]
    labels: list[str]
    confidences: list[float]
    skipped: list[Skipped]
    unfamiliar: list[bool] = field(default_factory=list)
    probabilities: dict[str, list[float]] = field(default_factory=dict)  # by class, if asked for
    queue: list[str] = field(default_factory=list)  # those with no label, the most doubtful first
    maps: list[str] = field(default_factory=list)  # the files, one for each scene
    empty_windows: int = 0  # that were skipped for no data or glass
    anomaly_scores: list[float] = field(default_factory=list)  # over zero where unfamiliar
    x: list[int] = field(default_factory=list)  # of each heat map's peak, in the image's own pixels
    y: list[int] = field(default_factory=list)
    false_alarms: float | None = None  # that `max_miss` costs, among the other classes' labels

    def columns(self) -> dict[str, list[Any]]:
        optional: dict[str, list[Any]] = {
            "anomaly_score": self.anomaly_scores,
            "x": self.x,
            "y": self.y,
        }
        return {
            "path": self.paths,
            "label": [label or None for label in self.labels],
            "confidence": self.confidences,
            "unfamiliar": self.unfamiliar,
            **{f"p:{name}": own for name, own in self.probabilities.items()},
            **{name: own for name, own in optional.items() if own},
        }


@dataclass(frozen=True)
class Share:
    """A class's share of a collection, with its 95% interval."""

    share: float
    low: float
    high: float


@dataclass(frozen=True)
class AuditResult:
    images: int
    shares: dict[str, Share]
    accuracy: Estimate | None
    sample: int  # labels that stand for other images
    unfamiliar: int
    drifted: bool | None  # None if the model has no alarm
    notes: list[str]
    skipped: list[Skipped]
    by_area: bool = False  # whether the shares and the accuracy are of the windows' area
    empty_windows: int = 0  # that were skipped for no data or glass


@dataclass(frozen=True)
class Suggestions(_Table):
    paths: list[str]
    considered: int
    skipped: list[Skipped]

    def columns(self) -> dict[str, list[Any]]:
        return {"path": self.paths, "label": [""] * len(self.paths)}


@dataclass(frozen=True)
class Embeddings(_Table):
    paths: list[str]
    embeddings: NDArray[np.float32]
    skipped: list[Skipped]

    def columns(self) -> dict[str, list[Any]]:
        return {"path": self.paths, "embedding": list(self.embeddings)}


@dataclass(frozen=True)
class SearchResult(_Table):
    paths: list[str]
    similarities: list[float]
    considered: int
    skipped: list[Skipped]

    def columns(self) -> dict[str, list[Any]]:
        return {"path": self.paths, "similarity": self.similarities}


@dataclass(frozen=True)
class LabelResult:
    labels: str
    added: int
    counts: dict[str, int]
    estimate: Estimate | None
    skipped: list[Skipped]
    advice: str = ""
    next_command: str = ""
    labelled: int = 0  # images


@dataclass(frozen=True)
class ReportResult:
    out: str
    bytes: int


@dataclass(frozen=True)
class Quantised:
    """An export in 8-bit integers, beside the original on real images."""

    images: int
    agreement: Estimate  # how often the answer is the same
    change: float  # the share of the probability that moves to other classes, on the mean
    speed_up: float
    bytes: int
    original_bytes: int
    integer_arithmetic: bool  # or else only the weights are stored as integers


@dataclass(frozen=True)
class ExportResult:
    format: str
    out: str
    image_size: int
    classes: list[str] | None
    difference: float  # the largest found between the export's outputs and the original's
    notes: list[str]
    agreement: float | None = None  # with the model that it was distilled from, if it was
    int8: Quantised | None = None


@dataclass(frozen=True)
class Leak:
    test: str
    training: str
    exact: bool


@dataclass(frozen=True)
class Suspect:
    path: str
    label: str
    likely: str
    evidence: str  # what has the likely label


@dataclass(frozen=True)
class InspectResult:
    images: int
    sizes: dict[str, int]
    short_edges: list[int]  # the least, the median and the greatest
    kinds: dict[str, int]
    reading: str
    counts: dict[str, int]
    test_counts: dict[str, int]
    duplicates: list[list[str]]
    near_duplicates: list[list[str]]
    test_in_training: list[Leak]
    outliers: list[str]
    suspect_labels: list[Suspect]
    notes: list[str]
    skipped: list[Skipped]


@dataclass(frozen=True)
class CacheResult:
    folder: str
    collections: int
    bytes: int
    limit_bytes: int

"""What a run records for its report, since it cannot be had from the saved model."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fewlabel.classify.estimate import Tally, tally
from fewlabel.data.images.origins import Images, Origin, content
from fewlabel.data.labels.labelled import Labelled
from fewlabel.options.learning import TrainingOptions
from fewlabel.results import Doubt, FitResult
from fewlabel.tasks import Task, task_of

MOST_OF_A_KIND = 3
_SAMPLE, _BYTES = 8, 1 << 20


@dataclass(frozen=True)
class Evidence:
    images: str | None = None  # where they were, unless in memory
    held_out: Tally = field(default_factory=list)
    tested: Tally = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)  # the first of the result's
    doubt_count: int = 0
    grouped: bool = False  # whether the labels have groups


@dataclass(frozen=True)
class HeadExamples:
    """Rows of images that the method's own head put together."""

    kind: str  # "prototypes"; or "neighbours", where each row starts with its query
    rows: list[list[str]]
    earlier: dict[int, list[list[str]]] = field(default_factory=dict)  # the same, by step


def with_verdict(result: FitResult, evidence: Evidence) -> FitResult:
    """The result with its recalls' intervals, verdict and advice, whichever release made it."""
    return task_of(result).with_verdict(result, evidence.tested, evidence.doubt_count)


@dataclass(frozen=True)
class Answer:
    """The class that was predicted for a test image, or for a labelled one that was held out."""

    path: str
    label: str
    predicted: str

    @property
    def is_right(self) -> bool:
        return self.label == self.predicted


def by_class(
    task: Task, paths: Iterable[str], labels: Iterable[str], predicted: Iterable[str]
) -> list[Answer]:
    rows = zip(paths, labels, predicted, strict=True)
    return [Answer(path, *pair) for path, label, own in rows for pair in task.pairs(label, own)]


def tallied(answers: list[Answer]) -> Tally:
    return tally([each.predicted for each in answers], [each.label for each in answers])


def some_answers(answers: Iterable[Answer]) -> list[Answer]:
    """The first few images for each pair of a true and a predicted class."""
    seen, kept = Counter[tuple[str, str]](), []
    for answer in dict.fromkeys(answers):
        seen[answer.label, answer.predicted] += 1
        if seen[answer.label, answer.predicted] <= MOST_OF_A_KIND:
            kept.append(answer)
    return kept


@dataclass(frozen=True)
class Sources:
    digests: dict[str, str]  # of a few of the images, by name
    labelled: list[str]
    left_out: list[str]  # the test images that lie in IMAGES
    test_prefix: str
    # Absolute paths, or None for what was in memory.
    images: str | None
    labels: str | None
    test: str | None
    column_flags: list[str]  # that the labels were read with


def describe_sources(
    options: TrainingOptions,
    found: Images,  # all of IMAGES
    images: Images,  # those to learn from
    labelled: Labelled | None,
    test_prefix: str,
) -> Sources:
    sample = list(images)[:: max(1, len(images) // _SAMPLE)][:_SAMPLE]
    columns = {"--path-column": options.path_column, "--label-column": options.label_column}
    return Sources(
        digests={name: image_digest(images[name]) for name in sample},
        labelled=list(labelled.images) if labelled else [],
        left_out=[name for name in found if name not in images],
        test_prefix=test_prefix,
        images=_place(options.images),
        labels=_place(options.labels),
        test=_place(options.test),
        column_flags=[f"{flag}={name}" for flag, name in columns.items() if name],
    )


def _place(source: object) -> str | None:
    return str(source.resolve()) if isinstance(source, Path) else None


def image_digest(origin: Origin) -> str:
    return hashlib.sha256(content(origin, _BYTES)).hexdigest()[:16]

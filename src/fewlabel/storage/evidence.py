"""What a run records for its report, since it cannot be had from the saved model."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fewlabel.classify.estimate import Tally, tally
from fewlabel.data.images.origins import Images, Origin, content
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError
from fewlabel.options.learning import TrainingOptions
from fewlabel.results import Doubt, Estimate, FitResult, Share
from fewlabel.runtime.files import read_json, write_json
from fewlabel.tasks import Task, task_of
from fewlabel.tasks.base import Checks

_AUDIT_FILE, _AUDIT_VERSION = "audit.json", 1
_MOST_OF_A_KIND = 3
_SAMPLE, _BYTES = 8, 1 << 20


@dataclass(frozen=True)
class Evidence:
    images: str | None = None  # where they were, unless in memory
    held_out: Tally = field(default_factory=list)
    tested: Tally = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)  # the first of the result's
    doubt_count: int = 0
    shares: dict[str, float] = field(default_factory=dict)  # of the collection, as predicted
    date: str | None = None  # of the fit


@dataclass(frozen=True)
class Audit:
    """The latest `audit` of a run's model on a sample."""

    data: dict[str, str | None]  # the run's fingerprints, which a fit on other labels changes
    date: str
    collection: str
    images: int
    sample: int
    accuracy: Estimate
    shares: dict[str, Share]
    by_area: bool


def today() -> str:
    return date.today().isoformat()


def write_audit(folder: Path, audit: Audit) -> None:
    write_json(folder / _AUDIT_FILE, asdict(audit), version=_AUDIT_VERSION)


def read_audit(folder: Path, data: Mapping[str, str | None]) -> Audit | None:
    """The audit in this folder, if it is of the model that was fitted on this `data`."""
    if not (file := folder / _AUDIT_FILE).is_file():
        return None
    try:
        audit = TypeAdapter(Audit).validate_python(read_json(file, version=_AUDIT_VERSION))
    except ValidationError as error:
        raise InputError(f"{file} is damaged. Delete it, and run `audit` again.") from error
    return audit if audit.data == data else None


def with_verdict(result: FitResult, evidence: Evidence, audit: Audit | None = None) -> FitResult:
    """The result with its recalls' intervals, verdict and advice, whichever release made it."""
    audited = (audit.accuracy, audit.sample) if audit else (None, 0)
    checks = Checks(
        evidence.tested, evidence.held_out, evidence.shares, evidence.doubt_count, *audited
    )
    return task_of(result).with_verdict(result, checks)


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
        if seen[answer.label, answer.predicted] <= _MOST_OF_A_KIND:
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

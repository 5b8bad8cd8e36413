"""What a run records for its report, since it cannot be had from the saved model."""

from dataclasses import dataclass, field

from fewlabel.classify.estimate import Tally
from fewlabel.results import Doubt, FitResult
from fewlabel.tasks import task_of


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

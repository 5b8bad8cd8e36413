"""What a run records for its report, since it cannot be had from the saved model."""

from dataclasses import dataclass, field, replace

from fewlabel.classify.advice import advise, headline
from fewlabel.classify.estimate import Tally, recall_intervals
from fewlabel.results import Doubt, Estimate, FitResult, wilson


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


def with_verdict(result: FitResult, evidence: Evidence) -> FitResult:
    """The result with its recalls' intervals, verdict and advice, whichever release made it.

    Test images, if there are any, outweigh the estimates from the labels.
    """
    estimated = result.estimated_recall_intervals or {
        name: wilson(recall, result.counts[name])
        for name, recall in (result.estimated_recall or {}).items()
    }
    tested, test = recall_intervals(evidence.tested), result.test
    recall = estimated | tested
    if result.estimate and not recall:  # the first release kept no recalls
        recall = dict.fromkeys(result.counts, Estimate(1.0, 0.0, 1.0))
    return replace(
        result,
        recall_intervals=tested,
        estimated_recall_intervals=estimated,
        verdict=headline(wilson(test.accuracy, test.count) if test else result.estimate, recall),
        advice=advise(
            result.counts,
            recall,
            doubts=evidence.doubt_count,
            sampled=test.count if test else result.random_labels,
            curve=result.learning_curve,
        ),
    )

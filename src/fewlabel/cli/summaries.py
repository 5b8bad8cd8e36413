"""Results in plain words."""

from collections.abc import Iterator, Sequence

from fewlabel.results import (
    Estimate,
    EvaluateResult,
    FitResult,
    PretrainResult,
    Scores,
    Skipped,
    wilson,
)
from fewlabel.rundir import LEARNT_MODEL

_MOST_SKIPPED = 10


def fit_summary(result: FitResult) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    classes = ", ".join(f"{name} ({count:,})" for name, count in result.counts.items())
    yield f"{result.images:,} images, {result.labelled:,} labelled. Classes: {classes}"
    yield from _comparison(result.start, result.learnt)
    if result.learnt is None:
        yield "Nothing was learnt from the unlabelled images: the model is the frozen start."
    elif result.kept == "start":
        yield (
            "Learning from the unlabelled images did not help, so the model is the starting "
            "encoder.\nThat is judged on all pairs of labelled images, which is steadier than the "
            f"estimates.\nThe learnt encoder is in {result.model}/{LEARNT_MODEL}."
        )
    elif result.estimate is None:
        yield "The model is the learnt encoder; the labels are too few to check that it is better."
    else:
        yield "The model is the learnt encoder, which separates your classes better than the start."
    yield from result.notes
    yield f"Model: {result.model}"


def pretrain_summary(result: PretrainResult) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    if result.loss is not None:
        yield (
            f"{result.steps:,} steps on {result.images_seen:,} images, at "
            f"{result.images_per_second:,.0f} a second. Final loss {result.loss:.3f}."
        )
    if result.start:
        yield from _comparison(result.start, result.learnt)
    yield from result.notes
    yield f"Model: {result.model}"


def evaluate_summary(result: EvaluateResult) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield f"{result.protocol} at {result.image_size} px, on {result.test_images:,} test images:"
    for score in result.results:
        if score.shots is None:
            yield f"  all labels: {_interval(wilson(score.accuracy, result.test_images))}"
        else:
            yield (
                f"  {score.shots} a class: {score.accuracy:.1%} "
                f"(standard deviation {100 * score.std:.1f} over {score.draws} draws)"
            )


def skipped_summary(skipped: Sequence[Skipped]) -> Iterator[str]:
    if skipped:
        yield f"Skipped {len(skipped):,} unreadable image{'s' * (len(skipped) > 1)}:"
    for entry in skipped[:_MOST_SKIPPED]:
        yield f"  {entry.path}: {entry.reason}"
    if len(skipped) > _MOST_SKIPPED:
        yield f"  and {len(skipped) - _MOST_SKIPPED:,} more, which --json lists"


def _comparison(start: Scores, learnt: Scores | None) -> Iterator[str]:
    for name, scores in (("After learning", learnt), ("Starting encoder", start)):
        if scores is None:
            continue
        yield f"{name}, at {scores.image_size} px:"
        if scores.estimate:
            yield f"  estimated from the labels: {_interval(scores.estimate)}"
        else:
            yield "  no estimate is possible with one label a class; label a second image of each"
        if test := scores.test:
            measured = _interval(wilson(test.accuracy, test.count))
            yield (
                f"  measured on {test.count:,} test images: {measured}, "
                f"balanced {test.balanced_accuracy:.1%}"
            )


def _interval(estimate: Estimate) -> str:
    return f"{estimate.accuracy:.1%} (95% interval {estimate.low:.1%} to {estimate.high:.1%})"

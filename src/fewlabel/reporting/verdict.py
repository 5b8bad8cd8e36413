"""The report's opening, in plain words: how accurate, how sure, what helped, what to do next."""

from collections.abc import Iterator
from dataclasses import dataclass

from fewlabel.classify.advice import command_for
from fewlabel.pipeline.evidence import Evidence, with_verdict
from fewlabel.results import (
    EMBEDDING_SIZE,
    Estimate,
    FitResult,
    PretrainResult,
    Scores,
    wilson,
)


@dataclass(frozen=True)
class Step:
    advice: str
    command: str = ""


@dataclass(frozen=True)
class Verdict:
    headline: str
    accuracy: Estimate | None
    sureness: str
    pretraining: str
    steps: list[Step]


def verdict(result: FitResult | PretrainResult, evidence: Evidence) -> Verdict:
    if isinstance(result, PretrainResult):
        fit = "fewlabel fit IMAGES --labels LABELS --init RUN --steps 0 --out RUN2"
        return Verdict(
            "This run holds an encoder. It has no classifier yet.",
            None,
            "It trained on labels, so it is an upper bound, not a method."
            if result.uses_labels
            else "Its accuracy depends on the labels that you give it.",
            _comparison(result.start, result.learnt)
            or f"It took {result.steps:,} steps. Nothing was measured to compare it by.",
            [
                Step("Label some images.", "fewlabel label RUN IMAGES --labels LABELS"),
                Step("Fit a classifier on them.", fit),
            ],
        )
    result = with_verdict(result, evidence)
    accuracy = wilson(result.test.accuracy, result.test.count) if result.test else result.estimate
    return Verdict(
        result.verdict,
        accuracy,
        _sureness(result, accuracy),
        f"{_choice(result)} {_comparison(result.start, result.learnt)} {_teaching(result)}",
        list(_steps(result)),
    )


def _sureness(result: FitResult, accuracy: Estimate | None) -> str:
    if accuracy is None:
        return "With one label, or one group, for each class, none can be held out to test on."
    span = f"The true accuracy is likely between {accuracy.low:.0%} and {accuracy.high:.0%}"
    if result.test:
        return (
            f"{span} (a 95% interval). That was measured on {result.test.count:,} test images, "
            "whose labels the model never saw."
        )
    return (
        f"{span} (a 95% interval). That comes from holding out a fifth of the "
        "labels at a time, so it describes images like the labelled ones. The labelling page "
        "favours hard images, so on the rest the model may do better."
    )


def _choice(result: FitResult) -> str:
    if result.learnt is None:
        return "None was done in this run: the encoder is the one that it started from."
    if result.kept == "start":
        return "Not clearly, so the model keeps the encoder that it started from."
    if result.estimate is None:
        return "The labels are too few to tell. The model uses the learnt encoder."
    start, learnt = result.start.test, result.learnt.test
    if start and learnt and learnt.accuracy <= start.accuracy:
        return "The labels favoured the learnt encoder, but the test does not bear that out."
    return "Yes: the learnt encoder separates your classes better, so the model uses it."


def _teaching(result: FitResult) -> str:
    if not result.unlabelled_used:
        return ""
    whose = "The figure for the one in use includes" if result.learnt else "The accuracy includes"
    return f"{whose} what its classifier learnt from {result.unlabelled_used:,} unlabelled images."


def _comparison(start: Scores | None, learnt: Scores | None) -> str:
    if start and learnt and start.test and learnt.test:
        return (
            f"The start scores {start.test.accuracy:.0%} on {start.test.count:,} test images, "
            f"and the learnt encoder {learnt.test.accuracy:.0%} on {learnt.test.count:,}."
        )
    if start and learnt and start.estimate and learnt.estimate:
        return (
            f"From the labels, the start scores {start.estimate.accuracy:.0%} and the learnt "
            f"encoder {learnt.estimate.accuracy:.0%}."
        )
    return ""


def _steps(result: FitResult) -> Iterator[Step]:
    if advice := result.advice:
        embeddings = result.start.image_size == EMBEDDING_SIZE
        yield Step(advice.text, command_for(advice, embeddings=embeddings))

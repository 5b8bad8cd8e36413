"""One class for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fewlabel.classify.advice import advise, headline, is_like_guessing
from fewlabel.classify.estimate import measure, recall, recall_intervals
from fewlabel.classify.final import FittedClassifier, fit_and_estimate
from fewlabel.classify.self_training import SelfTraining
from fewlabel.data.label_syntax import ONE_CLASS
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import some_of
from fewlabel.results import Advice, Estimate, FitResult, Measurement, Predictions, wilson
from fewlabel.tasks.base import Checks, Task, Wording, has_unlabelled


class SingleLabel(Task):
    syntax = ONE_CLASS
    wording = Wording(
        score="accuracy",
        prefix="",
        estimated="the collection",
        uneven="Judge by balanced accuracy, and consider --class-weights balanced.",
        flags=(),
        sample_command="fewlabel audit RUN IMAGES --labels SAMPLE",
    )
    learner = staticmethod(SelfTraining)
    fit_and_estimate = staticmethod(fit_and_estimate)

    def require(self, feature: str) -> None:
        """Everything serves it."""

    def measure(
        self, predictions: Predictions, truth: Sequence[str]
    ) -> tuple[Measurement, dict[str, float]]:
        return measure(predictions.labels, truth), recall(predictions.labels, truth)

    def pairs(self, label: str, predicted: str) -> list[tuple[str, str]]:
        return [(label, predicted)]

    def details(
        self, fitted: FittedClassifier, predictions: Predictions | None, truth: Sequence[str]
    ) -> None:
        return None

    def notes(self, used: Labelled, fitted: FittedClassifier) -> Iterator[str]:
        remedy = (
            "Label each class in a second group"
            if used.is_grouped
            else "Label another image of each"
        )
        if not fitted.recall:
            yield f"With no label to hold out, confidence is not calibrated either. {remedy}."
        elif unheld := sorted(used.counts().keys() - fitted.recall.keys()):
            why = (
                "whose groups are a class's only one" if used.is_grouped else "with one image each"
            )
            yield f"The estimate leaves out {some_of(unheld)}, {why}, so it is vague. {remedy}."

    def advise(self, fitted: FittedClassifier) -> Advice:
        return fitted.advice

    def with_verdict(self, result: FitResult, checks: Checks) -> FitResult:
        estimated = result.estimated_recall_intervals or {
            name: wilson(recall, result.counts[name])
            for name, recall in (result.estimated_recall or {}).items()
        }
        measured, test = recall_intervals(checks.tested), result.test
        recall = estimated | measured
        if result.estimate and not recall:  # the first release kept no recalls
            recall = dict.fromkeys(result.counts, Estimate(1.0, 0.0, 1.0))
        overall = wilson(test.accuracy, test.count) if test else checks.audited or result.estimate
        counts, kind = (checks.tested, "test") if measured else (checks.held_out, "labelled")
        return replace(
            result,
            recall_intervals=measured,
            estimated_recall_intervals=estimated,
            verdict=headline(overall, recall, counts, checks.shares, kind=kind),
            advice=advise(
                result.counts,
                recall,
                doubts=checks.doubts,
                sampled=checks.sampled(result),
                has_unlabelled=has_unlabelled(result),
                is_guessing=is_like_guessing(recall),
            ),
        )

    def class_summary(self, result: FitResult, most: int) -> Iterator[str]:
        if recall := result.recall_intervals or result.estimated_recall_intervals:
            source = "On the test images" if result.recall_intervals else "From the labels"
            yield f"{source}, the share of each class that is found, with its 95% interval:"
            for name in sorted(recall, key=lambda name: recall[name].accuracy)[:most]:
                own = recall[name]
                yield f"  {name}: {own.accuracy:.0%} ({own.low:.0%} to {own.high:.0%})"

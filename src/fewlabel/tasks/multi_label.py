"""Any number of classes for each image, or none."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from fewlabel.classify.advice import advise, weak_classes
from fewlabel.classify.final import FittedClassifier
from fewlabel.classify.folds import Groups
from fewlabel.classify.multi_label.final import fit_and_estimate
from fewlabel.classify.multi_label.ridge import BlendedRidge
from fewlabel.classify.multi_label.scores import Outcomes
from fewlabel.classify.retrieval import memberships
from fewlabel.classify.space import Space
from fewlabel.data.label_syntax import NO_CLASS, SEVERAL_CLASSES
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError, some_of
from fewlabel.models.classifier import MultiLabelClassifier
from fewlabel.options.values import ClassWeights
from fewlabel.results import (
    Advice,
    ClassScores,
    Estimate,
    FitResult,
    Measurement,
    MultiLabelResult,
    Predictions,
)
from fewlabel.tasks.base import Checks, Task, Wording, has_unlabelled

_MEASURE = "fewlabel fit IMAGES --labels LABELS --multi-label --init RUN --steps 0 --test SAMPLE"
_MEASURE += " --out NEW_RUN"
_MEASURER = "`fit` as --test"
_USE_ONNX = "Use --format onnx, which holds its thresholds too."
# What rests on one class an image, with what to do instead.
_INSTEAD = {
    "audit": f"To measure it, label a sample from `suggest --random`, and run: {_MEASURE}",
    "suggest --audit": "Use --random, and give that sample to `fit` as --test.",
    "--class-weights": "Drop it: each class is fitted by itself, and has its own threshold.",
    "distill": "For a smaller model, fit again with a small network as --init.",
    "--format timm": _USE_ONNX,
    "--format transformers": _USE_ONNX,
}


class MultiLabel(Task):
    syntax = SEVERAL_CLASSES
    wording = Wording(
        score="F1 score",
        prefix="F1 ",
        estimated="similar images",
        uneven="Judge by each class's own scores.",
        flags=("--multi-label",),
        sample_command=_MEASURE,
    )
    fit_and_estimate = staticmethod(fit_and_estimate)

    def require(self, feature: str) -> None:
        if feature in _INSTEAD:
            raise InputError(
                f"`{feature}` is for one class an image, and not for a --multi-label model. "
                f"{_INSTEAD[feature]}"
            )

    def learner(
        self,
        spaces: Sequence[Space],
        labels: Sequence[str],
        *,
        weights: ClassWeights = None,
        groups: Groups = None,
    ) -> BlendedRidge:
        return BlendedRidge(spaces, labels, groups)

    def measure(
        self, predictions: Predictions, truth: Sequence[str]
    ) -> tuple[Measurement, dict[str, float]]:
        outcomes = _outcomes(predictions, truth)
        measured = outcomes.truth.any(dim=0)
        recall = {name: own.accuracy for name, own in outcomes.by_class(measured).recall.items()}
        scores = outcomes.f1().accuracy, outcomes.mean_f1(measured).accuracy
        return Measurement(*scores, len(truth)), recall

    def pairs(self, label: str, predicted: str) -> list[tuple[str, str]]:
        """A class is found, missed, or given wrongly. It is never taken for another."""
        has, given = self.syntax.classes_in(label), self.syntax.classes_in(predicted)
        return [
            (name if name in has else NO_CLASS, name if name in given else NO_CLASS)
            for name in sorted({*has, *given})
        ]

    def details(
        self, fitted: FittedClassifier, predictions: Predictions | None, truth: Sequence[str]
    ) -> MultiLabelResult:
        classifier, tested = fitted.classifier, None
        assert isinstance(classifier, MultiLabelClassifier)
        if predictions:
            outcomes = _outcomes(predictions, truth)
            tested = outcomes.by_class(outcomes.truth.any(dim=0))
        return MultiLabelResult(classifier.thresholds_by_class(), fitted.by_class, tested)

    def notes(self, used: Labelled, fitted: FittedClassifier) -> Iterator[str]:
        counts, where = used.counts(), "group" if used.is_grouped else "image"
        if max(map(len, used.classes_of(used.labels))) < 2:
            yield "No labelled image has two classes. If some cells name several, join them with ;"
        if always := [name for name, count in counts.items() if count == len(used)]:
            yield f"Every labelled image has {some_of(always)}. Label some that do not."
        if not fitted.recall:
            yield (
                "With no class to hold out, the probabilities are not calibrated either. Label "
                f"each class in a second {where}."
            )
        elif unheld := sorted(counts.keys() - fitted.recall.keys()):
            yield (
                f"The estimate counts {some_of(unheld)} as missed, since a class's only {where} "
                "cannot be learnt from when it is held out. Label another of each."
            )

    def advise(self, fitted: FittedClassifier) -> Advice:
        return advise(
            fitted.counts,
            _lower_scores(fitted.by_class),
            doubts=len(fitted.doubts),
            sampled=fitted.random,
            has_unlabelled=fitted.unlabelled > 0,
            measurer=_MEASURER,
        )

    def with_verdict(self, result: FitResult, checks: Checks) -> FitResult:
        details, test = result.multi_label, result.test
        assert details
        scores, overall = details.test or details.estimate, test or result.estimate
        verdict = "The labels are too few to say how good this model is."
        if scores and overall:
            verdict = (
                f"The F1 score, which counts missed and wrong classes, is {overall.accuracy:.0%}."
            )
            if weak := weak_classes(_lower_scores(scores)):
                verdict = f"The model is often wrong about {some_of(weak, limit=3)}. {verdict}"
        return replace(
            result,
            recall_intervals=details.test.recall if details.test else {},
            verdict=verdict,
            advice=advise(
                result.counts,
                _lower_scores(scores),
                doubts=checks.doubts,
                sampled=checks.sampled(result),
                has_unlabelled=has_unlabelled(result),
                measurer=_MEASURER,
            ),
        )

    def class_summary(self, result: FitResult, most: int) -> Iterator[str]:
        details = result.multi_label
        assert details
        if not (scores := details.test or details.estimate):
            return
        source = "On the test images" if details.test else "From the labels"
        mean = scores.mean_average_precision
        yield (
            f"{source}, the mean average precision is {mean.accuracy:.1%} (95% interval "
            f"{mean.low:.1%} to {mean.high:.1%}). The weakest classes:"
        )
        for name in sorted(scores.recall, key=scores.f1)[:most]:
            precision, threshold = scores.precision.get(name), details.thresholds.get(name)
            parts = [f"recall {_short(scores.recall[name])}"]
            parts += [f"precision {_short(precision)}"] if precision else []
            parts += [f"threshold {threshold:.2f}" if threshold else "not in the model"]
            yield f"  {name}: {', '.join(parts)}"


def _outcomes(predictions: Predictions, truth: Sequence[str]) -> Outcomes:
    """Classes match by name. One that was never labelled counts as missed."""
    has, given = ([*map(SEVERAL_CLASSES.classes_in, each)] for each in (truth, predictions.labels))
    classes = sorted({*predictions.probabilities, *(name for own in has for name in own)})
    columns = [predictions.probabilities.get(name, [0.0] * len(truth)) for name in classes]
    chances = torch.tensor(columns).T
    return Outcomes(classes, chances, memberships(given, classes), memberships(has, classes))


def _lower_scores(scores: ClassScores | None) -> dict[str, Estimate]:
    """Each class's recall or its precision, whichever is lower."""
    if scores is None:
        return {}
    return {
        name: min(recall, scores.precision.get(name, recall), key=lambda each: each.accuracy)
        for name, recall in scores.recall.items()
    }


def _short(estimate: Estimate) -> str:
    return f"{estimate.accuracy:.0%} ({estimate.low:.0%} to {estimate.high:.0%})"

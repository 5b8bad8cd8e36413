"""One class was labelled, and every other image is anomalous."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from fewlabel.classify.advice import check_first, is_like_guessing
from fewlabel.classify.estimate import area_under_roc, found_of_each, recall_intervals
from fewlabel.classify.final import FittedClassifier
from fewlabel.data.label_syntax import ANOMALOUS, NORMAL_OR_NOT
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError
from fewlabel.models.classifier import FALSE_ALARMS
from fewlabel.results import Advice, FitResult, Measurement, Predictions
from fewlabel.tasks.base import Checks
from fewlabel.tasks.single_label import SingleLabel

_ENOUGH_LABELS = 20
_LABEL_FAULTS = "Label some anomalous images too, and fit again."
_USE_ONNX = "Use --format onnx, which holds its memory of normal images too."
_INSTEAD = {
    "--max-miss": _LABEL_FAULTS,
    "--class-weights": f"Drop it. Or: {_LABEL_FAULTS}",
    "audit": "To measure it, give `fit` normal and anomalous images as --test.",
    "distill": "A student would never learn what is anomalous. Fit with a smaller --init instead.",
    "--format timm": _USE_ONNX,
    "--format transformers": _USE_ONNX,
}


class Novelty(SingleLabel):
    syntax = NORMAL_OR_NOT

    def require(self, feature: str) -> None:
        if feature in _INSTEAD:
            raise InputError(
                f"`{feature}` is not for a model whose labels have only one class. "
                f"{_INSTEAD[feature]}"
            )

    def measure(
        self, predictions: Predictions, truth: Sequence[str]
    ) -> tuple[Measurement, dict[str, float]]:
        measured, recall = super().measure(predictions, truth)
        is_anomalous = torch.tensor([label == ANOMALOUS for label in truth])
        auroc = area_under_roc(torch.tensor(predictions.anomaly_scores), is_anomalous)
        return replace(measured, auroc=auroc), recall

    def notes(self, used: Labelled, fitted: FittedClassifier) -> Iterator[str]:
        yield what_one_class_gives(used)
        if (groups := used.related(used.images)) and len(set(groups)) < _ENOUGH_LABELS / 4:
            yield "The labelled images are closely related, so others may give more false alarms."

    def with_verdict(self, result: FitResult, checks: Checks) -> FitResult:
        ((name, labels),), found = result.counts.items(), found_of_each(checks.tested)
        false_alarms = f"It is set to give false alarms for about {FALSE_ALARMS:.0%} of {name!r}."
        if name in found:
            right, total = found[name]
            false_alarms = f"It gave false alarms for {total - right:,} of the {total:,} {name!r}."
        caught = f"The model answers {name!r} or {ANOMALOUS!r}."
        advice = Advice("use", "Try it on some anomalous images, to see how many it catches.")
        if ANOMALOUS in found:
            caught = "The model caught {:,} of the {:,} anomalous test images."
            caught, advice = caught.format(*found[ANOMALOUS]), Advice("use", "Use the model.")
        if is_like_guessing(recall := recall_intervals(checks.tested)):
            advice = Advice("label", f"Do not use this model yet. {_LABEL_FAULTS}")
        elif labels < _ENOUGH_LABELS:
            advice = Advice("label", f"Label {_ENOUGH_LABELS} of {name!r}, for a surer threshold.")
        return replace(
            result,
            recall_intervals=recall,
            verdict=f"{caught} {false_alarms}",
            advice=replace(advice, text=check_first(checks.doubts) + advice.text),
        )


def what_one_class_gives(labelled: Labelled) -> str:
    (name,) = labelled.counts()
    return (
        f"Every label is {name!r}, so the model only tells whether an image is like those, and "
        f"answers {ANOMALOUS!r} if not. If you meant it to tell classes apart, label another class."
    )

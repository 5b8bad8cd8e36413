"""Predictions from features, and the table of them."""

from collections.abc import Mapping
from pathlib import Path

from fewlabel.classify.misses import bound_misses, describe_bound
from fewlabel.classify.selective import most_doubtful_first
from fewlabel.data.label_syntax import NORMAL_OR_NOT
from fewlabel.data.labels.tables import write_table
from fewlabel.errors import InputError
from fewlabel.features.answers import Answered
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier
from fewlabel.results import Predictions, skipped_list
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say


def classifier_of(bundle: Bundle) -> Classifier:
    if bundle.classifier is None:
        raise InputError(
            "This model has no classifier. Give it one with: "
            "fewlabel fit IMAGES --labels LABELS --init MODEL --steps 0 --out RUN"
        )
    return bundle.classifier


def within_max_miss(classifier: Classifier, max_miss: tuple[str, float] | None) -> Classifier:
    """The classifier that keeps to a class's rate, if one is given. It says what that costs."""
    if max_miss is None:
        return classifier
    from fewlabel.tasks import task_for  # late, since it brings all that fitting needs

    task_for(classifier.syntax).require("--max-miss")
    classifier = bound_misses(classifier, *max_miss)
    say(describe_bound(classifier, max_miss[1]))
    return classifier


def predict_from_answers(
    classifier: Classifier,
    answered: Answered,
    skipped: Mapping[str, str],
    least_confidence: float = 0.0,
    *,
    familiar_only: bool = False,  # whether unfamiliar images get no label either
    probabilities: bool = False,
) -> Predictions:
    chances, strange = answered.probabilities, answered.unfamiliar
    answers, confidences = classifier.answers(chances)
    familiar_only &= classifier.syntax != NORMAL_OR_NOT  # for which unfamiliar is an answer
    unsure = (confidences < least_confidence) | (strange & familiar_only)
    labels = [
        "" if withheld else own for own, withheld in zip(answers, unsure.tolist(), strict=True)
    ]
    return Predictions(
        answered.names,
        labels,
        confidences.tolist(),
        skipped_list(skipped),
        strange.tolist(),
        dict(zip(classifier.classes, chances.T.tolist(), strict=True)) if probabilities else {},
        [answered.names[row] for row in most_doubtful_first(confidences, unsure)],
        anomaly_scores=answered.anomaly_scores.tolist(),
        false_alarms=classifier.miss_bound.false_alarms if classifier.miss_bound else None,
    )


@on_first
def write_predictions(path: Path, predictions: Predictions) -> None:
    columns = predictions.columns()
    columns |= {"label": predictions.labels, "unfamiliar": [*map(int, predictions.unfamiliar)]}
    write_table(path, list(columns), sorted(zip(*columns.values(), strict=True)))

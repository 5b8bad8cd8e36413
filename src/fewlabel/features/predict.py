"""Predictions from features, and the table of them."""

from collections.abc import Mapping
from pathlib import Path

from fewlabel.data.labels.tables import write_table
from fewlabel.features.extract import Features
from fewlabel.models.classifier import Classifier
from fewlabel.results import Predictions, skipped_list
from fewlabel.runtime.process_group import on_first


def predict_from_features(
    classifier: Classifier,
    embedded: Features,
    skipped: Mapping[str, str],
    least_confidence: float = 0.0,
) -> Predictions:
    confidences, numbers = classifier.probabilities(embedded.features).max(dim=1)
    unsure, strange = confidences < least_confidence, classifier.unfamiliar(embedded.features)
    labels = [
        "" if withheld else classifier.classes[number]
        for number, withheld in zip(numbers.tolist(), unsure.tolist(), strict=True)
    ]
    return Predictions(
        embedded.names, labels, confidences.tolist(), skipped_list(skipped), strange.tolist()
    )


@on_first
def write_predictions(path: Path, predictions: Predictions) -> None:
    flags = map(int, predictions.unfamiliar)
    rows = zip(predictions.paths, predictions.labels, predictions.confidences, flags, strict=True)
    write_table(path, ("path", "label", "confidence", "unfamiliar"), sorted(rows))

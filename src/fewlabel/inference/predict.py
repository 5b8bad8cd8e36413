"""From features to labels, and to the table that users read."""

from collections.abc import Mapping
from pathlib import Path

from fewlabel.bundle import Classifier
from fewlabel.data.tables import write_table
from fewlabel.inference.embed import Embedded
from fewlabel.results import Predictions, skipped_list


def label_embedded(
    classifier: Classifier, embedded: Embedded, skipped: Mapping[str, str]
) -> Predictions:
    confidences, numbers = classifier.probabilities(embedded.features).max(dim=1)
    labels = [classifier.classes[number] for number in numbers.tolist()]
    return Predictions(embedded.names, labels, confidences.tolist(), skipped_list(skipped))


def write_predictions(path: Path, predictions: Predictions) -> None:
    confidences = (f"{confidence:.4f}" for confidence in predictions.confidences)
    rows = zip(predictions.paths, predictions.labels, confidences, strict=True)
    write_table(path, ("path", "label", "confidence"), sorted(rows))

"""`predict` and `embed`: putting a finished model to work."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.origins import Collection, Images
from fewlabel.data.images.scan import scan
from fewlabel.errors import InputError
from fewlabel.exporting.sorting import require_sortable, sort_into
from fewlabel.features.extract import embed_images
from fewlabel.features.predict import label_embedded, write_predictions
from fewlabel.models.bundle import Bundle
from fewlabel.results import Embeddings, Predictions, skipped_list
from fewlabel.runtime.files import atomic
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.progress import say


def predict(
    bundle: Bundle,
    source: Collection,
    out: Path | None,
    hardware: Hardware,
    least_confidence: float,
    *,
    folder: Path | None,  # to sort into
    overwrite: bool,
) -> Predictions:
    if not 0 <= least_confidence <= 1:
        raise InputError("--min-confidence is a probability. Give 0 to 1, as in 0.9.")
    if bundle.classifier is None:
        raise InputError(
            "This model has no classifier. Give it one with: "
            "fewlabel fit IMAGES --labels LABELS --init MODEL --steps 0 --out RUN"
        )
    images, skipped = scan(source), dict[str, str]()
    if folder:
        require_sortable(folder, source, images, overwrite=overwrite)
    embedded = embed_images(ready_for(bundle, images), images, hardware, skipped)
    predictions = label_embedded(bundle.classifier, embedded, skipped, least_confidence)
    if out:
        write_predictions(out, predictions)
    if folder:
        sort_into(folder, images, predictions)
    return predictions


def embed(
    bundle: Bundle,
    source: Collection,
    out: Path | None,
    hardware: Hardware,
    *,
    image_size: int | None,
    bands: Sequence[int],
) -> Embeddings:
    images, skipped = scan(source), dict[str, str]()
    bundle = ready_for(bundle, images, bands).at_size(image_size)
    embedded = embed_images(bundle, images, hardware, skipped)
    result = Embeddings(embedded.names, embedded.features.numpy(), skipped_list(skipped))
    if out:
        with atomic(out) as scratch, scratch.open("wb") as file:
            np.savez(file, paths=np.array(result.paths), embeddings=result.embeddings)
    return result


def ready_for(bundle: Bundle, images: Images, picked: Sequence[int] = ()) -> Bundle:
    """Public weights take their scale from these images. A run's model has its own."""
    found = measure_bands(images, picked)
    if picked or not bundle.size_is_settled:
        return bundle.for_bands(found, images)
    if not bundle.bands.can_scale(found := bundle.as_picked(found, images)):
        say(
            f"Warning: the model learnt from other values ({bundle.bands}) than these images have "
            f"({found}), so they may look too dark or too bright to it."
        )
    return bundle

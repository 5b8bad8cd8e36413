"""`predict` and `embed`: putting a finished model to work."""

from pathlib import Path

import numpy as np

from fewlabel.bundle import Bundle
from fewlabel.data.scan import scan
from fewlabel.errors import InputError
from fewlabel.files import atomic
from fewlabel.hardware import Hardware
from fewlabel.inference.embed import embed_images
from fewlabel.inference.predict import label_embedded, write_predictions
from fewlabel.results import Embeddings, Predictions, skipped_list


def predict(bundle: Bundle, folder: Path, out: Path | None, hardware: Hardware) -> Predictions:
    if bundle.classifier is None:
        raise InputError(
            "This model has no classifier. Give it one with: "
            "fewlabel fit IMAGES --labels LABELS --init MODEL --steps 0 --out RUN"
        )
    skipped: dict[str, str] = {}
    embedded = embed_images(bundle, scan(folder), hardware, skipped)
    predictions = label_embedded(bundle.classifier, embedded, skipped)
    if out:
        write_predictions(out, predictions)
    return predictions


def embed(bundle: Bundle, folder: Path, out: Path | None, hardware: Hardware) -> Embeddings:
    skipped: dict[str, str] = {}
    embedded = embed_images(bundle, scan(folder), hardware, skipped)
    result = Embeddings(embedded.names, embedded.features.numpy(), skipped_list(skipped))
    if out:
        with atomic(out) as scratch, scratch.open("wb") as file:
            np.savez(file, paths=np.array(result.paths), embeddings=result.embeddings)
    return result

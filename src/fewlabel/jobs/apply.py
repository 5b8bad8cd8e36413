"""`predict`, `embed` and `evaluate`: putting a finished model to work."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fewlabel.bundle import Bundle, load_bundle
from fewlabel.data.labels import read_class_folders, require_two_classes, unknown_class_notes
from fewlabel.data.scan import scan
from fewlabel.errors import InputError
from fewlabel.evaluation import protocols
from fewlabel.files import atomic
from fewlabel.hardware import Hardware, select_hardware
from fewlabel.inference.embed import embed_images
from fewlabel.inference.predict import label_embedded, write_predictions
from fewlabel.progress import say
from fewlabel.results import Embeddings, EvaluateResult, Predictions, skipped_list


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


def evaluate(
    model: str | Path,
    train_folder: Path,
    test_folder: Path,
    *,
    protocol: str,
    shots: Sequence[int],
    draws: int,
    image_size: int | None,
    seed: int,
    device: str,
    precision: str,
) -> EvaluateResult:
    hardware = select_hardware(device, precision)
    train = read_class_folders(train_folder).under(f"{train_folder.as_posix()}/")
    test = read_class_folders(test_folder).under(f"{test_folder.as_posix()}/")
    require_two_classes(train, train_folder)
    for note in unknown_class_notes(test, train, test_folder):
        say(note)
    if shared := len(set(train.images.values()) & set(test.images.values())):
        say(f"Warning: {shared:,} test images are also in --train, so these scores are too high.")
    if protocol == "lowshot":
        protocols.require_shots(train, max(shots))
    bundle = load_bundle(model).at_size(image_size)
    skipped: dict[str, str] = {}
    features = partial(embed_images, bundle, hardware=hardware, skipped=skipped)
    if protocol == "lowshot":
        scores = protocols.lowshot(features, train, test, shots=shots, draws=draws, seed=seed)
    else:
        scores = protocols.knn(features, train, test)
    tested = len(test.images.keys() - skipped.keys())
    return EvaluateResult(protocol, scores, tested, bundle.image_size, skipped_list(skipped))

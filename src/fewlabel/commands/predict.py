"""`predict`: a label for every image."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from fewlabel.commands.summaries import rows_fields, rows_summary
from fewlabel.data.images.scan import scan
from fewlabel.errors import InputError
from fewlabel.exporting.sorting import require_sortable, sorted_into
from fewlabel.features.extract import embed_images
from fewlabel.features.predict import predict_from_features, write_predictions
from fewlabel.models.bundle import Bundle, load_bundle, ready_for
from fewlabel.options.applying import ModelPredictOptions, PredictOptions
from fewlabel.results import Predictions
from fewlabel.runtime.hardware import Hardware, select_hardware


def run(options: PredictOptions) -> Predictions:
    hardware = select_hardware(options.device, options.precision)
    return predict(load_bundle(options.run), hardware, options)


def predict(bundle: Bundle, hardware: Hardware, options: ModelPredictOptions) -> Predictions:
    if bundle.classifier is None:
        raise InputError(
            "This model has no classifier. Give it one with: "
            "fewlabel fit IMAGES --labels LABELS --init MODEL --steps 0 --out RUN"
        )
    images = scan(options.images, or_embeddings=bundle.encoder.takes_embeddings)
    skipped: dict[str, str] = {}
    if options.sort_into:
        require_sortable(
            options.sort_into,
            options.images,
            images,
            table=options.out,
            overwrite=options.overwrite,
        )
    features = embed_images(ready_for(bundle, images), images, hardware, skipped)
    predictions = predict_from_features(
        bundle.classifier, features, skipped, options.min_confidence
    )
    folder = options.sort_into
    with sorted_into(folder, images, predictions) if folder else nullcontext():
        if options.out:
            write_predictions(options.out, predictions)
    return predictions


def summary(result: Predictions, options: PredictOptions) -> Iterator[str]:
    yield from rows_summary(result, options.out)
    if options.sort_into:
        yield f"Linked {len(result.paths):,} images into {options.sort_into}."
    if blank := result.labels.count(""):
        yield f"{blank:,} are below --min-confidence, and have no label."
    if strange := sum(result.unfamiliar):
        yield f"{strange:,} are unlike those that it learnt from: see the column unfamiliar."


def json_fields(result: Predictions, options: PredictOptions) -> dict[str, Any]:
    return rows_fields(result, options.out)

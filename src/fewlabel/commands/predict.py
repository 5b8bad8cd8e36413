"""`predict`: a label for every image."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fewlabel.classify.selective import error_bounds, labels_needed, least_confidence
from fewlabel.commands.summaries import rows_fields, rows_summary
from fewlabel.data.columns import SUGGESTED
from fewlabel.data.embeddings import holds_embeddings
from fewlabel.data.images.preview import Viewer
from fewlabel.data.label_syntax import NORMAL_OR_NOT
from fewlabel.data.labels.tables import write_table
from fewlabel.data.scan import scan
from fewlabel.data.scenes.grid import empty_windows
from fewlabel.errors import InputError, counted, some_of
from fewlabel.exporting.heat_maps import answer_with_heat_maps, require_drawable
from fewlabel.exporting.maps.writing import require_mappable, write_maps
from fewlabel.exporting.sorting import require_sortable, sorted_into
from fewlabel.features.answers import answer_images
from fewlabel.features.predict import (
    classifier_of,
    predict_from_answers,
    within_max_miss,
    write_predictions,
)
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle, load_bundle, ready_for
from fewlabel.models.classifier import Classifier
from fewlabel.options.applying import ModelPredictOptions, PredictOptions
from fewlabel.results import Predictions
from fewlabel.runtime.files import require_writable
from fewlabel.runtime.hardware import Hardware, select_hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.system import shell_command

_QUEUE_COLUMNS = ("path", "label", "chosen")


def run(options: PredictOptions) -> Predictions:
    hardware = select_hardware(options.device, options.precision)
    return predict(load_bundle(options.run), hardware, options)


def predict(bundle: Bundle, hardware: Hardware, options: ModelPredictOptions) -> Predictions:
    classifier, queue = classifier_of(bundle), options.queue_file
    classifier = within_max_miss(classifier, options.max_miss)
    least = max(options.min_confidence, _vouched_for(classifier, options.max_error))
    if queue:
        _require_replaceable(queue, overwrite=options.overwrite)
    if not (tiling := options.tiling(bundle.tiling)) and options.map:
        raise InputError("--map shows the answers for a large image's windows. Add --tile PX.")
    images = scan(
        options.images,
        or_embeddings=bundle.encoder.takes_embeddings,
        tiling=tiling,
        cut_small=bool(options.map),
    )
    if options.map:
        require_mappable(options.map, options.images, images, overwrite=options.overwrite)
    if options.heatmaps:
        require_drawable(options.heatmaps, options.images, bundle, overwrite=options.overwrite)
    if options.sort_into:
        require_sortable(
            options.sort_into,
            options.images,
            images,
            table=options.out,
            overwrite=options.overwrite,
        )
    store, bundle = FeatureStore(hardware), ready_for(bundle, images)
    drawn = options.heatmaps and answer_with_heat_maps(
        options.heatmaps, bundle, classifier, hardware, images
    )
    predictions = predict_from_answers(
        classifier,
        drawn.answered if drawn else answer_images(store, bundle, classifier, images),
        drawn.skipped if drawn else store.skipped,
        least,
        familiar_only=bool(options.max_error or options.min_confidence),
        probabilities=options.probabilities,
    )
    if classifier.alarm and classifier.alarm.has_drifted(torch.tensor(predictions.unfamiliar)):
        say(
            "Warning: these images have drifted from those that the model learnt from, so its "
            "confidence and error rates may not hold. `fewlabel audit` measures them."
        )
    if drawn:
        predictions = replace(predictions, x=drawn.x, y=drawn.y)
    folder = options.sort_into
    with sorted_into(folder, images, predictions, classifier.syntax) if folder else nullcontext():
        if options.out:
            write_predictions(options.out, predictions)
        if queue:
            rows = [(name, "", SUGGESTED) for name in predictions.queue]
            on_first(write_table)(queue, _QUEUE_COLUMNS, rows)
    if options.map:
        viewer = Viewer(bundle.bands)
        maps = write_maps(options.map, images, predictions, classifier.classes, viewer)
        predictions = replace(predictions, maps=maps)
    return replace(predictions, empty_windows=empty_windows(images))


def _vouched_for(classifier: Classifier, max_error: float | None) -> float:
    """The least confidence at which the labels vouch for `max_error`."""
    if max_error is None:
        return 0.0
    if classifier.syntax == NORMAL_OR_NOT:
        raise InputError(
            "--max-error is not for a model whose labels have only one class. "
            "Label some anomalous images too, and fit again."
        )
    if classifier.held_out is None:
        raise InputError(
            "--max-error needs a record of the model's errors, and this model has none: it is "
            "distilled, from an earlier release, or had no label to hold out. Use "
            "--min-confidence, or: "
            "fewlabel fit IMAGES --labels LABELS --init RUN --steps 0 --out RUN2"
        )
    if (least := least_confidence(classifier.held_out, max_error)) is not None:
        return least
    lowest = math.ceil(100 * min(error_bounds(classifier.held_out).values())) / 100
    other = f"Use --max-error {lowest:g} or more, or label" if lowest < 1 else "Label"
    raise InputError(
        f"The labels cannot vouch for an error under {max_error:g}. {other} more images and fit "
        f"again: it takes at least {labels_needed(max_error):,} confident, right answers on "
        "labels that are spread like the collection, such as those of `label --random`."
    )


@on_first
def _require_replaceable(queue: Path, *, overwrite: bool) -> None:
    """Only an earlier queue is replaced, and only while nobody has answered it."""
    require_writable(queue, option="--queue")
    if not queue.exists():
        return
    lines = queue.read_text(errors="replace").splitlines() if queue.is_file() else []
    is_blank = all(line.endswith(f",,{SUGGESTED}") for line in lines[1:])
    if lines[:1] != [",".join(_QUEUE_COLUMNS)] or not is_blank:
        raise InputError(f"{queue} has labels or other work of yours. Name a new --queue.")
    if not overwrite:
        raise InputError(f"{queue} already exists. Add --overwrite, or name a new --queue.")


def summary(result: Predictions, options: PredictOptions) -> Iterator[str]:
    if options.has_no_output:
        yield from _answer_lines(result)
    yield from rows_summary(result, options.out)
    if options.heatmaps:
        yield f"Drew {counted(len(result.paths), 'heat map')} in {options.heatmaps}."
    if result.maps:
        yield f"Mapped {counted(len(result.paths), 'window')} in {some_of(result.maps)}."
    if options.sort_into:
        yield f"Linked {len(result.paths):,} images into {options.sort_into}."
    if options.max_error:
        yield (
            f"Answered {_answered(result):.1%} of the images. Among those, the error should stay "
            f"under {100 * options.max_error:g}%."
        )
    elif result.queue:
        yield f"{len(result.queue):,} are unfamiliar or below --min-confidence, and have no label."
    if (strange := sum(result.unfamiliar)) and not options.has_no_output:
        where = "no class's folder has them" if options.sort_into else "--out would list them"
        where = "see the column unfamiliar" if options.out else where
        yield f"{strange:,} are unlike those that it learnt from: {where}."
    if result.queue and (queue := options.queue_file):
        yield f"The other {len(result.queue):,} are in {queue}, the most doubtful first."
        if not holds_embeddings(options.images):
            label = ["fewlabel", "label", options.run, options.images, "--labels", queue]
            label += options.tile_flags
            yield f"  {shell_command(label)}"


def _answer_lines(result: Predictions) -> Iterator[str]:
    for row in sorted(_rows(result), key=lambda row: row["path"]):
        remarks = [f"{row['confidence']:.0%} sure", *["unfamiliar"] * row["unfamiliar"]]
        remarks += [f"{name} {row[name]}" for name in ("x", "y") if name in row]
        remarks += [f"{name} {row[f'p:{name}']:.0%}" for name in result.probabilities]
        yield f"{row['path']}: {row['label'] or 'no label'} ({', '.join(remarks)})"


def _rows(result: Predictions) -> list[dict[str, Any]]:
    columns = result.columns()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _answered(result: Predictions) -> float:
    return 1 - len(result.queue) / len(result.paths)


def json_fields(result: Predictions, options: PredictOptions) -> dict[str, Any]:
    queue = options.queue_file
    return rows_fields(result, options.out) | {
        "answered": _answered(result),
        "queue": queue and str(queue),
        "maps": result.maps,
        "empty_windows": result.empty_windows,
        "false_alarms": result.false_alarms,
        **({"predictions": _rows(result)} if options.has_no_output else {}),
    }

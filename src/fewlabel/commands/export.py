"""`export`: a model for other libraries."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fewlabel.commands.summaries import interval
from fewlabel.data.images.origins import Images
from fewlabel.data.scan import in_sample_order, scan
from fewlabel.errors import InputError
from fewlabel.exporting.export import export, require_exportable, require_new_folder
from fewlabel.features.predict import classifier_of, within_max_miss
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle, load_bundle, ready_for
from fewlabel.options.applying import ExportOptions
from fewlabel.pipeline.distill import distill_classifier
from fewlabel.reporting.finding import find_run_images
from fewlabel.results import DistillResult, Estimate, ExportResult
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.system import shell_command
from fewlabel.storage.record import RunRecord, read_record

_LEAST_AGREEMENT = 0.8  # with a joined model, of the one network that is exported in its place


def run(options: ExportOptions) -> ExportResult:
    if options.format != "onnx":
        require_new_folder(options.out, Path(options.run).expanduser(), overwrite=options.overwrite)
    original = load_bundle(options.run)
    if options.max_miss:
        bounded = within_max_miss(classifier_of(original), options.max_miss)
        original = replace(original, classifier=bounded)
    record = read_record(original.folder) if original.folder else None
    bundle = require_exportable(original, options.format, options.image_size)
    if options.int8 and not bundle.classifier:
        raise InputError("--int8 is checked by a classifier's answers. Give a run that has one.")
    int8_by = _real_images(original, record, options, needed_for="--int8") if options.int8 else None
    agreement, notes = None, []
    if original.classifier and not bundle.classifier:
        bundle, agreement = _distilled(original, bundle, record, options)
        notes.append(
            "It is one of the model's joined encoders, with a classifier of its own. On "
            f"images that this did not learn from, it gave the model's answer for "
            f"{interval(agreement)}. --format onnx holds the whole model."
        )
    elif bundle.classifier and bundle.image_size != original.image_size:
        notes.append(
            f"The classifier was fitted at {original.image_size} px. Test it again at this size."
        )
    elif record and isinstance(record.result, DistillResult):
        agreement = record.result.agreement
        notes.append(f"It is a student, and gave its teacher's answer for {interval(agreement)}.")
    elif original.members and options.format != "onnx":
        notes.append("It is one of the joined encoders. --format onnx holds them all.")
    return export(
        bundle, options.format, options.out, notes=notes, agreement=agreement, int8_by=int8_by
    )


def _distilled(
    teacher: Bundle, student: Bundle, record: RunRecord | None, options: ExportOptions
) -> tuple[Bundle, Estimate]:
    """The student with a classifier that gives the teacher's answers, and how often it does."""
    if classifier_of(teacher).relies_on_patterns(teacher.encoder.pattern_count):
        raise InputError(
            f"--format {options.format} takes one network, which would miss the small patterns "
            "that this model relies on. Use --format onnx, which holds the whole model."
        )
    purpose = f"--format {options.format} takes one network, and fitting that to this joined model"
    images = _real_images(teacher, record, options, needed_for=purpose)
    store = FeatureStore(select_hardware(), quick=True)
    student, agreement = distill_classifier(ready_for(teacher, images), student, images, store)
    if agreement.accuracy >= _LEAST_AGREEMENT:
        return student, agreement
    source = options.images or (record and record.evidence and record.evidence.images)
    words = ["fewlabel", "distill", options.run]
    words += [str(source) if isinstance(source, str | Path) else "IMAGES", "--out", "student"]
    if options.format == "transformers":  # which takes only a ViT
        words += ["--student", options.run]
    raise InputError(
        f"--format {options.format} takes one network, and this model's main encoder gives its "
        f"answer for only {interval(agreement)} of the images, where {_LEAST_AGREEMENT:.0%} is "
        "needed. Use --format onnx, which holds the whole model, or train a student and export "
        f"that: {shell_command(words)}"
    )


def _real_images(
    bundle: Bundle, record: RunRecord | None, options: ExportOptions, *, needed_for: str
) -> Images:
    if options.images is not None:
        return in_sample_order(scan(options.images, tiling=bundle.tiling), 0)
    if not (found := record and find_run_images(record, None, bundle.tiling)):
        raise InputError(
            f"{needed_for} needs real images, and the run's were not found. Give --images."
        )
    return found.training


def summary(result: ExportResult, options: ExportOptions) -> Iterator[str]:
    yield f"Wrote {result.out}, for images of {result.image_size} px."
    if int8 := result.int8:
        yield (
            f"On {int8.images:,} real images, it gives the original's answer for "
            f"{interval(int8.agreement)}, and {int8.change:.1%} of the probability moves."
        )
        yield (
            f"It is {int8.speed_up:.2f} times as fast here, and takes {int8.bytes / 1e6:.1f} MB "
            f"in place of {int8.original_bytes / 1e6:.1f}."
        )
        if not int8.integer_arithmetic:
            yield "Only its weights are integers: computing so was no faster, or lost too much."
    else:
        yield f"Checked against the original: the largest difference is {result.difference:.1e}."
    yield from result.notes

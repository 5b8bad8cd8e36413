"""`export`: a model for other libraries."""

from collections.abc import Iterator
from pathlib import Path

from fewlabel.commands.summaries import interval
from fewlabel.data.images.origins import Images
from fewlabel.data.images.scan import in_sample_order, scan
from fewlabel.errors import InputError
from fewlabel.exporting.export import export, require_new_folder
from fewlabel.models.bundle import Bundle, load_bundle
from fewlabel.options.applying import ExportOptions
from fewlabel.reporting.finding import find_run_images
from fewlabel.results import ExportResult
from fewlabel.storage.record import read_record


def run(options: ExportOptions) -> ExportResult:
    if options.format != "onnx":
        require_new_folder(options.out, Path(options.run).expanduser(), overwrite=options.overwrite)
    bundle = load_bundle(options.run)
    images = _real_images(bundle, options) if options.int8 else None
    return export(
        bundle, options.format, options.out, image_size=options.image_size, int8_by=images
    )


def _real_images(bundle: Bundle, options: ExportOptions) -> Images:
    if not bundle.classifier:
        raise InputError("--int8 is checked by a classifier's answers. Give a run that has one.")
    if options.images is not None:
        return in_sample_order(scan(options.images, tiling=bundle.tiling), 0)
    record = read_record(bundle.folder) if bundle.folder else None
    if not (found := record and find_run_images(record, None, bundle.tiling)):
        raise InputError("--int8 needs real images, and the run's were not found. Give --images.")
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

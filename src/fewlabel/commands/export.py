"""`export`: a model for other libraries."""

from collections.abc import Iterator
from pathlib import Path

from fewlabel.exporting.export import export, require_new_folder
from fewlabel.models.bundle import load_bundle
from fewlabel.options.applying import ExportOptions
from fewlabel.results import ExportResult


def run(options: ExportOptions) -> ExportResult:
    if options.format != "onnx":
        require_new_folder(options.out, Path(options.run).expanduser(), overwrite=options.overwrite)
    bundle = load_bundle(options.run)
    return export(bundle, options.format, options.out, image_size=options.image_size)


def summary(result: ExportResult, options: ExportOptions) -> Iterator[str]:
    yield (
        f"Wrote {result.out}, for images of {result.image_size} px. Checked against the original: "
        f"the largest difference is {result.difference:.1e}."
    )
    yield from result.notes

"""The functions that hand a finished run to others: as a report, or as a model."""

from pathlib import Path

from fewlabel.api.arguments import ImagesArgument, as_images, as_new_file, as_path, as_run
from fewlabel.api.command import command
from fewlabel.errors import InputError, require_extra, some_of
from fewlabel.request import EXPORT_FORMATS
from fewlabel.results import ExportResult, ReportResult
from fewlabel.runtime.run_files import REPORT


@command
def report(
    run: str | Path,
    out: str | Path | None = None,
    *,
    images: ImagesArgument = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> ReportResult:
    """Write a run's report as one HTML file: `report.html` in the run, unless `out` is given."""
    folder = as_run(run)
    page = as_new_file(out, overwrite) or folder / REPORT
    from fewlabel.jobs import report as job
    from fewlabel.runtime.hardware import select_hardware

    source = None if images is None else as_images(images)
    return job.report(folder, source, page, select_hardware(device, precision), overwrite=overwrite)


def export(
    run: str | Path,
    out: str | Path,
    *,
    format: str = "onnx",
    image_size: int | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Write a model for onnxruntime, timm or transformers, and check it against the original."""
    if format not in EXPORT_FORMATS:
        raise InputError(f"There is no --format {format!r}. Use one of {some_of(EXPORT_FORMATS)}.")
    if format == "onnx":
        require_extra("onnx", "onnxruntime", "onnxscript", extra="onnx", purpose="Writing ONNX")
        as_new_file(out, overwrite)
    from fewlabel.jobs import export as job
    from fewlabel.models.bundle import load_bundle

    if format != "onnx":
        job.require_new_folder(as_path(out), overwrite=overwrite)
    return job.export(load_bundle(run), format, as_path(out), image_size=image_size)

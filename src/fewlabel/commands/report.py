"""`report`: a finished run, as one HTML file."""

from collections.abc import Iterator

from fewlabel.errors import InputError
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import saved_tiling
from fewlabel.options.applying import ReportOptions
from fewlabel.options.overwriting import require_not_among
from fewlabel.reporting.finding import find_run_images
from fewlabel.reporting.gallery import open_gallery
from fewlabel.reporting.page import write_report
from fewlabel.results import ReportResult
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import METRICS, REPORT
from fewlabel.storage.record import read_record


@on_first
def run(options: ReportOptions) -> ReportResult:
    folder, out = options.run, options.out or options.run / REPORT
    record = read_record(folder)
    if not record or record.command not in ("fit", "pretrain", "distill"):
        raise InputError(f"{folder} is not a run. Give the folder that `fit` or `pretrain` wrote.")
    if not record.result:
        raise InputError(
            f"The run in {folder} is unfinished, or it collapsed. Its command, run again, resumes "
            f"it or says why not; its curves so far are in {METRICS}."
        )
    images = find_run_images(record, options.images, saved_tiling(folder))
    is_lost = images is None and not record.of_embeddings
    if is_lost and out.exists() and not options.overwrite:
        raise InputError(
            f"The run's images were not found, so {out} would lose its pictures. Give --images, "
            "or add --overwrite."
        )
    if is_lost:
        say("The run's images were not found, so the report has no pictures. Give --images.")
    require_not_among(out, images.every if images else {})
    store = FeatureStore(select_hardware(options.device, options.precision), quick=True)
    gallery = open_gallery(folder, images, store) if images else None
    write_report(folder, record, out, gallery)
    return ReportResult(str(out), out.stat().st_size)


def summary(result: ReportResult, options: ReportOptions) -> Iterator[str]:
    yield f"Wrote {result.out} ({result.bytes / 1e6:.1f} MB)."

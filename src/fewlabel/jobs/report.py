"""`report`: a finished run, as one HTML file."""

from pathlib import Path

from fewlabel.data.images.origins import Collection, Images
from fewlabel.data.images.scan import in_sample_order, scan
from fewlabel.errors import InputError
from fewlabel.features.store import Embedder
from fewlabel.models.bundle import load_bundle
from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.page import render
from fewlabel.results import ReportResult
from fewlabel.runtime.files import atomic
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import METRICS, read_record

_SECONDS, _BUDGET_SHARE = 12.0, 0.03


def report(
    folder: Path, source: Collection | None, out: Path, hardware: Hardware, *, overwrite: bool
) -> ReportResult:
    record = read_record(folder)
    if record.get("options", {}).get("command") not in ("fit", "pretrain"):
        raise InputError(f"{folder} is not a run. Give the folder that `fit` or `pretrain` wrote.")
    if "result" not in record:
        raise InputError(
            f"The run in {folder} is unfinished, or it collapsed. Its command, run again, resumes "
            f"it or says why not; its curves so far are in {METRICS}."
        )
    earlier = record.get("evidence", {}).get("images")
    if source is None and earlier and Path(earlier).exists():
        source = Path(earlier)
    if source is None and out.exists() and not overwrite:
        raise InputError(
            f"The run's images were not found, so {out} would lose its pictures. Give --images, "
            "or add --overwrite."
        )
    if source is None:
        say("The run's images were not found, so the report has no pictures. Give --images.")
        _save(out, render(folder, None))
    else:
        embedder = Embedder(load_bundle(folder), hardware, {})
        embedder.recall(folder)
        write_report(
            folder, embedder, in_sample_order(scan(source), record["options"]["--seed"]), out
        )
    return ReportResult(str(out), out.stat().st_size)


def report_seconds(budget_seconds: float) -> float:
    return min(_SECONDS, _BUDGET_SHARE * budget_seconds)


def write_report(
    folder: Path, embedder: Embedder, images: Images, out: Path, seconds: float = _SECONDS
) -> None:
    """With fewer `seconds` it shows fewer images. Any first part of `images` is an even sample."""
    _save(out, render(folder, Gallery(embedder, images, seconds)))


def _save(out: Path, page: str) -> None:
    with atomic(out) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")  # names may not be Unicode

"""Writing a finished run's report from its record and its images."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fewlabel.data.images.origins import Images
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import load_bundle
from fewlabel.pipeline.evidence import Evidence, HeadExamples
from fewlabel.pipeline.planner import REPORT_SECONDS
from fewlabel.pipeline.record import RunRecord
from fewlabel.reporting import charts
from fewlabel.reporting.gallery import Gallery, Picture
from fewlabel.reporting.verdict import verdict
from fewlabel.reporting.views import training_views
from fewlabel.results import EMBEDDING_SIZE, FitResult
from fewlabel.runtime.files import atomic
from fewlabel.runtime.run_files import METRICS
from fewlabel.train.metrics import read_metrics

_TEMPLATES = Environment(
    loader=PackageLoader("fewlabel.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["percent"] = "{:.0%}".format
_TEMPLATES.filters["thousands"] = "{:,}".format


def write_report(
    folder: Path,
    record: RunRecord,
    out: Path,
    images: Images | None,  # any first part is an even sample; without them, it has no pictures
    store: FeatureStore,
    seconds: float = REPORT_SECONDS,  # with fewer, it shows fewer images
) -> None:
    gallery = None
    if images:
        bundle = load_bundle(folder)
        bundle.require_compatible(images)
        gallery = Gallery(store, bundle, images, seconds)
    page = _render(folder, record, gallery)
    with atomic(out) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")  # names may not be Unicode


def _render(folder: Path, record: RunRecord, gallery: Gallery | None) -> str:
    result, evidence = record.result, record.evidence or Evidence()
    assert result
    fitted = result if isinstance(result, FitResult) else None
    return _TEMPLATES.get_template("report.html").render(
        name=folder.resolve().name,
        result=result,
        fitted=fitted,
        of_embeddings=fitted and fitted.start.image_size == EMBEDDING_SIZE,
        recipe=record.recipe,
        verdict=verdict(result, evidence),
        classes=fitted and charts.class_rows(fitted, evidence),
        confusion=charts.confusion(evidence.tested or evidence.held_out),
        learning_curve=fitted and charts.learning_curve(fitted.learning_curve),
        curves=list(charts.training_curves(read_metrics(folder / METRICS))),
        doubts=list(_doubts(evidence, gallery)) if evidence.held_out else None,
        shown=gallery and _pictures(record, gallery),
    )


def _doubts(evidence: Evidence, gallery: Gallery | None) -> Iterator[Picture]:
    found = gallery.pictures(doubt.path for doubt in evidence.doubts) if gallery else {}
    for doubt in evidence.doubts:
        yield replace(
            found.get(doubt.path, Picture("", doubt.path)),
            label=f"labelled {doubt.label}",
            detail=f"looks like {doubt.likely} ({doubt.confidence:.0%})",
        )


def _pictures(record: RunRecord, gallery: Gallery) -> dict[str, Any]:
    examples = (record.training and record.training.examples) or HeadExamples("", [])
    return {
        "count": len(gallery.pool.names),
        "heat_maps": list(gallery.heat_maps()),
        "least_certain": gallery.least_certain(),
        "atlas": gallery.atlas(),
        "views": list(training_views(record, gallery)),
        "example_kind": examples.kind,
        "examples": [list(gallery.pictures(row).values()) for row in examples.rows],
        "masked_neighbours": list(gallery.masked_neighbours()),
    }

"""From a finished run's record, and its gallery if the images are at hand, to the page."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import TypeAdapter

from fewlabel.reporting import charts
from fewlabel.reporting.evidence import Evidence, HeadExamples
from fewlabel.reporting.gallery import Gallery, Picture
from fewlabel.reporting.verdict import verdict
from fewlabel.reporting.views import training_views
from fewlabel.results import FitResult, PretrainResult
from fewlabel.runtime.run_files import METRICS, read_record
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


def render(folder: Path, gallery: Gallery | None) -> str:
    record = read_record(folder)
    evidence = TypeAdapter(Evidence).validate_python(record.get("evidence", {}))
    kind: Any = FitResult if record["options"]["command"] == "fit" else PretrainResult
    result: FitResult | PretrainResult = TypeAdapter(kind).validate_python(record["result"])
    fitted = result if isinstance(result, FitResult) else None
    return _TEMPLATES.get_template("report.html").render(
        name=folder.resolve().name,
        result=result,
        fitted=fitted,
        recipe=record.get("recipe"),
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


def _pictures(record: dict[str, Any], gallery: Gallery) -> dict[str, Any]:
    saved = record.get("training", {}).get("exhibit")
    exhibit = HeadExamples(**saved) if saved else HeadExamples("", [])
    return {
        "count": len(gallery.pool.names),
        "heat_maps": list(gallery.heat_maps()),
        "least_certain": gallery.least_certain(),
        "atlas": gallery.atlas(),
        "views": list(training_views(record, gallery)),
        "exhibit_kind": exhibit.kind,
        "exhibit": [list(gallery.pictures(row).values()) for row in exhibit.rows],
        "masked_neighbours": list(gallery.masked_neighbours()),
    }

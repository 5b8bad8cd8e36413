"""Writing a finished run's report from its record and its images."""

import re
import string
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from fewlabel.data.label_syntax import NO_CLASS
from fewlabel.errors import counted
from fewlabel.reporting import classes, training
from fewlabel.reporting.atlas import draw_atlas
from fewlabel.reporting.gallery import Gallery, Picture
from fewlabel.reporting.heat_maps import heat_maps
from fewlabel.reporting.verdict import next_steps, percent, verdict
from fewlabel.results import FitResult, PretrainResult
from fewlabel.runtime.files import atomic
from fewlabel.runtime.run_files import METRICS
from fewlabel.storage.evidence import Evidence, read_audit, today, with_verdict
from fewlabel.storage.record import RunRecord
from fewlabel.tasks import task_of
from fewlabel.train.metrics import read_metrics

_WORD_ENDS = re.compile(r"(?<=[_/;])|(?<=[a-z])(?=[A-Z][a-z])")


def write_report(folder: Path, record: RunRecord, out: Path, gallery: Gallery | None) -> None:
    """Without a `gallery`, the report has no pictures."""
    result, evidence = record.result, record.evidence or Evidence()
    assert result
    audit = read_audit(folder, record.data)
    fitted = with_verdict(result, evidence, audit) if isinstance(result, FitResult) else None
    is_encoder = isinstance(result, PretrainResult)
    page = _TEMPLATES.get_template("report.html").render(
        name=folder.resolve().name,
        about=dict(_about(record, evidence)),
        result=result,
        fitted=fitted,
        audit=audit,
        verdict=verdict(fitted or result, audit),
        steps=next_steps(
            fitted or result, folder, record, gallery.source if gallery else None, audit
        ),
        lacks_images=not (gallery or record.of_embeddings),
        is_early=record.sources is None and record.command != "distill",
        colours=gallery and gallery.viewer.explanation(),
        judged=fitted and _class_sections(fitted, record, evidence, gallery),
        atlas=gallery and draw_atlas(gallery),
        curves=list(training.training_curves(read_metrics(folder / METRICS))),
        views=gallery and list(training.training_views(record, gallery)),
        masked=gallery and is_encoder and list(training.masked_neighbours(gallery)),
    )
    with atomic(out) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")  # names may not be Unicode


def _about(record: RunRecord, evidence: Evidence) -> Iterator[tuple[str, str]]:
    """What a reader who has only the report must be told, each under its title."""
    result, sources = record.result, record.sources
    assert result
    place = (sources and sources.images) or evidence.images
    kind = "embedding" if record.of_embeddings else "image"
    amount = f"{kind}s" if isinstance(result, PretrainResult) else counted(result.images, kind)
    yield "Collection", f"{amount} in {place}" if place else f"{amount} that were given in memory"
    if isinstance(result, FitResult):
        source = f", from {Path(sources.labels).name}" if sources and sources.labels else ""
        kinds = "one class" if len(result.counts) == 1 else f"{len(result.counts):,} classes"
        yield "Labels", f"{result.labelled:,} in {kinds}{source}"
    if not record.of_embeddings:
        start = record.options.get("--init", "none")
        method = record.recipe["method"].upper() if record.recipe else "distillation"
        steps = f", after {counted(result.steps, 'step')} of {method}" if result.steps else ""
        yield "Model", ("A network with random weights" if start == "none" else start) + steps
    fitted = f"Fitted on {evidence.date}. " if evidence.date else ""
    yield "Date", f"{fitted}Report written on {today()}, by fewlabel."


def _class_sections(
    result: FitResult, record: RunRecord, evidence: Evidence, gallery: Gallery | None
) -> dict[str, Any]:
    task, answers = task_of(result), record.answers or []
    counts = evidence.tested or evidence.held_out
    ranked = classes.ranked_confusions(counts, task.syntax)
    found = gallery.pictures(doubt.path for doubt in evidence.doubts) if gallery else {}
    doubts = [
        replace(
            found.get(doubt.path, Picture("", doubt.path)),
            label=f"labelled {doubt.label},",
            detail=f"looks like {task.syntax.difference(doubt.label, doubt.likely)}",
        )
        for doubt in evidence.doubts
    ]
    labelled = set(record.sources.labelled if record.sources else ())
    return {
        "is_tested": bool(result.recall_intervals),
        "classes": classes.class_rows(result, counts, ranked),
        "learning_curve": training.learning_curve(result.learning_curve, task.wording.score),
        "confusion_count": len(ranked),
        "mistakes": classes.pictured_mistakes(ranked, answers, gallery),
        "matrix": task.syntax.is_exclusive and classes.confusion_matrix(counts),
        "heat_maps": gallery and list(heat_maps(gallery, answers, ranked)),
        "doubts": doubts,
        "doubt_count": evidence.doubt_count,
        "least_certain": gallery and gallery.least_certain(labelled),
        "strangest": gallery and result.is_of_one_class and gallery.strangest(labelled),
    }


def _with_code(text: str) -> Markup:
    """A message for the terminal, with what it has in backticks set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _breakable(name: str) -> Markup:
    """A name that wraps only if no line can hold it, and then as Annual|Crop or leaf_|rust."""
    words = Markup("<wbr>").join(_WORD_ENDS.split(name))
    return Markup("<bdi>{}</bdi>").format(words)


def _shortened(name: str, length: int = 26) -> str:
    """A name without its middle, since long names often differ only at one end."""
    half = (length - 1) // 2
    return name if len(name) <= length else f"{name[:half]}…{name[-half:]}"


def letters(number: int) -> str:
    """A, B, …, Z, AA, …, from 0. Unlike a number, it is not taken for a class's own name."""
    before, last = divmod(number, 26)
    return (letters(before - 1) if before else "") + string.ascii_uppercase[last]


_TEMPLATES = Environment(
    loader=PackageLoader("fewlabel.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(NO_CLASS=NO_CLASS, counted=counted)
_TEMPLATES.filters.update(
    percent=percent,
    with_code=_with_code,
    breakable=_breakable,
    shortened=_shortened,
    letters=letters,
    thousands="{:,}".format,
)

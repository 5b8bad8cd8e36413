"""Writing a finished run's report from its record and its images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fewlabel.classify.estimate import Tally
from fewlabel.reporting import multi_label, wording
from fewlabel.reporting.atlas import draw_atlas
from fewlabel.reporting.classes import class_rows
from fewlabel.reporting.confusions import confusion_matrix, ranked_confusions
from fewlabel.reporting.curves import learning_curve, training_curves
from fewlabel.reporting.doubts import doubtful_labels
from fewlabel.reporting.examples import example_strips
from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.heat_maps import heat_maps
from fewlabel.reporting.masking import masked_neighbours
from fewlabel.reporting.mistakes import pictured_mistakes
from fewlabel.reporting.steps import next_steps
from fewlabel.reporting.uncertain import least_certain
from fewlabel.reporting.verdict import verdict
from fewlabel.reporting.views import training_views
from fewlabel.results import FitResult
from fewlabel.runtime.files import atomic
from fewlabel.runtime.run_files import METRICS
from fewlabel.storage.evidence import Answer, Evidence, HeadExamples, with_verdict
from fewlabel.storage.record import RunRecord
from fewlabel.tasks import MULTI_LABEL, SINGLE_LABEL, task_of
from fewlabel.train.metrics import read_metrics

_TEMPLATES = Environment(
    loader=PackageLoader("fewlabel.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    percent=wording.percent,
    shortened=wording.shortened,
    letters=wording.letters,
    thousands="{:,}".format,
)


def write_report(folder: Path, record: RunRecord, out: Path, gallery: Gallery | None) -> None:
    """Without a `gallery`, the report has no pictures."""
    result, evidence = record.result, record.evidence or Evidence()
    assert result
    fitted = with_verdict(result, evidence) if isinstance(result, FitResult) else None
    page = _TEMPLATES.get_template("report.html").render(
        name=folder.resolve().name,
        result=result,
        recipe=record.recipe,
        verdict=verdict(fitted or result),
        steps=next_steps(fitted or result, folder, record, gallery.source if gallery else None),
        curves=list(training_curves(read_metrics(folder / METRICS))),
        fitted=fitted,
        of_embeddings=record.of_embeddings,
        judged=fitted and _judgement(fitted, record, gallery),
        shown=gallery and _collection(record, gallery),
    )
    with atomic(out) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")  # names may not be Unicode


def _class_sections(
    result: FitResult, counts: Tally, answers: Sequence[Answer], gallery: Gallery | None
) -> dict[str, Any]:
    ranked = ranked_confusions(counts)
    classes = class_rows(result, counts, ranked)
    return {
        "sections": ("classes", "mistakes", "matrix"),
        "classes": classes,
        "matrix": confusion_matrix(counts),
        "mistakes": pictured_mistakes(ranked, classes, answers, gallery),
        "ranked": ranked,
    }


# Each gives its templates, what they show, and the wrong answers in the order to explain them in.
_CLASS_SECTIONS = {SINGLE_LABEL: _class_sections, MULTI_LABEL: multi_label.class_sections}


def _judgement(result: FitResult, record: RunRecord, gallery: Gallery | None) -> dict[str, Any]:
    """For the sections on the classifier."""
    evidence, answers = record.evidence or Evidence(), record.answers or []
    task, counts = task_of(result), evidence.tested or evidence.held_out
    own = _CLASS_SECTIONS[task](result, counts, answers, gallery)
    labelled = set(record.sources.labelled if record.sources else ())
    return own | {
        "source": "the test images" if result.recall_intervals else "the held-out labels",
        "learning_curve": learning_curve(result.learning_curve, task.wording.score),
        "heat_maps": gallery and list(heat_maps(gallery, answers, own["ranked"])),
        "least_certain": gallery and least_certain(gallery, labelled),
        "doubts": doubtful_labels(evidence, gallery, task.syntax) if evidence.held_out else None,
        "doubt_count": evidence.doubt_count,
    }


def _collection(record: RunRecord, gallery: Gallery) -> dict[str, Any]:
    """For the sections on the images and on what was learnt from them."""
    examples = (record.training and record.training.examples) or HeadExamples("", [])
    return {
        "colours": gallery.viewer.explanation(),
        "knows_sets": record.sources is not None or record.command == "distill",
        "atlas": draw_atlas(gallery),
        "views": list(training_views(record, gallery)),
        "example_kind": examples.kind,
        "examples_over_time": bool(examples.earlier),
        "examples": list(example_strips(examples, gallery)),
        "masked_neighbours": list(masked_neighbours(gallery)),
    }

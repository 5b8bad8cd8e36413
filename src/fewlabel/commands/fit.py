"""`fit`: a classifier from images and a few labels."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fewlabel.classify.advice import command_for
from fewlabel.commands.summaries import comparison, interval, skipped_summary
from fewlabel.data.images.origins import are_embeddings
from fewlabel.data.labels.values import as_known
from fewlabel.errors import InputError, counted, first_line, some_of
from fewlabel.index.planner import report_seconds
from fewlabel.options.learning import FitOptions
from fewlabel.pipeline.fit import Finished, fit
from fewlabel.pipeline.run import Run, open_run, working_in
from fewlabel.reporting.finding import RunImages
from fewlabel.reporting.gallery import Gallery, open_gallery
from fewlabel.reporting.page import write_report
from fewlabel.reporting.verdict import what_was_learnt
from fewlabel.results import EMBEDDING_SIZE, FitResult
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import REPORT
from fewlabel.storage.evidence import Evidence, with_verdict
from fewlabel.tasks import task_for, task_of

_MOST_ROWS = 10


def run(options: FitOptions) -> FitResult:
    with working_in(options.out):
        opened = open_run("fit", options, options.out)
        finished = None
        if isinstance(result := opened.folder.record.result, FitResult):
            say(f"The run in {options.out} is already finished.")
            result = with_verdict(result, opened.folder.record.evidence or Evidence())
        else:
            finished = _fit(opened, options)
            result = finished.result
        report = _report(opened, finished, wanted=options.report)
    return replace(result, model=str(options.out), report=report)


def _fit(opened: Run, options: FitOptions) -> Finished:
    labelled, weights = opened.inputs.labelled, options.class_weights
    assert labelled
    classes = labelled.counts()
    if weights:
        task_for(labelled.syntax).require("--class-weights")
    if isinstance(weights, Mapping):
        weights = {as_known(str(name), classes): weight for name, weight in weights.items()}
        if unknown := sorted(weights.keys() - classes.keys()):
            raise InputError(
                f"--class-weights names {some_of(unknown)}, which no label has. "
                f"Use {some_of(classes)}."
            )
    say(
        f"Found {len(opened.inputs.images):,} images, and {len(labelled):,} labels "
        f"in {len(classes):,} {'class' if len(classes) == 1 else 'classes'}."
    )
    return fit(opened, labelled, replace(options, class_weights=weights))


@on_first
def _report(opened: Run, finished: Finished | None, *, wanted: bool) -> str | None:
    """The report's path. It is written now if it is wanted and missing."""
    folder, inputs = opened.folder, opened.inputs
    page, seconds = folder.path / REPORT, report_seconds(opened.settings.length.budget.seconds)
    if wanted and inputs.labelled and not page.exists():
        found = RunImages(inputs.images, inputs.every_image, inputs.source)
        try:
            gallery = None
            if finished and finished.collection and not are_embeddings(inputs.images):
                gallery = Gallery(opened.store, finished.model, found, finished.collection, seconds)
            elif not are_embeddings(inputs.images):
                gallery = open_gallery(folder.path, found, opened.store)
            write_report(folder.path, folder.record, page, gallery)
        except Exception as error:  # whatever it is, it must not hide a finished run's result
            warn_of_failed_report(error)
    return str(page) if page.exists() else None


def warn_of_failed_report(error: Exception) -> None:
    say(f"The model is saved, but not its report ({first_line(error)}). Try `fewlabel report`.")


def summary(result: FitResult, options: object) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    classes = ", ".join(f"{name} ({count:,})" for name, count in result.counts.items())
    yield f"{result.images:,} images, {result.labelled:,} labelled. Classes: {classes}"
    yield result.verdict
    if not result.is_of_one_class:
        yield from comparison(result.start, result.learnt, prefix=task_of(result).wording.prefix)
    elif result.test and result.test.auroc is not None:
        yield f"The AUROC of its anomaly score is {result.test.auroc:.3f}."
    if result.start.image_size == EMBEDDING_SIZE:
        yield "The model has no encoder: give `predict` embeddings from the same one as these."
    else:
        yield what_was_learnt(result)
    yield from _estimates(result)
    yield from result.notes
    if advice := result.advice:
        yield f"Next: {advice.text}"
        embeddings, flags = result.start.image_size == EMBEDDING_SIZE, task_of(result).wording.flags
        yield f"  {command_for(advice, embeddings=embeddings, flags=flags)}"
    yield f"Model: {result.model}"
    if result.report:
        yield f"Report: {result.report}"


def _estimates(result: FitResult) -> Iterator[str]:
    if result.balanced_estimate:
        yield f"If classes were equally common: {interval(result.balanced_estimate)}"
    yield from task_of(result).class_summary(result, _MOST_ROWS)
    if len(points := result.learning_curve) > 1:
        shown = ", ".join(f"{point.accuracy:.0%} from {point.labels:,}" for point in points)
        yield f"By the number of labels: {shown}."
    if result.estimate and result.random_labels == result.labelled:
        yield "The labels are a random sample of the collection."
    elif result.estimate and not result.test:
        yield "Not all labels were drawn at random, so they may not be typical of the collection."
    if doubts := result.doubtful_labels:
        yield f"{counted(len(doubts), 'doubtful label')}, the most doubtful first:"
        for doubt in doubts[:_MOST_ROWS]:
            likely = task_of(result).syntax.difference(doubt.label, doubt.likely)
            yield f"  {doubt.path}: {doubt.label}, but it looks like {likely}"
        if doubts[_MOST_ROWS:]:
            yield f"  and {len(doubts) - _MOST_ROWS:,} more, which --json lists"

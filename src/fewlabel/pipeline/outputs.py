"""The last stage: a run's result, its notes, its test predictions and the report's evidence."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fewlabel.classify.final import FittedClassifier
from fewlabel.data.cache.stream import readable
from fewlabel.data.images.origins import are_embeddings
from fewlabel.data.labels.columns import RANDOM
from fewlabel.data.labels.kin import dicom_file
from fewlabel.data.labels.labelled import Labelled
from fewlabel.data.scenes.cutting import large_image_notes
from fewlabel.errors import counted, some_of
from fewlabel.features.predict import write_predictions
from fewlabel.index.backbones import Start
from fewlabel.index.planner import checking_seconds
from fewlabel.pipeline.inputs import CONTENTS, Inputs
from fewlabel.pipeline.run import Run
from fewlabel.pipeline.scoring import Selection, Tested
from fewlabel.results import Doubt, FitResult, skipped_list
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.run_files import LEARNT_MODEL, TEST_PREDICTIONS
from fewlabel.storage.evidence import (
    Answer,
    Evidence,
    by_class,
    some_answers,
    tallied,
    with_verdict,
)
from fewlabel.storage.plan import Plan
from fewlabel.tasks import Task

_MOST_DOUBTS = 24


def save_fit_result(
    run: Run,
    start: Start,
    plan: Plan,
    selection: Selection,
    fitted: FittedClassifier,
    tested: Tested,
) -> FitResult:
    inputs, folder, labelled = run.inputs, run.folder, selection.labelled
    skipped, training = run.store.skipped, folder.record.training
    if training is None:
        skipped = skipped | _unreadable(inputs, start, checking_seconds(plan.length.budget))
    kept_start = selection.kept is selection.start
    assert inputs.labelled
    task, doubts, answers = selection.task, _doubts(labelled, fitted), tested.predictions
    truth = inputs.test.of(answers.paths) if answers and inputs.test else []
    on_test = by_class(task, answers.paths, truth, answers.labels) if answers else []
    held_out = _held_out(task, labelled, fitted)
    result = FitResult(
        classes=list(labelled.counts()),
        images=len(inputs.images.keys() - skipped.keys()),
        labelled=len(labelled),
        estimate=tested.kept.estimate,
        test=tested.kept.test,
        skipped=skipped_list(skipped),
        counts=labelled.counts(),
        kept="start" if kept_start else "learnt",
        start=tested.kept if kept_start or not tested.other else tested.other,
        learnt=tested.other if kept_start else tested.kept,
        steps=training.steps if training else 0,
        notes=[
            *inputs.notes,
            *large_image_notes(inputs.images, tested.kept.image_size),
            *label_count_notes(inputs.labelled, plan),
            *tested.notes,
            *_estimate_notes(task, inputs, labelled, fitted),
            *_start_notes(start, inputs.test),
        ],
        model=str(folder.path),
        recall=tested.kept.recall,
        estimated_recall={name: own.accuracy for name, own in fitted.recall.items()} or None,
        learning_curve=fitted.curve,
        unlabelled_used=fitted.unlabelled,
        votes=selection.votes(),
        balanced_estimate=fitted.balanced_estimate,
        estimated_recall_intervals=fitted.recall,
        doubtful_labels=doubts,
        random_labels=fitted.random,
        multi_label=task.details(fitted, answers, truth),
    )
    evidence = Evidence(
        inputs.path,
        tallied(held_out),
        tallied(on_test),
        doubts[:_MOST_DOUBTS],
        len(doubts),
        labelled.is_grouped,
    )
    result = with_verdict(result, evidence)
    save_test_predictions(folder.path, inputs, tested)
    shown = some_answers(on_test or held_out)
    folder.save_stage(evidence=evidence, sources=inputs.sources, answers=shown, result=result)
    if not kept_start:  # the same encoder is now in the run's folder itself
        on_first(shutil.rmtree)(folder.path / LEARNT_MODEL)
    return result


def save_test_predictions(folder: Path, inputs: Inputs, tested: Tested) -> None:
    if predictions := tested.predictions:
        paths = [name.removeprefix(inputs.test_prefix) for name in predictions.paths]
        write_predictions(
            folder / TEST_PREDICTIONS, replace(predictions, paths=paths, probabilities={})
        )


def label_count_notes(given: Labelled, plan: Plan) -> Iterator[str]:
    if plan.label_count < len(given):
        yield (
            f"The budget covers {plan.label_count:,} of the {len(given):,} labels, taken evenly "
            "from the classes. A longer --budget uses more."
        )


def _estimate_notes(
    task: Task, inputs: Inputs, used: Labelled, fitted: FittedClassifier
) -> Iterator[str]:
    given, test = inputs.labelled or used, inputs.test
    if lost := sorted(given.counts().keys() - used.counts().keys()):
        yield f"No labelled image of {some_of(lost)} is readable, so the model lacks them."
    yield from task.notes(used, fitted, len(inputs.unlabelled))
    if used.kin:
        groups = set(used.related(used.images) or ())
        is_dicom = any(dicom_file(name, origin) for name, origin in used.images.items())
        kin = "Each patient's images" if is_dicom else "Windows that touch"
        yield (
            f"{kin} are held out together: the "
            f"{len(used):,} labels make {counted(len(groups), 'group')}."
        )
    if used.groups and test and not test.groups:
        yield "The test images have no column group, so they may be related to the labelled ones."
    if test and {*test.chosen.values()} - {RANDOM}:
        yield "The test images were not drawn evenly, so their score is not the collection's."
    if copies := fitted.copies + len(used.copies.keys() & used.images.keys()):
        yield (
            f"{copies:,} of the labelled images are copies or near copies of others. The estimate "
            "holds them out together, and they count for less."
        )


def _start_notes(start: Start, test: Labelled | None) -> Iterator[str]:
    if start.pretrained and start.pretrained.uses_labels:
        yield "The start was trained on labels. If on these, the estimate is too high."
    if start.pretrained and start.pretrained.classifier:
        seen = " It learnt from any test images that were among its own, unlabelled."
        yield (
            "The start is an earlier fit's. The estimate does not repeat its choices."
            f"{seen if test else ''}"
        )


def _held_out(task: Task, labelled: Labelled, fitted: FittedClassifier) -> list[Answer]:
    names = list(labelled.images)
    paths = [names[row] for row, _ in fitted.predicted]
    return by_class(task, paths, labelled.of(paths), (name for _, name in fitted.predicted))


def _doubts(labelled: Labelled, fitted: FittedClassifier) -> list[Doubt]:
    names = list(labelled.images)
    return [
        Doubt(names[row], labelled.labels[names[row]], likely, confidence)
        for row, likely, confidence in fitted.doubts
    ]


@on_first
def _unreadable(inputs: Inputs, start: Start, seconds: float) -> dict[str, str]:
    """The broken images of a run that did not learn, and so read few. Only if that is quick."""
    images, earlier = inputs.images, start.record
    keys = ("images", CONTENTS)
    if (
        earlier
        and earlier.result
        and all(earlier.data.get(k) == inputs.fingerprints[k] for k in keys)
    ):
        return {each.path: each.reason for each in earlier.result.skipped if each.path in images}
    skipped: dict[str, str] = {}
    if start.survey.is_quick(len(images)) and not are_embeddings(images):
        readable(images, start.bands, skipped, deadline=time.monotonic() + seconds)
    return skipped

"""The last stage: a run's result, its notes, its test predictions and the report's evidence."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fewlabel.classify.final import FittedClassifier
from fewlabel.data.columns import CONFIRMED_TOGETHER, RANDOM
from fewlabel.data.labels.kin import dicom_file
from fewlabel.data.labels.labelled import Labelled
from fewlabel.data.scenes.cutting import large_image_notes
from fewlabel.errors import counted, some_of
from fewlabel.features.predict import write_predictions
from fewlabel.models.bundle import Bundle
from fewlabel.pipeline.copies import conflicting_copies
from fewlabel.pipeline.inputs import Inputs
from fewlabel.pipeline.label_step import Fitted
from fewlabel.pipeline.run import Run
from fewlabel.pipeline.scoring import Tested
from fewlabel.results import FitResult, skipped_list
from fewlabel.runtime.run_files import TEST_PREDICTIONS
from fewlabel.storage.evidence import (
    Answer,
    Evidence,
    by_class,
    some_answers,
    tallied,
    today,
    with_verdict,
)
from fewlabel.storage.record import read_record
from fewlabel.tasks import Task, task_for

_MOST_DOUBTS, _MOST_NAMED = 24, 5


def save_fit_result(run: Run, model: Bundle, step: Fitted, tested: Tested) -> FitResult:
    inputs, folder, labelled, fitted = run.inputs, run.folder, step.labelled, step.judged
    skipped, training = run.store.skipped, folder.record.training
    task, doubts, answers = task_for(labelled.syntax), step.doubts, tested.predictions
    truth = inputs.test.of(answers.paths) if answers and inputs.test else []
    on_test = by_class(task, answers.paths, truth, answers.labels) if answers else []
    held_out = _held_out(task, labelled, fitted)
    result = FitResult(
        classes=list(fitted.classifier.classes),
        images=len(inputs.images.keys() - skipped.keys()),
        labelled=len(labelled),
        estimate=tested.model.estimate,
        test=tested.model.test,
        skipped=skipped_list(skipped),
        counts=labelled.counts(),
        kept="learnt" if tested.start else "start",
        start=tested.start or tested.model,
        learnt=tested.model if tested.start else None,
        steps=training.steps if training else 0,
        notes=[
            *inputs.notes,
            *large_image_notes(inputs.images, model.image_size),
            *_budget_notes(inputs, labelled, skipped),
            *tested.notes,
            *_estimate_notes(task, inputs, labelled, fitted),
            *_learning_notes(run, model),
        ],
        model=str(folder.path),
        recall=tested.model.recall,
        estimated_recall={name: own.accuracy for name, own in fitted.recall.items()} or None,
        learning_curve=fitted.curve,
        unlabelled_used=fitted.unlabelled,
        votes=step.votes if model.members else [],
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
        fitted.shares,
        today(),
    )
    result = with_verdict(result, evidence)
    save_test_predictions(folder.path, inputs, tested)
    shown = some_answers(on_test or held_out)
    folder.save_stage(evidence=evidence, sources=inputs.sources, answers=shown, result=result)
    return result


def save_test_predictions(folder: Path, inputs: Inputs, tested: Tested) -> None:
    if predictions := tested.predictions:
        paths = [name.removeprefix(inputs.test_prefix) for name in predictions.paths]
        write_predictions(
            folder / TEST_PREDICTIONS, replace(predictions, paths=paths, probabilities={})
        )


def _budget_notes(inputs: Inputs, used: Labelled, skipped: dict[str, str]) -> Iterator[str]:
    assert inputs.labelled
    if len(used) < (readable := len(inputs.labelled.images.keys() - skipped.keys())):
        yield (
            f"The budget covers {len(used):,} of the {readable:,} labels, taken evenly from the "
            "classes. A longer --budget uses more."
            if used.is_varied
            else f"An even sample of {len(used):,} of the {readable:,} labels was used."
        )


def _estimate_notes(
    task: Task, inputs: Inputs, used: Labelled, fitted: FittedClassifier
) -> Iterator[str]:
    given, test = inputs.labelled or used, inputs.test
    if lost := sorted(given.counts().keys() - used.counts().keys()):
        yield f"No labelled image of {some_of(lost)} is readable, so the model lacks them."
    yield from task.notes(used, fitted)
    if used.kin:
        groups = set(used.related(used.images) or ())
        is_dicom = any(dicom_file(name, origin) for name, origin in used.images.items())
        kin = "Each patient's images" if is_dicom else "Windows that touch"
        yield (
            f"{kin} are held out together: the "
            f"{len(used):,} labels make {counted(len(groups), 'group')}."
        )
    has_groups = any(not own.startswith(CONFIRMED_TOGETHER) for own in used.groups.values())
    if has_groups and test and not test.groups:
        yield "The test images have no column group, so they may be related to the labelled ones."
    if test and {*test.chosen.values()} - {RANDOM}:
        yield "The test images were not drawn evenly, so their score is not the collection's."
    if copies := len(used.copies.keys() & used.images.keys()):
        yield (
            f"{copies:,} of the labelled images are copies or near copies of others. The estimate "
            "holds them out together, and they count for less."
        )
    if conflicts := conflicting_copies(used):
        named = (
            ", ".join(f"{name} is {used.labels[name]!r}" for name in group[:_MOST_NAMED])
            for group in conflicts[:_MOST_NAMED]
        )
        yield (
            f"Warning: the copies of {counted(len(conflicts), 'image')} have different labels: "
            f"{'; '.join(named)}. Correct those labels, and fit again."
        )


def _learning_notes(run: Run, model: Bundle) -> Iterator[str]:
    training, init = run.folder.record.training, run.settings.init
    if training and training.collapse:
        yield "Warning: adapting the network to your images failed, so it is used as it came."
    if model.uses_labels:
        yield "The --init model was trained on labels. If on these, the estimate is too high."
    if run.inputs.test and init and read_record(Path(init).expanduser()):
        yield "The --init run saw any test images that were among its own."


def _held_out(task: Task, labelled: Labelled, fitted: FittedClassifier) -> list[Answer]:
    names = list(labelled.images)
    paths = [names[row] for row, _ in fitted.predicted]
    return by_class(task, paths, labelled.of(paths), (name for _, name in fitted.predicted))

"""`fit`: learn from all the images, then keep whichever encoder serves the labels better."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import Collapsed, InputError, first_line, some_of
from fewlabel.features.store import Embedder
from fewlabel.jobs.augmentation import with_suited_views
from fewlabel.jobs.classifier import Assessed
from fewlabel.jobs.last_block import last_block_recipe, learn_last_block
from fewlabel.jobs.learning import Training, check_recipe, check_unused_images, learn
from fewlabel.jobs.report import report_seconds, write_report
from fewlabel.jobs.run import Run
from fewlabel.jobs.scoring import Candidate, Judge
from fewlabel.models.bundle import Bundle, load_bundle, save_bundle
from fewlabel.reporting.evidence import Doubt, Evidence, tally
from fewlabel.request import Request
from fewlabel.results import FitResult, skipped_list
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import LEARNT_MODEL, REPORT, locked

_MOST_DOUBTS = 24


def fit(request: Request) -> FitResult:
    assert request.out
    with locked(request.out):
        return _fit(Run(request))


def _fit(run: Run) -> FitResult:
    out, inputs = run.folder.path, run.inputs
    assert inputs.labelled
    if finished := run.recall_result(FitResult):
        if run.request.report and not (out / REPORT).exists():
            embedder = Embedder(load_bundle(out), run.hardware, {})
            embedder.recall(out)
            _report(run, embedder, inputs.labelled)
        return _located(finished, out)
    asked = inputs.labelled.counts()
    weights = run.request.class_weights
    if isinstance(weights, Mapping) and (unknown := sorted(weights.keys() - asked.keys())):
        raise InputError(
            f"--class-weights names {some_of(unknown)}, which no label has. Use {some_of(asked)}."
        )
    say(
        f"Found {len(inputs.images):,} images, and {len(inputs.labelled):,} labels "
        f"in {len(asked):,} classes."
    )
    check_recipe(run)
    judge = Judge(run, inputs.labelled)
    start = judge.candidate(run.start_at(judge.allowance.image_size))
    if start.bundle.uses_labels:
        inputs.notes.append(
            "The start was trained on labels. If on these, the estimate is too high."
        )
    learnt, steps, images_seen = None, 0, 0
    if run.trains:
        try:
            bundle, training = _learn(run, judge, start)
            if training.collapse:
                raise Collapsed(training.collapse)
        except Collapsed as error:
            save_bundle(start.bundle, out)
            raise Collapsed(f"{error} The model in {out} is the frozen start.") from error
        learnt, steps, images_seen = judge.candidate(bundle), training.steps, training.images_seen
    else:
        check_unused_images(run)
    kept = learnt if learnt and judge.prefers(learnt, start) else start
    assessed, unlabelled = judge.finished(kept, start, learnt, images_seen=images_seen)
    bundle = replace(kept.bundle, classifier=assessed.classifier)
    run.folder.claim()
    save_bundle(bundle, out)
    kept.embedder.save(out)

    final = replace(kept, bundle=bundle, estimate=assessed.estimate)
    kept_scores = judge.test_kept(final, leave_time=learnt is not None)
    start_scores = kept_scores if kept is start else judge.test_other(start)
    learnt_scores = None
    if learnt:
        learnt_scores = kept_scores if kept is learnt else judge.test_other(learnt)
    counts = judge.labelled.counts()
    result = FitResult(
        classes=list(counts),
        images=len(inputs.images.keys() - inputs.skipped.keys()),
        labelled=len(judge.labelled),
        estimate=kept_scores.estimate,
        test=kept_scores.test,
        skipped=skipped_list(inputs.skipped),
        counts=counts,
        kept="start" if kept is start else "learnt",
        start=start_scores,
        learnt=learnt_scores,
        steps=steps,
        notes=[*inputs.notes, *_notes(run, judge.labelled, asked, assessed)],
        model=str(out),
        recall=kept_scores.recall,
        estimated_recall=assessed.recall,
        learning_curve=assessed.curve,
        unlabelled_used=unlabelled,
    )
    run.remember("evidence", _evidence(run, judge, assessed))
    run.remember("result", result)
    if kept is learnt:
        shutil.rmtree(out / LEARNT_MODEL)  # the same encoder is now in the run folder itself
    if run.request.report:
        _report(run, replace(kept.embedder, bundle=bundle), judge.labelled)
    return _located(result, out)


def _located(result: FitResult, out: Path) -> FitResult:
    report = out / REPORT
    return replace(result, model=str(out), report=str(report) if report.exists() else None)


def _evidence(run: Run, judge: Judge, assessed: Assessed) -> Evidence:
    names, test, answers = list(judge.labelled.images), run.inputs.test, judge.kept_labels
    doubts = [
        Doubt(names[row], judge.labelled.labels[names[row]], likely, confidence)
        for row, likely, confidence in assessed.contradicted[:_MOST_DOUBTS]
    ]
    tested = tally([*answers.values()], test.of(answers)) if test else []
    count, grouped = len(assessed.contradicted), bool(judge.labelled.groups)
    return Evidence(run.images_path, assessed.held_out, tested, doubts, count, grouped)


def _report(run: Run, embedder: Embedder, labelled: Labelled) -> None:
    out, seconds = run.folder.path, report_seconds(run.length.budget.seconds)
    try:
        write_report(out, embedder, run.inputs.images | labelled.images, out / REPORT, seconds)
    except Exception as error:  # whatever it is, it must not hide a finished run's result
        say(f"The model is saved, but not its report ({first_line(error)}). Try `fewlabel report`.")


def _learn(run: Run, judge: Judge, start: Candidate) -> tuple[Bundle, Training]:
    destination, time_to_score = run.folder.path / LEARNT_MODEL, judge.time_to_finish
    recipe = with_suited_views(last_block_recipe(run) or run.recipe, run, judge.labelled)
    if recipe.learns == "last-block":
        return learn_last_block(
            run, recipe, destination, labelled=judge.labelled, time_to_score=time_to_score
        )
    run.recipe = recipe
    return learn(run, destination, sizes=judge.useful_sizes(start), time_to_score=time_to_score)


def _notes(
    run: Run, labelled: Labelled, asked: dict[str, int], assessed: Assessed
) -> Iterator[str]:
    counts, test = labelled.counts(), run.inputs.test
    if lost := sorted(asked.keys() - counts.keys()):
        yield f"No labelled image of {some_of(lost)} is readable, so the model lacks them."
    remedy = (
        "Label each class in a second group" if labelled.groups else "Label a second image of each"
    )
    if assessed.recall is None:
        yield f"With no label to hold out, confidence is not calibrated either. {remedy}."
    elif unheld := sorted(counts.keys() - assessed.recall.keys()):
        why = "whose groups are a class's only one" if labelled.groups else "with one label each"
        yield f"The estimate leaves out {some_of(unheld)}, {why}, so it may be too high. {remedy}."
    if labelled.groups and test and not test.groups:
        yield "The test images have no column group, so they may be related to the labelled ones."
    if run.pretrained and run.pretrained.classifier:
        seen = bool(test) * " It learnt from any test images that were among its own, unlabelled."
        yield f"The start is an earlier fit's. The estimate does not repeat its choices.{seen}"

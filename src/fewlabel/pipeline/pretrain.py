"""`pretrain`: the index's adapting stage alone. Labels, if given, only measure what it did."""

import time
from dataclasses import replace

from fewlabel.classify.retrieval import is_clearly_better
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import Collapsed
from fewlabel.index.adapt import tune
from fewlabel.index.backbones import Backbones, load_backbones
from fewlabel.index.planner import Afterwards, Plan
from fewlabel.index.planning import make_plan
from fewlabel.models.bundle import Bundle
from fewlabel.options.learning import DryRunOptions
from fewlabel.pipeline.monitor import knn_monitor
from fewlabel.pipeline.outputs import save_test_predictions
from fewlabel.pipeline.run import Run
from fewlabel.pipeline.scoring import Tested, on_labels_alone, score_on_test
from fewlabel.results import PretrainResult, skipped_list
from fewlabel.runtime.process_group import on_first
from fewlabel.storage.evidence import Evidence
from fewlabel.storage.record import Training
from fewlabel.storage.training_run import Learnt, TrainingRun

_ENOUGH_LABELS, _ENOUGH_A_CLASS = 500, 10


def pretrain(run: Run, options: DryRunOptions) -> PretrainResult:
    inputs, folder, notes = run.inputs, run.folder, list(run.inputs.notes)
    labelled, afterwards = inputs.labelled, Afterwards()
    if labelled:  # embedding a fully labelled collection twice could take longer than the training
        most = max(_ENOUGH_LABELS, _ENOUGH_A_CLASS * len(labelled.counts()))
        if len(labelled) > most:
            notes.append(
                f"The scores use at most {most:,} labels. `fewlabel evaluate` can use all."
            )
        labelled = labelled.first(most)
        afterwards = Afterwards(len(labelled), len(labelled.counts()), len(inputs.test or ()))
    backbones = load_backbones(run.settings, inputs.images, inputs.bands)
    plan = make_plan(backbones, inputs.images, run.settings, run.store, folder, afterwards)
    learnt = tune_or_keep_start(run, backbones, plan, options, start_size=backbones.sizes[-1])
    training = learnt.training
    if training.collapse:
        raise Collapsed(f"{training.collapse} The collapsed model is in {folder.path}.")
    before = after = None
    if labelled:
        start = backbones.first(learnt.bundle.image_size)
        tested = _compare(run, start, learnt.bundle if plan.tuning else None, labelled)
        before, after = (tested.start, tested.model) if tested.start else (tested.model, None)
        notes += tested.notes
    result = PretrainResult(
        steps=training.steps,
        images_seen=training.images_seen,
        images_per_second=training.images_per_second,
        loss=training.loss,
        resumed_from_step=training.resumed_from_step,
        skipped=skipped_list(run.store.skipped),
        start=before,
        learnt=after,
        notes=notes,
        model=str(folder.path),
        uses_labels=learnt.bundle.uses_labels,
    )
    folder.save_stage(evidence=Evidence(inputs.path), sources=inputs.sources, result=result)
    return result


def tune_or_keep_start(
    run: Run, backbones: Backbones, plan: Plan, options: DryRunOptions, *, start_size: int
) -> Learnt:
    """Leave an encoder in the run's folder: the tuned one or, with no steps, the start."""
    inputs, store = run.inputs, run.store
    if not plan.tuning:
        bundle = replace(backbones.first(start_size), classifier=None)
        run.folder.save_model(bundle)
        return Learnt(bundle, Training())
    return tune(
        backbones,
        inputs.images,
        plan,
        TrainingRun(run.folder, run.folder.path, store, options, options.compile),
        classes=inputs.labelled.numbers() if inputs.labelled else {},
        monitor=lambda model: knn_monitor(model, inputs, store, every=options.eval_every),
    )


def _compare(run: Run, start: Bundle, learnt: Bundle | None, labelled: Labelled) -> Tested:
    store, test, seed = run.store.exact(), run.inputs.test, run.settings.seed
    now = time.monotonic()  # the start reads the same test images afterwards
    deadline = now + (run.settings.length.budget.at(1) - now) / 2
    before = store.read(start, labelled.images)
    frozen = on_labels_alone(start, before, labelled, weights=None, seed=seed)
    if not learnt:
        return score_on_test(store, frozen, None, test, deadline)
    after = store.read(learnt, labelled.only(before.names).images)
    tuned = on_labels_alone(learnt, after, labelled, weights=None, seed=seed)
    if learnt.uses_labels:
        tuned = replace(tuned, estimate=None)  # its labels were trained on
    tested = score_on_test(store, tuned, frozen, test, deadline)
    save_test_predictions(run.folder.path, run.inputs, tested)
    classes, groups = labelled.classes_of(after.names), labelled.related(after.names)
    if not on_first(is_clearly_better)(after.features, before.features, classes, groups):
        note = "The learnt encoder is not clearly better than the start for these classes."
        return replace(tested, notes=[note, *tested.notes])
    return tested

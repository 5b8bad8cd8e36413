"""`pretrain`: the unlabelled part alone. Labels, if given, only measure what it did."""

from dataclasses import replace

from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import Collapsed
from fewlabel.index.adapt import tune_encoder
from fewlabel.index.backbones import Start, load_start
from fewlabel.options.learning import DryRunOptions
from fewlabel.pipeline.outputs import label_count_notes, save_test_predictions
from fewlabel.pipeline.planning import plan_run
from fewlabel.pipeline.run import Run
from fewlabel.pipeline.scoring import fit_plain, score_on_test, select_encoder
from fewlabel.results import PretrainResult, Scores, skipped_list
from fewlabel.storage.evidence import Evidence
from fewlabel.storage.plan import Plan
from fewlabel.storage.record import Training
from fewlabel.storage.training_run import Learnt, TrainingRun

_ENOUGH_LABELS, _ENOUGH_A_CLASS = 500, 10


def pretrain(run: Run, options: DryRunOptions) -> PretrainResult:
    inputs, folder, notes = run.inputs, run.folder, list(run.inputs.notes)
    start, labelled = load_start(run.settings, inputs, options.seed), inputs.labelled
    if labelled:  # embedding a fully labelled collection twice could take longer than the training
        most = max(_ENOUGH_LABELS, _ENOUGH_A_CLASS * len(labelled.counts()))
        if len(labelled) > most:
            notes.append(
                f"The scores use at most {most:,} labels. `fewlabel evaluate` can use all."
            )
        labelled = labelled.first(most)
    plan = plan_run(run, start, labelled)
    learnt = tune_or_keep_start(run, start, plan, options, start_size=start.sizes[-1])
    training = learnt.training
    if training.collapse:
        raise Collapsed(f"{training.collapse} The collapsed model is in {folder.path}.")
    before = after = None
    if labelled:
        before, after, more = _compare(run, start, learnt if plan.tuning else None, labelled, plan)
        notes += more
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
    run: Run, start: Start, plan: Plan, options: DryRunOptions, *, start_size: int
) -> Learnt:
    """Leave an encoder in the run's folder: the tuned one or, with no steps, the start."""
    training = TrainingRun(run.folder, run.folder.path, run.store, options, options.compile)
    if tuned := tune_encoder(start, run.inputs, plan, training, eval_every=options.eval_every):
        return tuned
    bundle = replace(start.at(start_size), classifier=None)
    run.folder.save_model(bundle)
    return Learnt(bundle, Training())


def _compare(
    run: Run, start: Start, learnt: Learnt | None, labelled: Labelled, plan: Plan
) -> tuple[Scores | None, Scores | None, list[str]]:
    """The start's scores, the learnt encoder's, and notes on them."""
    notes, store, test = list(label_count_notes(labelled, plan)), run.store, run.inputs.test
    frozen, labelled = start.at(plan.start_size), labelled.first(plan.label_count)
    selection = select_encoder(store, frozen, learnt.bundle if learnt else None, labelled)
    before = fit_plain(selection.start, selection, None, start.seed)
    if not selection.learnt:
        tested = score_on_test(store, before, None, test, plan)
        return tested.kept, None, notes + tested.notes
    after = fit_plain(selection.learnt, selection, None, start.seed)
    if after.bundle.uses_labels:
        after = replace(after, estimate=None)  # its labels were trained on
    tested = score_on_test(store, after, before, test, plan)
    save_test_predictions(run.folder.path, run.inputs, tested)
    if selection.kept is selection.start:
        notes.append("The learnt encoder is not clearly better than the start for these classes.")
    return tested.other, tested.kept, notes + tested.notes

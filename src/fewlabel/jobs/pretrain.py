"""`pretrain`: the unlabelled part alone. Labels, if given, only measure what it did."""

from dataclasses import replace

from fewlabel.data.images.scan import first
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import Collapsed
from fewlabel.jobs.learning import check_recipe, learn_or_keep_start
from fewlabel.jobs.run import Run
from fewlabel.jobs.scoring import Judge
from fewlabel.reporting.evidence import Evidence
from fewlabel.request import Request
from fewlabel.results import PretrainResult, skipped_list
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import locked

_ENOUGH_LABELS, _ENOUGH_A_CLASS = 500, 10


def pretrain(request: Request) -> PretrainResult:
    assert request.out
    with locked(request.out):
        return _pretrain(Run(request))


def _pretrain(run: Run) -> PretrainResult:
    out, inputs = run.folder.path, run.inputs
    if finished := run.recall_result(PretrainResult):
        return replace(finished, model=str(out))
    say(f"Found {len(inputs.images):,} images.")
    check_recipe(run)
    judge = inputs.labelled and Judge(run, _to_measure_by(inputs.labelled, inputs.notes))
    start = judge and judge.candidate(run.start_at(judge.allowance.image_size))
    time_to_score = judge.time_to_score if judge else lambda size: 0.0
    bundle, training = learn_or_keep_start(
        run, time_to_score=time_to_score, start_size=run.sizes[-1]
    )
    if training.collapse:
        raise Collapsed(f"{training.collapse} The collapsed model is in {out}.")
    start_scores = learnt_scores = None
    if judge and start:
        if run.trains:
            learnt = judge.candidate(bundle)
            learnt_scores = judge.test_kept(learnt, leave_time=True)
            if not judge.prefers(learnt, start):
                inputs.notes.append(
                    "The learnt encoder is not clearly better than the start for these classes."
                )
        start_scores = judge.test_other(start)
    uses_labels = bundle.uses_labels
    if uses_labels and learnt_scores:
        learnt_scores = replace(learnt_scores, estimate=None)  # its labels were trained on
    result = PretrainResult(
        steps=training.steps,
        images_seen=training.images_seen,
        images_per_second=training.images_per_second,
        loss=training.loss,
        resumed_from_step=training.resumed_from_step,
        skipped=skipped_list(inputs.skipped),
        start=start_scores,
        learnt=learnt_scores,
        notes=inputs.notes,
        model=str(out),
        uses_labels=uses_labels,
    )
    run.remember("evidence", Evidence(run.images_path))
    run.remember("result", result)
    return result


def _to_measure_by(labelled: Labelled, notes: list[str]) -> Labelled:
    """Embedding a fully labelled collection twice could take longer than the training."""
    count = max(_ENOUGH_LABELS, _ENOUGH_A_CLASS * len(labelled.counts()))
    if len(labelled) > count:
        notes.append(f"The scores use at most {count:,} labels. `fewlabel evaluate` can use all.")
    return labelled.only(first(labelled.images, count))

"""`pretrain`: the unlabelled part alone. Labels, if given, only measure what it did."""

from dataclasses import replace

from fewlabel.bundle import save_bundle
from fewlabel.jobs.learning import Training, check_recipe, learn
from fewlabel.jobs.run import Run
from fewlabel.jobs.scoring import Judge
from fewlabel.progress import say
from fewlabel.request import Request
from fewlabel.results import PretrainResult, skipped_list


def pretrain(request: Request) -> PretrainResult:
    run = Run(request)
    out, inputs = run.folder.path, run.inputs
    if finished := run.recall_result(PretrainResult):
        return replace(finished, model=str(out))
    say(f"Found {len(inputs.images):,} images.")
    check_recipe(run)
    judge = inputs.labelled and Judge(run, inputs.labelled)
    start = judge and judge.candidate(run.start_at(judge.allowance.image_size))
    if run.trains:
        time_to_score = judge.time_to_score if judge else lambda size: 0.0
        bundle, training = learn(run, out, sizes=run.sizes, time_to_score=time_to_score)
    else:
        bundle = replace(run.start_at(run.sizes[-1]), classifier=None)
        training = Training(0, 0, 0.0, None, 0, {})
        run.folder.claim()
        save_bundle(bundle, out)
    start_scores = learnt_scores = None
    if judge and start:
        if run.trains:
            learnt_scores = judge.test_kept(judge.candidate(bundle), leave_time=True)
        start_scores = judge.test_other(start)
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
    )
    run.remember("result", result)
    return result

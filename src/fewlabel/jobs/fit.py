"""`fit`: learn from all the images, then keep whichever encoder serves the labels better."""

import shutil
from dataclasses import replace

from fewlabel.bundle import save_bundle
from fewlabel.errors import some_of
from fewlabel.jobs.learning import check_recipe, check_unused_images, learn
from fewlabel.jobs.run import Run
from fewlabel.jobs.scoring import Judge
from fewlabel.progress import say
from fewlabel.request import Request
from fewlabel.results import FitResult, skipped_list
from fewlabel.rundir import LEARNT_MODEL


def fit(request: Request) -> FitResult:
    run = Run(request)
    out, inputs = run.folder.path, run.inputs
    if finished := run.recall_result(FitResult):
        return replace(finished, model=str(out))
    assert inputs.labelled
    asked = inputs.labelled.counts()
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
    learnt, steps = None, 0
    if run.trains:
        bundle, training = learn(
            run,
            out / LEARNT_MODEL,
            sizes=judge.useful_sizes(start),
            time_to_score=judge.time_to_score,
        )
        learnt, steps = judge.candidate(bundle), training.steps
    else:
        check_unused_images(run)
    kept = learnt if learnt and learning_helped(learnt.separation, start.separation) else start
    run.folder.claim()
    save_bundle(kept.bundle, out)

    kept_scores = judge.test_kept(kept, leave_time=learnt is not None)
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
        notes=inputs.notes + _class_notes(asked, counts),
        model=str(out),
    )
    run.remember("result", result)
    if kept is learnt:
        shutil.rmtree(out / LEARNT_MODEL)  # the same encoder is now in the run folder itself
    return result


def learning_helped(separation: float | None, start_separation: float | None) -> bool:
    """A tie goes to the start. Labels too few to compare by give learning the benefit."""
    return separation is None or start_separation is None or separation > start_separation


def _class_notes(asked: dict[str, int], counts: dict[str, int]) -> list[str]:
    notes = []
    if lost := sorted(asked.keys() - counts.keys()):
        notes.append(f"No labelled image of {some_of(lost)} is readable, so the model lacks them.")
    single = [name for name, count in counts.items() if count == 1]
    if 0 < len(single) < len(counts):
        notes.append(
            f"The estimate leaves out {some_of(single)}, with one label each, so it may be too "
            "high. Label a second image of each."
        )
    return notes

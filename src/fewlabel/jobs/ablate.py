"""`ablate`: train and score every variant of a study, with every seed. Each run resumes."""

import hashlib
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from fewlabel.errors import FewlabelError, InputError
from fewlabel.evaluation.comparison import plot_curves, plot_scores, write_scores
from fewlabel.evaluation.study import Study, Variant
from fewlabel.jobs.dry_run import counted_plan
from fewlabel.jobs.evaluate import Evaluator
from fewlabel.jobs.inputs import gather
from fewlabel.jobs.learning import Training, learn_or_keep_start, model_size
from fewlabel.jobs.run import Run
from fewlabel.recipes.cost import Cost
from fewlabel.recipes.plan import Plan
from fewlabel.request import Conduct, Request
from fewlabel.results import AblateResult, ProtocolScore, VariantScore, skipped_list
from fewlabel.runtime.budget import Length
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import METRICS, locked
from fewlabel.train.metrics import read_metrics

TABLE, PLOT, CURVES = "results.csv", "results.png", "curves.png"


@dataclass(frozen=True)
class _Outcome:
    """One finished run."""

    scored_by: str  # a digest of the protocol and the test set
    score: ProtocolScore
    training: Training
    image_size: int
    batch_size: int
    cost: Cost
    uses_labels: bool
    skipped: dict[str, str]


def ablate(study: Study, train: Path, test: Path, out: Path, conduct: Conduct) -> AblateResult:
    with locked(out):
        # A collapse is one of the things that a study may be looking for.
        return _ablate(study, train, test, out, replace(conduct, finish_collapsed=True))


def _ablate(study: Study, train: Path, test: Path, out: Path, conduct: Conduct) -> AblateResult:
    evaluator = Evaluator(train, test, study.evaluation)
    if len(evaluator.subsets) > 1:
        raise InputError("A study has one score. Give evaluate.subset lists of the same length.")
    _require_ours(out)
    inputs = cache(lambda seed: gather(train, train, test, seed=seed))

    def open_run(variant: Variant, seed: int, steps: int | None) -> Run:
        options, shared = variant.options, inputs(seed)  # before the run's clock starts
        request = Request(
            command="ablate",
            images=train,
            labels=train,
            test=test,
            out=_folder(out, variant, seed),
            length=Length.of(options.budget, steps, options.epochs),
            init=None if options.init.lower() == "none" else options.init,
            method=options.method,
            recipe=options.recipe,
            overrides=variant.overrides,
            seed=seed,
            conduct=conduct,
            eval_every=options.eval_every,
        )
        return Run(request, shared)

    steps = {}
    for variant in study.variants:  # every refusal comes before any training
        with _naming(variant):
            trial = open_run(variant, study.seeds[0], variant.options.steps)
            steps[variant.name] = _checked_steps(trial, variant, study)
            for seed in study.seeds:
                open_run(variant, seed, steps[variant.name]).recall("training", Training)

    outcomes: dict[str, list[_Outcome]] = {variant.name: [] for variant in study.variants}
    runs = [(variant, seed) for seed in study.seeds for variant in study.variants]
    for number, (variant, seed) in enumerate(runs, start=1):
        say(f"Run {number} of {len(runs)}: {variant.name}, seed {seed}.")
        with _naming(variant):
            outcome = _finish(open_run(variant, seed, steps[variant.name]), evaluator)
        outcomes[variant.name].append(outcome)
        say(f"Top-1 {outcome.score.accuracy:.1%}.")
    return _report(study, outcomes, out)


def _folder(out: Path, variant: Variant, seed: int) -> Path:
    return out / variant.folder / f"seed-{seed}"


def _require_ours(out: Path) -> None:
    taken = [name for name in (TABLE, PLOT, CURVES) if (out / name).exists()]
    if taken and not any(out.glob("*/seed-*/run.json")):
        raise InputError(
            f"{out} holds no study, and its {taken[0]} would be overwritten. Choose another --out."
        )


@contextmanager
def _naming(variant: Variant) -> Iterator[None]:
    try:
        yield
    except FewlabelError as error:
        raise type(error)(f"In the variant {variant.name!r}: {error}") from error


def _checked_steps(run: Run, variant: Variant, study: Study) -> int | None:
    """Build the variant without data, and turn any allowance of FLOPs into steps."""
    plan = counted_plan(run)
    cost = run.cost(plan.image_size, plan.batch_size)
    if "batch_size" in variant.overrides and plan.batch_size < (run.recipe.batch_size or 0):
        raise InputError(
            f"batch_size is more than the {len(run.inputs.images):,} images. Lower it, or give "
            "--train more images."
        )
    if study.evaluation.image_size:
        run.start_at(study.evaluation.image_size)
    if teraflops := variant.options.teraflops:
        return max(1, round(teraflops * 1e12 / cost.flops_per_image / plan.batch_size))
    return variant.options.steps


def _finish(run: Run, evaluator: Evaluator) -> _Outcome:
    drawn = [draw.fingerprint() for draw in evaluator.subsets[0].draws]
    asked = replace(evaluator.asked, subsets=())  # the draws stand for the files' contents
    scored_by = hashlib.sha256(repr((asked, drawn)).encode()).hexdigest()[:16]
    outcome = run.recall("outcome", _Outcome)
    if outcome and outcome.scored_by == scored_by:
        return outcome
    plan = counted_plan(run)
    # An untrained variant is scored at the size that it would have after training.
    bundle, training = learn_or_keep_start(
        run, time_to_score=lambda size: 0.0, start_size=model_size(run, plan.image_size)
    )
    if saved := run.folder.recorded("plan"):
        plan = Plan(**saved)
    evaluated = evaluator.evaluate(bundle, run.hardware)
    outcome = _Outcome(
        scored_by,
        evaluated.results[0],
        training,
        evaluated.image_size,
        plan.batch_size,
        run.cost(plan.image_size, plan.batch_size),
        bundle.uses_labels,
        {entry.path: entry.reason for entry in evaluated.skipped}
        | {f"{run.request.images}/{n}": why for n, why in training.skipped.items()},
    )
    run.remember("outcome", outcome)
    return outcome


def _report(study: Study, outcomes: dict[str, list[_Outcome]], out: Path) -> AblateResult:
    every = [outcome for runs in outcomes.values() for outcome in runs]
    result = AblateResult(
        title=study.title,
        finding=study.finding,
        measure=f"{study.evaluation.protocol} on {every[0].score.describe_labels()}",
        seeds=study.seeds,
        variants=[_over_seeds(name, runs) for name, runs in outcomes.items()],
        table=str(out / TABLE),
        plot=str(out / PLOT),
        skipped=skipped_list({n: why for each in every for n, why in each.skipped.items()}),
    )
    write_scores(out / TABLE, result)
    plot_scores(out / PLOT, result)
    logs = {
        variant.name: [read_metrics(_folder(out, variant, seed) / METRICS) for seed in study.seeds]
        for variant in study.variants
    }
    plot_curves(out / CURVES, study.title, logs)
    return result


def _over_seeds(name: str, runs: list[_Outcome]) -> VariantScore:
    accuracies, mean = [run.score.accuracy for run in runs], statistics.mean
    return VariantScore(
        variant=name,
        accuracy=mean(accuracies),
        std=statistics.stdev(accuracies) if len(runs) > 1 else None,
        accuracies=accuracies,
        top5=mean(run.score.top5 for run in runs),
        balanced_accuracy=mean(run.score.balanced_accuracy for run in runs),
        image_size=round(mean(run.image_size for run in runs)),
        batch_size=round(mean(run.batch_size for run in runs)),
        steps=round(mean(run.training.steps for run in runs)),
        images_seen=round(mean(run.training.images_seen for run in runs)),
        images_per_second=mean(run.training.images_per_second for run in runs),
        flops_per_image=mean(run.cost.flops_per_image for run in runs),
        memory_bytes=round(mean(run.cost.memory_bytes() for run in runs)),
        uses_labels=runs[0].uses_labels,
        collapsed=sum(run.training.collapse is not None for run in runs),
    )

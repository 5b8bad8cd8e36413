"""Training and scoring every variant of a study, with every seed. Each run resumes."""

import hashlib
import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fewlabel.errors import FewlabelError, InputError
from fewlabel.evaluation.comparison import plot_curves, plot_scores, write_scores
from fewlabel.evaluation.evaluator import Evaluator
from fewlabel.evaluation.study import Study, Variant
from fewlabel.index.adapt import TuningSetup
from fewlabel.index.backbones import load_backbones
from fewlabel.index.planner import Afterwards, learnt_size, untimed_tuning
from fewlabel.index.planning import describe_work, make_plan
from fewlabel.options.comparing import AblateOptions
from fewlabel.options.learning import DryRunOptions
from fewlabel.options.shared import MemoryOptions
from fewlabel.pipeline.inputs import read_inputs
from fewlabel.pipeline.pretrain import tune_or_keep_start
from fewlabel.pipeline.run import Run, open_run
from fewlabel.results import AblateResult, VariantScore, skipped_list
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import METRICS
from fewlabel.storage.plan import TuningPlan
from fewlabel.storage.record import StudyOutcome
from fewlabel.train.metrics import read_metrics

TABLE, PLOT, CURVES = "results.csv", "results.png", "curves.png"
_SCORING = "scoring"  # within a run, for a protocol's checkpoints until it has its score


def run_study(study: Study, options: AblateOptions) -> AblateResult:
    train, test, out = options.train, options.test, options.out
    evaluator = Evaluator(train, test, study.evaluation)
    if len(evaluator.subsets) > 1:
        raise InputError("A study has one score. Give evaluate.subset lists of the same length.")
    _require_ours(out)
    inputs = {
        seed: read_inputs(DryRunOptions(train, labels=train, test=test, seed=seed))
        for seed in study.seeds
    }

    def opened(variant: Variant, seed: int, steps: int | None) -> tuple[Run, DryRunOptions]:
        asked = DryRunOptions(
            train,
            labels=train,
            test=test,
            steps=steps,
            set=variant.overrides,
            seed=seed,
            finish_collapsed=True,  # a collapse is one of the things that a study may look for
            **variant.options.model_dump(exclude={"steps", "teraflops"}),
            **options.values_of(MemoryOptions),
        )
        return open_run("ablate", asked, _folder(out, variant, seed), inputs[seed]), asked

    steps = {}
    for variant in study.variants:  # every refusal comes before any training
        with _naming(variant):
            trial, _ = opened(variant, study.seeds[0], variant.options.steps)
            steps[variant.name] = _checked_steps(trial, variant, study)
            for seed in study.seeds:
                opened(variant, seed, steps[variant.name])

    outcomes: dict[str, list[StudyOutcome]] = {variant.name: [] for variant in study.variants}
    runs = [(variant, seed) for seed in study.seeds for variant in study.variants]
    for number, (variant, seed) in enumerate(runs, start=1):
        say(f"Run {number} of {len(runs)}: {variant.name}, seed {seed}.")
        with _naming(variant):
            outcome = _finish(*opened(variant, seed, steps[variant.name]), evaluator)
        outcomes[variant.name].append(outcome)
        say(f"Top-1 {outcome.score.accuracy:.1%}.")
    return _report(study, outcomes, out)


def _folder(out: Path, variant: Variant, seed: int) -> Path:
    return out / variant.folder / f"seed-{seed}"


@on_first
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
        error.args = (f"In the variant {variant.name!r}: {error}",)
        raise


def _setup(run: Run) -> tuple[TuningSetup, TuningPlan]:
    """A variant's tuning, and the sizes that it has with any count of steps."""
    settings, inputs, hardware = run.settings, run.inputs, run.store.hardware
    start = load_backbones(settings, inputs.images, inputs.bands)
    sizes = untimed_tuning(
        describe_work(start, inputs.images, settings, run.store, Afterwards()), settings.recipe
    )
    return TuningSetup(settings.recipe, start, inputs.images, hardware), sizes


def _checked_steps(run: Run, variant: Variant, study: Study) -> int | None:
    """Build the variant without data, and turn any allowance of FLOPs into steps."""
    setup, plan = _setup(run)
    cost = setup.cost(plan.image_size, plan.batch_size)
    if "batch_size" in variant.overrides and plan.batch_size < (setup.recipe.batch_size or 0):
        raise InputError(
            f"batch_size is more than the {len(setup.images):,} images. Lower it, or give "
            "--train more images."
        )
    if study.evaluation.image_size:
        setup.backbones.first(study.evaluation.image_size)
    if teraflops := variant.options.teraflops:
        return max(1, round(teraflops * 1e12 / cost.flops_per_image / plan.batch_size))
    return variant.options.steps


def _finish(run: Run, options: DryRunOptions, evaluator: Evaluator) -> StudyOutcome:
    drawn = [draw.fingerprint() for draw in evaluator.subsets[0].draws]
    asked = replace(evaluator.asked, subset=())  # the draws stand for the files' contents
    scoring = repr((asked, drawn, evaluator.test_digest))
    scored_by = hashlib.sha256(scoring.encode()).hexdigest()[:16]
    if (outcome := run.folder.record.outcome) and outcome.scored_by == scored_by:
        return outcome
    setup, untimed = _setup(run)
    plan = make_plan(
        setup.backbones, run.inputs.images, run.settings, run.store, run.folder, Afterwards()
    )
    sizes = plan.tuning or untimed
    size = learnt_size(plan.work, sizes.image_size)  # for an untrained variant too
    learnt = tune_or_keep_start(run, setup.backbones, plan, options, start_size=size)
    checkpoints = run.folder.path / _SCORING
    evaluated = evaluator.evaluate(learnt.bundle, setup.hardware, checkpoints)
    outcome = StudyOutcome(
        scored_by=scored_by,
        score=evaluated.results[0],
        training=learnt.training,
        image_size=evaluated.image_size,
        batch_size=sizes.batch_size,
        cost=setup.cost(sizes.image_size, sizes.batch_size),
        uses_labels=learnt.bundle.uses_labels,
        skipped={entry.path: entry.reason for entry in evaluated.skipped}
        | {f"{options.images}/{name}": why for name, why in learnt.training.skipped.items()},
    )
    run.folder.save_stage(outcome=outcome)
    on_first(shutil.rmtree)(checkpoints, ignore_errors=True)
    return outcome


@on_first
def _report(study: Study, outcomes: dict[str, list[StudyOutcome]], out: Path) -> AblateResult:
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


def _over_seeds(name: str, runs: list[StudyOutcome]) -> VariantScore:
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

"""The unlabelled part of a run: plan, decode, train, save. Each stage resumes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fewlabel.data.images.decode import decode_each, decode_whole
from fewlabel.data.images.survey import cached_side, decode_sample
from fewlabel.jobs.exhibit import exhibit
from fewlabel.jobs.monitor import knn_monitor
from fewlabel.jobs.run import Run
from fewlabel.jobs.training_images import training_images
from fewlabel.models.bundle import Bundle, load_bundle, save_bundle
from fewlabel.recipes.build import build_method, build_trainer, fitting_heads
from fewlabel.recipes.plan import Plan, Planner
from fewlabel.recipes.recipe import Recipe, recipe_from
from fewlabel.recipes.sizes import SMALLEST_BATCH
from fewlabel.reporting.evidence import HeadExamples
from fewlabel.runtime.batch_norm import batch_norms
from fewlabel.runtime.crew import process_count
from fewlabel.runtime.progress import say, track
from fewlabel.runtime.run_files import CHECKPOINT
from fewlabel.train.checkpoint import Position, load_checkpoint
from fewlabel.train.loggers import LoggedRun
from fewlabel.train.loop import Monitor, describe_collapse, train
from fewlabel.train.run_log import open_run_log
from fewlabel.train.trainer import Trainer

_SAVING_SECONDS = 1.0
# Compiling takes about a minute, so a run of 20 needs only a twentieth in return.
_COMPILING_PAYS_SECONDS, _COMPILING_PAYS_STEPS = 1200, 10_000


@dataclass(frozen=True)
class Training:
    """What the unlabelled part did."""

    steps: int
    images_seen: int
    images_per_second: float
    loss: float | None
    resumed_from_step: int
    skipped: dict[str, str]
    collapse: str | None = None  # what is wrong with a run that was finished nonetheless
    exhibit: HeadExamples | None = None


def model_size(run: Run, trained_size: int) -> int:
    """The size to use a model at. Pretrained weights gain from one step above the training's."""
    if run.recipe.image_size or not run.pretrained:
        return trained_size
    return next((size for size in run.ladder if size > trained_size), trained_size)


def learn(
    run: Run, destination: Path, *, sizes: Sequence[int], time_to_score: Callable[[int], float]
) -> tuple[Bundle, Training]:
    """Train at one of `sizes`, leaving the time to score a model of a given size afterwards."""

    def time_after(size: int) -> float:
        return _SAVING_SECONDS + time_to_score(model_size(run, size))

    def plan_and_train() -> Training:
        saved = run.folder.recorded("plan")
        plan, outlook = (Plan(**saved), "") if saved else _make_plan(run, sizes, time_after)
        return _train(run, plan, destination, outlook, time_after(plan.image_size))

    return once(run, destination, plan_and_train)


def once(run: Run, destination: Path, work: Callable[[], Training]) -> tuple[Bundle, Training]:
    """The model that `work` saves in `destination`, unless an earlier process has done so."""
    training = run.recall("training", Training)
    if training is None:
        training = work()
        run.remember("training", training)
    (run.folder.path / CHECKPOINT).unlink(missing_ok=True)
    run.inputs.skipped.update(training.skipped)
    return load_bundle(destination), training


def learn_or_keep_start(
    run: Run, *, time_to_score: Callable[[int], float], start_size: int
) -> tuple[Bundle, Training]:
    """Leave an encoder in the run's folder: the learnt one or, with no steps, the start."""
    if run.trains:
        return learn(run, run.folder.path, sizes=run.sizes, time_to_score=time_to_score)
    bundle = replace(run.start_at(start_size), classifier=None)
    run.folder.claim()
    save_bundle(bundle, run.folder.path)
    return bundle, Training(0, 0, 0.0, None, 0, {})


def check_unused_images(run: Run) -> None:
    """Without training nothing needs the unlabelled images, but name the broken ones if quick."""
    images = run.inputs.images
    earlier = run.start_record
    if (
        earlier.get("data", {}).get("images") == run.inputs.fingerprints["images"]
        and "result" in earlier
    ):
        found = {entry["path"]: entry["reason"] for entry in earlier["result"].get("skipped", ())}
        run.inputs.skipped.update({name: why for name, why in found.items() if name in images})
        return
    if not run.survey.is_quick(len(images)):
        return
    deadline = time.monotonic() + 0.1 * run.length.budget.seconds
    with track("Checking images") as update:
        stream = decode_each(
            images, partial(decode_whole, side=8, bands=run.bands), run.inputs.skipped
        )
        for done, _ in enumerate(stream, start=1):
            update(done, len(images))
            if time.monotonic() > deadline:
                break


def check_recipe(run: Run) -> None:
    """Build the method once, so that settings it cannot use are refused before any long work."""
    if run.trains:
        count, start = len(run.inputs.images), run.start_at(run.sizes[0])
        batch_size = min(run.recipe.batch_size or SMALLEST_BATCH, count)
        build_method(run.recipe, start, batch_size=batch_size, image_count=count, seed=run.seed)


def time_step(run: Run, size: int, batch_size: int, *, patience: float) -> float:
    """Time a trainer that is then thrown away, on one batch of the images."""
    side = cached_side(size, run.survey.short_edge)
    trainer = build_trainer(
        run.recipe,
        run.start_at(size),
        decode_sample(run.inputs.images, run.bands, side=side, count=batch_size),
        batch_size=batch_size,
        hardware=run.hardware_for(size, batch_size),
        seed=run.seed,
        image_count=len(run.inputs.images),
    )
    return trainer.seconds_per_step(patience=patience)


def make_planner(
    run: Run,
    sizes: Sequence[int],
    seconds_per_step: Callable[[int, int], float],
    time_after: Callable[[int], float],
) -> Planner:
    count = len(run.inputs.images)
    run.require_pair(count)
    return Planner(run.recipe, sizes, count, run.survey, run.hardware, seconds_per_step, time_after)


def _make_plan(
    run: Run, sizes: Sequence[int], time_after: Callable[[int], float]
) -> tuple[Plan, str]:
    patience = min(5.0, 0.003 * run.length.budget.seconds)
    planner = make_planner(run, sizes, partial(time_step, run, patience=patience), time_after)
    plan = planner.plan(run.length)
    return plan, planner.outlook(plan, run.length) if run.length.timed else ""


def _train(run: Run, plan: Plan, destination: Path, outlook: str, time_after: float) -> Training:
    saved_recipe = run.folder.recorded("recipe")
    recipe = recipe_from(saved_recipe) if saved_recipe else run.recipe
    available = len(run.inputs.images)
    if plan.image_count < available:
        say(f"Learning from a sample of {plan.image_count:,} of the {available:,} images.")
    if outlook:
        say(outlook)
    images, roster = training_images(run, plan)
    run.require_pair(len(images))
    batch_size = min(plan.batch_size, len(images))
    if batch_size < (recipe.batch_size or 0):
        say(f"batch_size={recipe.batch_size} is more than the images, so a batch is all of them.")
    start = run.start_at(plan.image_size)
    budget = run.length.budget
    long = (
        budget.seconds >= _COMPILING_PAYS_SECONDS
        if budget.limited
        else plan.steps >= _COMPILING_PAYS_STEPS
    )
    hardware = run.hardware_for(plan.image_size, batch_size)
    hardware = replace(hardware, compiles=long and hardware.can_compile)
    trainer = build_trainer(
        recipe, start, images, batch_size=batch_size, hardware=hardware, seed=run.seed
    )
    # Only now, so that settings which were refused do not claim the folder.
    run.folder.record("recipe", recipe.flat())
    run.folder.record("plan", plan.model_dump())
    run.remember("roster", roster)

    remarks = []
    if hardware.micro_batch and hardware.micro_batch * process_count() < batch_size:
        norm = bool(batch_norms(start.encoder)) * " Batch norm sees only one turn's images."
        remarks.append(
            f"Each batch is taken in turns of --micro-batch {hardware.micro_batch}.{norm}"
        )
    if hardware.compiles:
        remarks.append("Compiling the encoder first, which takes a minute or two.")
    if fitting_heads(start, trainer.method):
        remarks.append("Continuing with the checkpoint's own head.")
    elif start.heads:
        remarks.append("The checkpoint's head does not fit this recipe, so a new one is trained.")
    learnt = replace(start, encoder=trainer.method.learnt_encoder(), classifier=None)
    learnt = replace(learnt, uses_labels=start.uses_labels or recipe.method_settings.uses_labels)
    learnt = learnt.at_size(model_size(run, plan.image_size))
    return take_steps(
        run,
        recipe,
        trainer,
        plan.steps,
        title=f"{recipe.method} on {len(images):,} images: {plan.image_size} px, ",
        save=partial(save_bundle, learnt, destination),
        skipped=roster.left_out,
        remarks=remarks,
        deadline=run.length.budget.at(1) - time_after if run.length.timed else None,
        monitor=knn_monitor(run, learnt),
    )


def take_steps(
    run: Run,
    recipe: Recipe,
    trainer: Trainer,
    steps: int,
    *,
    title: str,
    save: Callable[[], None],
    skipped: dict[str, str],
    remarks: Sequence[str] = (),
    deadline: float | None = None,
    monitor: Monitor | None = None,
) -> Training:
    """Train from the run's checkpoint, if it has one, and `save` the model."""
    checkpoint, batch_size = run.folder.path / CHECKPOINT, trainer.batch_size
    position = load_checkpoint(checkpoint, trainer) if checkpoint.exists() else Position(steps)
    resumed_from = position.step
    say(
        f"Training {title}batch {batch_size}, {trainer.method.describe()}, "
        f"{position.steps:,} steps, on {trainer.hardware}."
    )
    for remark in [*remarks, *[f"Resuming after step {resumed_from:,}."] * bool(resumed_from)]:
        say(remark)
    conduct, logged = run.conduct, LoggedRun(run.folder.path, resumed_from, recipe.flat())
    with open_run_log(logged, loggers=conduct.loggers, save_every=conduct.save_every) as run_log:
        train(
            trainer,
            position,
            run_log,
            deadline=None if resumed_from else deadline,
            max_steps=recipe.max_epochs * (len(trainer.images) // batch_size),
            monitor=monitor,
            finish_collapsed=conduct.finish_collapsed,
        )
        save()
    seen = position.step * batch_size
    names = [name for name in run.inputs.images if name not in skipped]
    return Training(
        position.step,
        seen,
        seen / position.seconds,
        position.loss,
        resumed_from,
        skipped | position.skipped,
        describe_collapse(trainer, position) if position.health.symptom else None,
        exhibit(trainer, names, seen),
    )

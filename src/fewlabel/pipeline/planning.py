"""Taking the measurements that the planner needs: timings, and trials on the labelled images."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from fewlabel.classify.retrieval import retrieval_map
from fewlabel.data.images.origins import are_embeddings
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError
from fewlabel.features.extract import seconds_per_image
from fewlabel.features.store import FeatureStore
from fewlabel.index import planner
from fewlabel.index.adapt import TuningSetup
from fewlabel.index.augmentation import chosen_augmentations, small_sample
from fewlabel.index.backbones import Start
from fewlabel.index.planner import Timings, Workload
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Layer
from fewlabel.models.last_block import last_block_layers
from fewlabel.models.vit import ViT
from fewlabel.pipeline import joining_planner
from fewlabel.pipeline.inputs import Inputs
from fewlabel.pipeline.last_block import NEEDS_A_VIT
from fewlabel.pipeline.run import Run
from fewlabel.pipeline.scoring import readable_labels
from fewlabel.recipes.recipe import Recipe, recipe_from, with_keys
from fewlabel.recipes.settings import RunSettings
from fewlabel.recipes.sizes import SMALLEST_BATCH
from fewlabel.results import FitResult
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.progress import duration, say
from fewlabel.storage.plan import Plan, TuningPlan
from fewlabel.tasks import task_for

_TRIAL_LABELS = 100
_ENOUGH_SCORE = 0.8  # of the start's retrieval score at its full size, for a size to be tuned at
_MOST_TIMINGS = 4
_LONGER = 4  # the multiple of the budget that the user is told about


def plan_run(run: Run, start: Start, labelled: Labelled | None) -> Plan:
    """Measure what the plan depends on, make it, and save its learning in the run's folder."""
    settings, store, record = run.settings, run.store, run.folder.record
    setup = TuningSetup(settings.recipe, start, run.inputs.images, store.hardware)
    work, timings = describe_work(settings, run.inputs, start, labelled, store.hardware), Timings()
    saved = record.last_block or record.tuning
    if settings.heads and labelled and not saved:
        return _plan_joining(run, setup, work, labelled)
    if settings.length.trains:
        setup.check()
    if labelled:
        timings = _time_encoder(work, timings, start, store)
        size, count = planner.plan_start(work, timings)
        labelled = readable_labels(store, start.at(size), labelled.first(count))
        timings = replace(timings, cross_validate=_time_folds(store, start, size, labelled))
    if record.recipe and saved:
        return planner.make_plan(work, recipe_from(record.recipe), _now(work, timings), saved)
    recipe = settings.recipe
    if not settings.length.trains:
        return planner.make_plan(work, recipe, _now(work, timings))

    if recipe.learns == "last-block" and not work.layers:
        raise InputError(NEEDS_A_VIT)
    if settings.tunes_because:
        say(f"Tuning the encoder alone, since {settings.tunes_because} is a setting of that.")
    if labelled and settings.fits:
        if settings.chooses_augmentations and start.pretrained:
            recipe = with_keys(recipe, chosen_augmentations(start, labelled, store))
        work = _try_on_labels(work, recipe, timings, start, labelled, store)
    if recipe.learns == "last-block":
        plan = planner.make_plan(work, recipe, _now(work, timings))
        assert plan.last_block
        timings = _time_encoder(work, timings, start, store, plan.last_block.image_size)
        plan = planner.make_plan(work, recipe, _now(work, timings))
    else:
        plan, timings = _plan_tuning(work, replace(setup, recipe=recipe), timings)
        if plan.tuning and settings.length.timed:
            say(_outlook(work, recipe, timings, plan.tuning))
    run.folder.save_plan(plan)
    return plan


def _plan_joining(run: Run, setup: TuningSetup, work: Workload, labelled: Labelled) -> Plan:
    settings, store, record, start = run.settings, run.store, run.folder.record, setup.start
    if record.recipe and (saved := record.joining):
        timings = _time_encoder(work, Timings(), start, store, saved.image_size)
        recipe = recipe_from(record.recipe)
        return joining_planner.make_plan(work, recipe, timings, saved, resumes=True)

    smallest = start.sizes[0]
    sample = readable_labels(store, start.at(smallest), small_sample(labelled))
    timings = Timings(cross_validate=_time_folds(store, start, smallest, sample))
    timings = _time_encoder(work, timings, start, store)
    keys = chosen_augmentations(start, sample, store) if settings.chooses_augmentations else {}
    scores: dict[int, float | None] = {}
    while size := joining_planner.next_size(work, _now(work, timings), scores):
        scores[size] = _best_score(store, start.at(size), sample)
    width = sum(sum(each.encoder.pooled_widths(smallest)) for each in start.members_at(smallest))
    timings = _now(work, timings)
    joining = joining_planner.plan_joining(work, timings, scores, width)
    size, tuning_recipe = joining.image_size, with_keys(settings.recipe, keys)
    spare = joining_planner.spare_for_tuning(work, tuning_recipe, timings, joining)
    if spare and tuning_recipe.learns == "encoder" and start.at(size).encoder.stages():
        width += sum(start.at(size).encoder.pooled_widths(size))
        joining = joining_planner.plan_joining(work, timings, {size: scores[size]}, width)
        tuning = _plan_tuning(spare, replace(setup, recipe=tuning_recipe), timings)[0].tuning
        joining = joining.model_copy(
            update={"tuning": tuning, "tuning_recipe": tuning_recipe.flat()}
        )
    recipe = with_keys(settings.heads[0], keys)
    plan = joining_planner.make_plan(work, recipe, timings, joining, resumes=False)
    run.folder.save_plan(plan)
    return plan


def _best_score(store: FeatureStore, bundle: Bundle, sample: Labelled) -> float | None:
    """How well the encoder's output, or else all its layers together, tell the classes apart."""
    found = store.read_pooled([bundle], sample.images)
    layers = found.features.split(bundle.encoder.pooled_widths(bundle.image_size), dim=1)
    together = torch.cat([unit(layer - layer.mean(dim=0)) for layer in layers], dim=1)
    labels, groups = sample.classes_of(found.names), sample.related(found.names)
    scores = [on_first(retrieval_map)(each, labels, groups) for each in (layers[0], together)]
    return max((score for score in scores if score is not None), default=None)


def _plan_tuning(work: Workload, setup: TuningSetup, timings: Timings) -> tuple[Plan, Timings]:
    time_step = partial(setup.time_step, patience=planner.timing_seconds(work.length.budget))
    return plan_with_timed_steps(work, setup.recipe, timings, time_step)


def describe_work(
    settings: RunSettings,
    inputs: Inputs,
    start: Start,
    labelled: Labelled | None,
    hardware: Hardware,
) -> Workload:
    earlier = start.record.result if start.record else None
    unlabelled = min(len(inputs.unlabelled), planner.MOST_UNLABELLED)
    refitted = earlier.unlabelled_used if isinstance(earlier, FitResult) else 0
    encoder = start.pretrained and start.pretrained.encoder
    work = Workload(
        length=settings.length,
        survey=start.survey,
        images=len(inputs.images),
        sizes=start.sizes,
        learnt_sizes={size: start.learnt_size(size) for size in start.sizes},
        start_sizes=start.frozen_sizes(trains=settings.length.trains),
        layers=last_block_layers(encoder) if isinstance(encoder, ViT) else (),
        gpu_bytes=hardware.memory_bytes() if hardware.device.type == "cuda" else 0,
        processes=current_group().size,
        labels=len(labelled or ()),
        classes=len(labelled.counts()) if labelled else 0,
        test_images=len(inputs.test or ()),
        unlabelled=unlabelled if settings.fits else 0,
        unlabelled_at_hand=unlabelled if are_embeddings(inputs.images) else refitted,
        report=settings.report,
    )
    # The facts are the first process's, but each keeps the start of its own clock.
    return replace(current_group().from_first(work), length=settings.length)


def plan_with_timed_steps(
    work: Workload, recipe: Recipe, timings: Timings, time_step: Callable[[int, int], float]
) -> tuple[Plan, Timings]:
    """Time a step of the smallest size and batch, then of those that each new plan chooses."""
    if not work.length.timed:
        return planner.make_plan(work, recipe, timings), timings
    size = (work.tuning_sizes or work.sizes)[0]
    batch_size = max(2, min(recipe.batch_size or SMALLEST_BATCH, work.images))
    timed_batches = {}
    for _ in range(_MOST_TIMINGS):
        timed_batches[size], seconds = batch_size, time_step(size, batch_size) / batch_size
        timings = _now(work, replace(timings, tune={**timings.tune, size: seconds}))
        plan = planner.make_plan(work, recipe, timings)
        assert plan.tuning
        size, batch_size = plan.tuning.image_size, plan.tuning.batch_size
        if timed_batches.get(size, 0) >= batch_size:  # a larger batch would be more efficient
            break
    return plan, timings


def trial_sample(labelled: Labelled) -> Labelled:
    """Enough of the labels to make a choice by."""
    return labelled.first(max(_TRIAL_LABELS, 3 * len(labelled.counts())))


def _now(work: Workload, timings: Timings) -> Timings:
    """The first process's timings, with what it has spent by now."""
    return current_group().from_first(replace(timings, spent=work.length.budget.spent()))


def _time_encoder(
    work: Workload, timings: Timings, start: Start, store: FeatureStore, size: int | None = None
) -> Timings:
    size = size or start.ladder[len(start.ladder) // 2]
    if size in timings.encode or not work.length.budget.limited:
        return timings
    members = start.members_at(size)
    seconds = sum(seconds_per_image(each, store.hardware_for(each)) for each in members)
    if work.test_images and any(store.hardware_for(each).int8 for each in members):
        in_test = sum(seconds_per_image(each, store.hardware) for each in members)
        timings = replace(timings, test_slowdown=in_test / seconds)
    seconds /= current_group().size
    return _now(work, replace(timings, encode={**timings.encode, size: seconds}))


def _time_folds(store: FeatureStore, start: Start, size: int, labelled: Labelled) -> float:
    names, features = labelled.images, store.read(start.at(size), labelled.images).features
    task, began = task_for(labelled.syntax), time.monotonic()
    task.probe(features, labelled.of(names))
    seconds = time.monotonic() - began
    return seconds * (1 + len(task.folds(labelled.of(names), labelled.related(names), seed=0)))


def _try_on_labels(
    work: Workload,
    recipe: Recipe,
    timings: Timings,
    start: Start,
    labelled: Labelled,
    store: FeatureStore,
) -> Workload:
    """Add how well the start tells the classes apart, at the sizes and layers to choose among."""
    sample = trial_sample(labelled).images

    def score(size: int, layer: Layer | None = None) -> float | None:
        encoder, found = start.at(size).encoder, store.read_pooled([start.at(size)], sample)
        parts = found.features.split(encoder.pooled_widths(size), dim=1)
        features = parts[[None, *encoder.layers].index(layer)]
        labels, groups = labelled.classes_of(found.names), labelled.related(found.names)
        return on_first(retrieval_map)(features, labels, groups)

    if recipe.learns == "last-block":
        sizes = planner.sizes_to_try(work, _now(work, timings))
        scores = {(size, layer): score(size, layer) for size in sizes for layer in work.layers}
        return replace(work, layer_scores=scores)
    if len(work.sizes) == 1 or not start.pretrained:
        return work
    sizes = [size for size in work.sizes if size <= planner.plan_start(work, timings)[0]]
    if (full := score(sizes[-1])) is None:  # with no evidence, stay near the weights' own size
        return replace(work, tuning_sizes=sizes[-2:])
    while len(sizes) > 1 and (score(sizes[0]) or 0) < _ENOUGH_SCORE * full:
        sizes.pop(0)
    return replace(work, tuning_sizes=sizes)


def _outlook(work: Workload, recipe: Recipe, timings: Timings, plan: TuningPlan) -> str:
    longer = planner.with_longer_budget(work, recipe, timings, _LONGER)
    seen, more = (each.steps * each.batch_size for each in (plan, longer))
    if more <= seen and longer.image_size == plan.image_size:
        return (
            f"A longer budget would buy nothing: {recipe.max_epochs} passes over the images "
            "(max_epochs) fit in this one."
        )
    return (
        f"A budget of {duration(_LONGER * work.length.budget.seconds)} would train on {more:,} "
        f"images at {longer.image_size} px; this one covers {seen:,} at {plan.image_size} px."
    )

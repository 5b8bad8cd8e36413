"""Measuring what the planner needs, and saving its plan in the run's folder."""

import time
from dataclasses import replace

from fewlabel.data.images.origins import Images
from fewlabel.errors import InputError
from fewlabel.features.store import FeatureStore
from fewlabel.index import planner
from fewlabel.index.adapt import TuningSetup
from fewlabel.index.augmentation import choose_preset
from fewlabel.index.backbones import Backbones
from fewlabel.index.planner import Afterwards, Plan, Rates, Workload
from fewlabel.recipes.presets import preset_keys
from fewlabel.recipes.recipe import Recipe, recipe_from, with_keys
from fewlabel.recipes.settings import RunSettings
from fewlabel.runtime.hardware import cpu_slowness
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import duration, say
from fewlabel.storage.record import RunFolder

_LEAST_STEP_COST = 1.0  # beside reading an image; where even that is too much, no step is timed
_TIMING_SECONDS, _TIMING_SHARE = 5.0, 0.003  # for timing steps, at most
_LATE_SHARE, _LATE_SECONDS = 0.1, 10.0  # a run keeps its budget if it is late by less than either


def make_plan(
    backbones: Backbones,
    images: Images,
    settings: RunSettings,
    store: FeatureStore,
    folder: RunFolder,
    afterwards: Afterwards,
) -> Plan:
    """A new plan, or the one that an earlier command saved in the `folder`."""
    record, recipe = folder.record, settings.recipe
    work = describe_work(backbones, images, settings, store, afterwards)
    if record.recipe and (record.reading or not settings.makes_index):
        # An unfinished reading gets the time that it was planned with.
        seconds = record.reading and record.reading.seconds
        ends = time.monotonic() + seconds if seconds else None
        return Plan(work, recipe_from(record.recipe), record.tuning, record.reading, None, ends)
    if record.recipe:
        recipe = recipe_from(record.recipe)
    elif settings.chooses_augmentations:
        recipe = _with_augmentations(recipe, backbones, images, store)
    setup = TuningSetup(recipe, backbones, images, store.hardware)
    if work.length.trains and work.must_tune:
        setup.check()
    rates = _measure_rates(work, setup, store)
    tuning = record.tuning or planner.plan_tuning(work, recipe, rates)
    tuning_ends, reading_ends, reading, grace = None, work.length.budget.at(1), None, 0.0
    if tuning and work.length.timed:
        tuning_ends = time.monotonic() + planner.seconds_for_tuning(work, rates)
        if work.adapting_sizes:  # the reading comes first
            seconds = 0 if record.training else planner.seconds_reserved(work, rates, tuning)
            tuning_ends = reading_ends - planner.seconds_after_tuning(work, rates, tuning)
            reading_ends, grace = reading_ends - seconds, 0 if work.must_tune else seconds / 2
    if settings.makes_index:
        reading = planner.plan_reading(work, rates, tuning)
        size = backbones.long_edge(reading.image_size)
        reading = reading.model_copy(
            update={"image_size": size, "larger_encoder": backbones.has_larger_encoder}
        )
        _warn_if_late(work, rates)
    folder.save_stage(recipe=recipe.flat(), tuning=tuning, reading=reading)
    return Plan(work, recipe, tuning, reading, tuning_ends, reading_ends, grace)


def with_affordable_encoders(
    backbones: Backbones,
    images: Images,
    settings: RunSettings,
    store: FeatureStore,
    folder: RunFolder,
) -> Backbones:
    """The default encoders are joined by a larger one if the budget allows, and it can be had."""
    if reading := folder.record.reading:
        return backbones.with_larger_encoder() if reading.larger_encoder else backbones
    if (
        not (settings.may_add_encoder and settings.length.budget.limited)
        or backbones.bands.channels > 3
    ):
        return backbones
    work = describe_work(backbones, images, settings, store, Afterwards())
    if not planner.affords_larger_encoder(work, _reading_rates(work, backbones, store)):
        return backbones
    try:
        larger = backbones.with_larger_encoder()
    except InputError as error:
        say(f"{error}\nGoing on without it.")
        larger = backbones
    return larger if all(current_group().gather(larger.has_larger_encoder)) else backbones


def describe_work(
    backbones: Backbones,
    images: Images,
    settings: RunSettings,
    store: FeatureStore,
    afterwards: Afterwards,
) -> Workload:
    hardware = store.hardware
    work = Workload(
        length=settings.length,
        survey=backbones.survey,
        images=len(images),
        sizes=backbones.sizes,
        from_scratch=backbones.pretrained is None,
        must_tune=settings.must_tune,
        gpu_bytes=hardware.memory_bytes() if hardware.device.type == "cuda" else 0,
        processes=current_group().size,
        width=backbones.width if settings.makes_index else 0,
        adapting_sizes=backbones.adapting_sizes,
        patch_size=backbones.pattern_patch_size,
        most_views=settings.most_views,
        afterwards=afterwards,
    )
    # The facts are the first process's, but each keeps the start of its own clock.
    return replace(current_group().from_first(work), length=settings.length)


def _with_augmentations(
    recipe: Recipe, backbones: Backbones, images: Images, store: FeatureStore
) -> Recipe:
    model = backbones.frozen
    preset, reason = choose_preset(
        model, backbones.first(model.image_size).encoder.width, images, store
    )
    say(f"Using --augment {preset}, since {reason}.")
    return with_keys(recipe, preset_keys([preset]))


def _measure_rates(work: Workload, setup: TuningSetup, store: FeatureStore) -> Rates:
    """The first process's. A run with a stated number of steps needs none."""
    budget = work.length.budget
    if not budget.limited:
        return Rates()
    reads = work.width or work.afterwards.labels or setup.recipe.method_settings.starts_from_index
    rates = _reading_rates(work, setup.backbones, store) if reads else _now(work, Rates())
    if work.length.trains and (work.must_tune or planner.plan_tuning(work, setup.recipe, rates)):
        size, batch_size = planner.trial_sizes(work, setup.recipe)
        patience = min(_TIMING_SECONDS, _TIMING_SHARE * budget.seconds)
        seconds = setup.time_step(size, batch_size, patience=patience)
        rates = _now(work, replace(rates, tuning=seconds / batch_size / size**2))
    return rates


def _reading_rates(work: Workload, backbones: Backbones, store: FeatureStore) -> Rates:
    reading = backbones.seconds_per_pixel(store) / current_group().size
    tuning = _LEAST_STEP_COST * reading
    return _now(work, Rates(reading=reading, tuning=tuning, slowness=cpu_slowness()))


def _now(work: Workload, rates: Rates) -> Rates:
    budget = work.length.budget
    return current_group().from_first(replace(rates, seconds_left=budget.seconds - budget.spent()))


def _warn_if_late(work: Workload, rates: Rates) -> None:
    budget = work.length.budget.seconds
    late = planner.least_seconds(work, rates) - rates.seconds_left
    if late > max(_LATE_SHARE * budget, _LATE_SECONDS):
        say(
            f"This run cannot end within its budget of {duration(budget)}. On this machine it "
            f"needs about {duration(budget + late)}, even for the fewest images."
        )

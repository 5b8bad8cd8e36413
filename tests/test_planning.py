"""The planner, as a pure function of a run's facts and given timings."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewlabel.data.images.survey import Survey
from fewlabel.errors import InputError
from fewlabel.features import pacing
from fewlabel.index import planner
from fewlabel.index.extract import reading_order
from fewlabel.index.planner import Afterwards, Rates, Workload, plan_reading, plan_tuning
from fewlabel.models.bundle import load_bundle
from fewlabel.recipes.build import random_start
from fewlabel.recipes.recipe import complete_recipe, recipe_from, stated_settings
from fewlabel.recipes.sizes import adapting_ladder, scratch_ladder, size_ladder
from fewlabel.runtime import hardware
from fewlabel.runtime.budget import Budget, Length, parse_duration
from fewlabel.runtime.hardware import select_hardware

TILES, PHOTOS = Survey(64, 2e-4, 64, 1.0), Survey(300, 2e-3, 400, 0.75)
HUGE = Survey(3000, 0.05, 4000, 0.75)
RECIPE = complete_recipe(stated_settings("from-index", {}), method=None, from_scratch=False)


def ladder(short_edge):
    return size_ladder(random_start("vit-mini/14", image_size=224, seed=0), short_edge)


def workload(survey, images, seconds, **facts):
    usual = {"from_scratch": False, "must_tune": False, "width": 7600, "most_views": 7}
    usual["adapting_sizes"] = [70, 98, 140, 224] if facts.get("width", 1) else []
    usual["afterwards"] = Afterwards(labels=50, classes=10, report=True)
    length, sizes = Length(Budget(seconds, 0.0)), ladder(survey.short_edge)
    return Workload(length=length, survey=survey, images=images, sizes=sizes, **usual | facts)


def machine(images_a_second, work):
    """It reads so many at 224 px, and a step costs twice as much."""
    reading = 1 / images_a_second / 224**2
    return Rates(work.length.budget.seconds, reading, tuning=2 * reading)


def planned(survey, images, seconds, speed=40):
    work = workload(survey, images, seconds)
    tuning = plan_tuning(work, RECIPE, machine(speed, work))
    return tuning, plan_reading(work, machine(speed, work), tuning)


@given(st.sampled_from([TILES, PHOTOS, HUGE]), st.integers(100, 10**6), st.integers(60, 36_000))
def test_pretraining_fills_its_budget(survey, images, seconds):
    work = workload(survey, images, seconds, width=0, must_tune=True, afterwards=Afterwards())
    rates, recipe = machine(40, work), complete_recipe({}, method=None, from_scratch=False)
    plan = plan_tuning(work, recipe, rates)
    training = plan.steps * plan.batch_size * rates.tuning * plan.image_size**2
    taken = training + plan.image_count * survey.decode_seconds
    is_done = plan.steps == recipe.max_epochs * (plan.image_count // plan.batch_size)
    assert taken <= seconds and (is_done or taken > 0.7 * seconds)


@given(
    st.sampled_from([TILES, PHOTOS, HUGE]),
    st.integers(2, 10**6),
    st.integers(20, 36_000),
    st.sampled_from([10, 40, 4000]),
)
def test_a_plan_keeps_to_its_time_and_memory(survey, images, seconds, speed):
    tuning, reading = planned(survey, images, seconds, speed)
    training = (
        2 * tuning.steps * tuning.batch_size / speed * (tuning.image_size / 224) ** 2
        if tuning
        else 0
    )
    assert training + reading.seconds <= seconds + 1e-6
    assert 4 * 7600 * max(reading.image_count, reading.view_count) <= 520e6
    assert not tuning or tuning.image_size <= reading.image_size


def test_more_time_buys_larger_images_and_then_adapting():
    (none, short), (_, longer), (tuning, longest) = (
        planned(TILES, 21_600, s) for s in (15, 120, 1800)
    )
    assert (short.image_size, longer.image_size, longest.image_size) == (112, 154, 224)
    assert none is None and tuning.steps * tuning.batch_size >= 10_000


@given(st.sampled_from([TILES, PHOTOS]), st.integers(64, 10**5), st.integers(60, 3600))
def test_adapting_never_costs_the_images_their_size(survey, images, seconds):
    work = workload(survey, images, seconds)
    frozen, (tuning, reading) = (
        plan_reading(work, machine(40, work), None),
        planned(survey, images, seconds),
    )
    assert reading.image_size == frozen.image_size
    if tuning:  # nor the first 4,000 images their reading, each with a view
        each = survey.decode_seconds + (reading.image_size / 224) ** 2 / 40
        assert reading.seconds >= 2 * min(images, 4000) * each


def test_more_compute_buys_more_steps_then_more_pixels_and_then_a_larger_encoder():
    plans = [planned(TILES, 21_600, seconds)[0] for seconds in (400, 600, 3600, 36_000)]
    assert [plan.image_size for plan in plans] == [70, 70, 140, 140]
    assert [plan.steps for plan in plans] == sorted({plan.steps for plan in plans})
    for images in (300, 21_600):
        for seconds, speed, is_larger in ((600, 60, False), (3600, 60, True), (600, 4000, True)):
            work = workload(TILES, images, seconds)
            assert planner.affords_larger_encoder(work, machine(speed, work)) == is_larger


@pytest.mark.parametrize(("speed", "images"), [(12, 200), (70, 3500), (70, 21_600)])
def test_the_default_budget_adapts_on_a_laptop(speed, images):
    """Two cores read about 12 images a second with AVX2 in floats, and 70 with VNNI."""
    assert planned(TILES, images, 600, speed)[0]


def test_the_reading_gets_the_time_that_adapting_cannot_use():
    tuning, reading = planned(TILES, 2000, 600, speed=4000)
    assert tuning.steps == RECIPE.max_epochs * (2000 // tuning.batch_size) and reading.seconds > 500


def test_a_slow_reading_borrows_from_adapting_until_it_has_enough_images():
    for images, enough in ((2700, 2700), (21_600, 4000)):
        plan = planner.Plan(workload(TILES, images, 600), RECIPE, None, None, 590, 200, 150)
        assert [plan.reading_deadline(count) for count in (enough - 1, enough)] == [350, 200]


def test_a_count_of_steps_needs_no_timing():
    work = workload(TILES, 5000, math.inf)
    work = replace(work, length=replace(work.length, steps=7))
    tuning = plan_tuning(work, RECIPE, Rates())
    reading = plan_reading(work, Rates(), tuning)
    assert (tuning.steps, tuning.image_size) == (7, 70)
    assert (reading.image_size, reading.image_count, reading.seconds) == (154, 2000, None)


def test_a_slower_machine_leaves_more_time_for_the_later_steps():
    work = workload(TILES, 21_600, 300, afterwards=Afterwards(50, 10, 1000, report=True))
    idle, busy = (planner.seconds_after_reading(work, 5000, 5000, n * 0.01, n) for n in (1, 2))
    assert busy > 1.5 * idle > 1.5 * 1000 * 0.01


@pytest.mark.parametrize("paces", [(1, 1), (1, 5), (5, 1)])
def test_work_in_chunks_ends_on_time_when_the_load_changes(paces, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", clock)
    for chunk in pacing.in_chunks(range(10**5), 10, lambda *_: 100 - clock.now, least=20, title=""):
        clock.now += len(chunk) * 0.05 * paces[clock.now > 30]
    assert clock.now == pytest.approx(100, abs=1.3)


@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 200))
def test_two_counts_say_what_was_read_wherever_the_reading_stopped(images, views, pairs):
    names = [*map(str, range(images))]
    done = reading_order(names, views * images)[: 2 * pairs]
    count = sum(number < 0 for number, _ in done)
    assert reading_order(names[:count], len(done) - count) == done


def test_ladders(dinov2):
    assert ladder(32) == ladder(64) == [56, 84, 112, 154, 224]
    assert ladder(3000) == [112, 154, 224]
    assert adapting_ladder(random_start("vit-mini/14", image_size=224, seed=0)) == [
        70,
        98,
        140,
        224,
    ]
    assert scratch_ladder(1, 8) == [16]
    assert scratch_ladder(1, 64) == [32, 48, 64]
    assert scratch_ladder(16, 32) == [64]
    assert size_ladder(load_bundle(dinov2).at_size(8), 500) == [8]


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1.5 min", 90), ("1h30m", 5400), (7, 7)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["10", "0s", "-5m", "soon", "5ms"])
def test_unclear_durations(text):
    with pytest.raises(InputError, match="90s"):
        parse_duration(text)


def test_a_recipe_file_extends_another_and_yields_to_overrides(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('extends = "nnclr-adapt"\nbatch_size = 8\n[nnclr]\ntemperature = 0.7')
    stated = stated_settings(str(path), {"batch_size": 4})
    recipe = complete_recipe(stated, method=None, from_scratch=False)
    assert (recipe.method, recipe.batch_size, recipe.frozen_fraction) == ("nnclr", 4, 0.25)
    assert recipe.method_settings.temperature == 0.7
    assert recipe_from(recipe.flat()) == recipe


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_only_where_the_cpu_has_it(native, monkeypatch):
    monkeypatch.setattr(hardware.torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(hardware.torch.backends.mkldnn, "is_available", lambda: True)
    assert select_hardware("cpu").bfloat16 == native
    assert not select_hardware("cpu", "float32").bfloat16


@pytest.mark.parametrize(("first_line", "focal_views"), [("", 0), ('extends = "none"', 10)])
def test_a_recipe_file_changes_the_usual_recipe_unless_it_opts_out(
    first_line, focal_views, tmp_path
):
    (tmp_path / "mine.toml").write_text(f"{first_line}\nbatch_size = 8")
    stated = stated_settings(str(tmp_path / "mine.toml"), {})
    recipe = complete_recipe(stated, method=None, from_scratch=False)
    assert (recipe.batch_size, recipe.method_settings.focal_views) == (8, focal_views)


@pytest.mark.parametrize(
    ("survey", "images", "seconds", "sample"),
    [(TILES, 300, 600, 0), (PHOTOS, 300, 600, 300), (PHOTOS, 50_000, 3600, 4096)],
)
def test_patterns_come_from_all_of_a_small_collection_and_from_no_tiny_images(
    survey, images, seconds, sample
):
    work = workload(survey, images, seconds, patch_size=14)
    assert plan_reading(work, machine(20, work), None).pattern_images == sample

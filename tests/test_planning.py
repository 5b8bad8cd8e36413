"""The planner, as a pure function of a run's facts and given timings."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewlabel.data.images.survey import Survey
from fewlabel.errors import InputError
from fewlabel.index.planner import (
    Timings,
    Workload,
    make_plan,
    sizes_to_try,
    with_longer_budget,
)
from fewlabel.models.bundle import load_bundle
from fewlabel.models.encoder import Layer
from fewlabel.pipeline import joining_planner
from fewlabel.recipes.build import random_start
from fewlabel.recipes.recipe import complete_recipe, recipe_from, stated_settings
from fewlabel.recipes.sizes import scratch_ladder, size_ladder
from fewlabel.runtime import hardware
from fewlabel.runtime.budget import Budget, Length, parse_duration
from fewlabel.runtime.hardware import select_hardware

TILES, PHOTOS, HUGE = Survey(64, 2e-4), Survey(300, 2e-3), Survey(3000, 0.05)
TUNING, LAST_BLOCK = (
    complete_recipe({}, method=None, from_scratch=False),
    complete_recipe(stated_settings("nnclr-last-block", {}), method=None, from_scratch=False),
)
LAYERS = [Layer(12, mean=False), Layer(6, mean=True), Layer(8, mean=True)]


def ladder(short_edge):
    return size_ladder(random_start("vit-mini/14", image_size=224, seed=0), short_edge)


def workload(survey, images, seconds, **facts):
    """The clock starts at zero, so a slot's end is in seconds from the start."""
    sizes = [56, 84, 112, 154, 224] if survey is TILES else [112, 154, 224]
    return Workload(
        length=Length(Budget(seconds, began=0)),
        survey=survey,
        images=images,
        sizes=sizes,
        learnt_sizes=dict(zip(sizes, [*sizes[1:], 224], strict=True)),
        start_sizes=sizes,
        layers=LAYERS,
        **facts,
    )


def machine(speed=100, spent=0.0):
    """It tunes on `speed` images a second at 56 px, and embeds four times as many."""
    return Timings(spent, {56: 0.25 / speed}, {56: 1 / speed}, cross_validate=0.3)


def tuning_seconds(plan, survey, speed=100):
    seen = plan.steps * plan.batch_size
    return seen * (plan.image_size / 56) ** 2 / speed + plan.image_count * survey.decode_seconds


@pytest.mark.parametrize(("survey", "images"), [(TILES, 50_000), (PHOTOS, 5000), (HUGE, 50_000)])
@pytest.mark.parametrize("seconds", [60, 600])
def test_a_tuning_fills_its_budget(survey, images, seconds):
    work, timings = workload(survey, images, seconds), machine(spent=0.1 * seconds)
    plan = make_plan(work, TUNING, timings).tuning
    assert 0.8 * seconds < tuning_seconds(plan, survey) <= 0.9 * seconds
    longer = with_longer_budget(work, TUNING, timings, 4)
    assert tuning_seconds(longer, survey) > 3 * seconds


@given(
    survey=st.sampled_from([TILES, PHOTOS, HUGE]),
    recipe=st.sampled_from([TUNING, LAST_BLOCK]),
    images=st.sampled_from([40, 300, 5000, 200_000]),
    seconds=st.sampled_from([120, 300, 600, 7200]),
    speed=st.sampled_from([60, 200, 20_000]),
    labels=st.sampled_from([20, 40, 4000]),
    test_images=st.sampled_from([0, 100, 50_000]),
    keeps_learnt=st.booleans(),
)
def test_a_fit_that_runs_at_the_given_speed_keeps_its_budget(
    survey, recipe, images, seconds, speed, labels, test_images, keeps_learnt
):
    """Each stage takes what its counts cost, or stops at its deadline."""

    def embed(size):
        return survey.decode_seconds + 0.25 / speed * (size / 56) ** 2

    def within(slot, wanted):
        return min(wanted, max(slot.ends - clock, slot.least), slot.most)

    labels = min(labels, images)
    facts = {"labels": labels, "classes": 5, "test_images": test_images, "report": True}
    work = workload(survey, images, seconds, unlabelled=min(images - labels, 20_000), **facts)
    start = make_plan(work, TUNING, machine(speed))
    timings = machine(speed, spent=5 + start.label_count * embed(start.start_size))
    scores = {(size, layer): 0.5 for size in sizes_to_try(work, timings) for layer in LAYERS}
    plan, clock = make_plan(replace(work, layer_scores=scores), recipe, timings), timings.spent
    if learning := plan.tuning:
        clock += tuning_seconds(learning, survey, speed)
    else:
        learning = plan.last_block
        views = learning.image_count * learning.views
        clock += views * embed(learning.image_size) * learning.layer.depth / 12
        clock += learning.steps * 0.02
    sizes = [plan.start_size, work.learnt_sizes[learning.image_size]]
    clock += plan.label_count * embed(sizes[1]) + 3 * timings.cross_validate
    other, kept = sizes if keeps_learnt else sizes[::-1]
    clock += within(plan.unlabelled[kept].slot, plan.unlabelled[kept].count * embed(kept))
    clock += within(plan.test_kept, test_images * embed(kept))
    clock += within(plan.test_other, test_images * embed(other))
    assert clock + min(12, 0.03 * seconds) <= 1.08 * seconds


def test_short_time_takes_fewer_photos_rather_than_smaller_ones():
    plan = make_plan(workload(HUGE, 50_000, 60), TUNING, machine()).tuning
    assert plan.image_size == 112
    assert plan.image_count < 500


def test_spare_time_buys_size_and_then_nothing():
    work, timings = workload(PHOTOS, 300, 600), machine(5000)
    plan = make_plan(work, TUNING, timings).tuning
    assert plan.image_size == 224
    assert with_longer_budget(work, TUNING, timings, 4) == plan


@pytest.mark.parametrize(
    ("time", "size", "images", "views"), [(20, 56, 2000, 2), (900, 84, 9000, 8)]
)
def test_more_time_buys_a_last_block_better_features_and_then_more_views(time, size, images, views):
    cases = {28: (0.5, 0.001), 56: (0.69, 0.005), 84: (0.72, 0.01), 224: (0.78, 0.1)}
    layer = Layer(6, mean=True)
    work = replace(
        workload(Survey(64, 0), 9000, 1000),
        learnt_sizes={size: size for size in cases},
        layers=[layer],
        layer_scores={(size, layer): score for size, (score, _) in cases.items()},
    )
    spent = 1000 - time - 2.401  # the tests' 20 steps and the saving take 2.4 s
    timings = Timings(spent, {size: seconds for size, (_, seconds) in cases.items()})
    plan = make_plan(work, LAST_BLOCK, timings).last_block
    assert (plan.image_size, plan.image_count, plan.views) == (size, images, views)


def joining(work, timings, score=lambda size: 0.5):
    scores = {}
    while size := joining_planner.next_size(work, timings, scores):
        scores[size] = score(size)
    return joining_planner.plan_joining(work, timings, scores, width=7000)


@given(
    survey=st.sampled_from([TILES, PHOTOS, HUGE]),
    images=st.sampled_from([40, 300, 5000, 200_000]),
    seconds=st.sampled_from([120, 300, 1800]),
    speed=st.sampled_from([60, 200, 20_000]),
)
def test_joining_keeps_to_its_time_and_memory(survey, images, seconds, speed):
    work, timings = workload(survey, images, seconds, labels=20, classes=5), machine(speed, 10)
    found = joining(work, timings)
    plan = joining_planner.make_plan(work, TUNING, timings, found, resumes=False)
    assert timings.spent + found.seconds <= plan.learning.ends < seconds
    assert 4 * 7000 * max(found.image_count, found.views * found.viewed_count) <= 400e6
    assert plan.start_size == found.image_size


def test_more_time_buys_more_images_then_larger_ones_and_then_a_tuning():
    def plan(seconds):
        work = workload(TILES, 21_600, seconds)
        found = joining(work, machine(30))
        return found, joining_planner.spare_for_tuning(work, TUNING, machine(30), found)

    (short, _), (longer, none), (longest, spare) = map(plan, (60, 1800, 10 * 3600))
    assert short.image_count < longer.image_count and none is None
    assert short.image_size < longer.image_size <= longest.image_size
    assert 0 < spare.length.budget.seconds < 10 * 3600 - longest.seconds


def test_classes_that_show_only_at_a_large_size_get_it_with_fewer_images():
    work = workload(TILES, 50_000, 300)
    even, rising = (joining(work, machine(30), each) for each in (lambda _: 0.5, lambda s: s / 300))
    assert even.image_size < rising.image_size == 224
    assert even.image_count > rising.image_count


def test_a_count_of_steps_needs_no_timing():
    work = workload(TILES, 5000, math.inf, labels=50, classes=10, unlabelled=4950)
    plan = make_plan(replace(work, length=replace(work.length, steps=7)), TUNING, Timings())
    assert (plan.tuning.steps, plan.tuning.image_size, plan.learning.ends) == (7, 56, math.inf)
    assert plan.unlabelled[84].count == 7 * 64


def test_ladders(dinov2):
    assert ladder(32) == ladder(64) == [56, 84, 112, 154, 224]
    assert ladder(3000) == [112, 154, 224]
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


def test_several_processes_leave_longer_for_a_last_blocks_steps():
    work = workload(TILES, 5000, 600, layer_scores={(56, Layer(12, mean=False)): 0.5})
    one, two = (make_plan(replace(work, processes=n), LAST_BLOCK, machine(100)) for n in (1, 2))
    assert two.last_block.steps == one.last_block.steps and two.learning.ends < one.learning.ends

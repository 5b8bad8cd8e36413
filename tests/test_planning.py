import time

import pytest
import torch

from fewlabel.data.images.survey import Survey
from fewlabel.errors import InputError
from fewlabel.models.bundle import load_bundle
from fewlabel.recipes.build import random_start
from fewlabel.recipes.plan import Planner
from fewlabel.recipes.recipe import complete_recipe, recipe_from, stated_settings
from fewlabel.recipes.sizes import scratch_ladder, size_ladder
from fewlabel.runtime import hardware
from fewlabel.runtime.budget import Budget, Length, parse_duration
from fewlabel.runtime.hardware import Hardware, select_hardware

TILES, PHOTOS, HUGE = Survey(64, 2e-4), Survey(300, 2e-3), Survey(3000, 0.05)


def ladder(short_edge):
    return size_ladder(random_start("vit-mini/14", image_size=224, seed=0), short_edge)


def planned(survey, images, seconds, speed=100):
    """Plan for a machine that trains on `speed` images a second at 56 px."""
    planner = Planner(
        complete_recipe({}, method=None, from_scratch=False),
        ladder(survey.short_edge),
        images,
        survey,
        Hardware(torch.device("cpu"), bfloat16=False),
        time_step=lambda size, batch: batch * (size / 56) ** 2 / speed,
        time_after=lambda size: 0.1 * seconds,
    )
    length = Length(Budget(seconds, time.monotonic()))
    plan = planner.plan(length)
    training = plan.steps * planner.time_step(plan.image_size, plan.batch_size)
    return plan, training + plan.image_count * survey.decode_seconds, planner.outlook(plan, length)


@pytest.mark.parametrize(("survey", "images"), [(TILES, 50_000), (PHOTOS, 5000), (HUGE, 50_000)])
@pytest.mark.parametrize("seconds", [60, 600])
def test_a_plan_fills_its_budget(survey, images, seconds):
    _, spent, outlook = planned(survey, images, seconds)
    assert 0.8 * seconds < spent <= 0.9 * seconds
    assert "would train on" in outlook


def test_short_time_takes_fewer_photos_rather_than_smaller_ones():
    plan, _, _ = planned(HUGE, 50_000, 60)
    assert plan.image_size == 112
    assert plan.image_count < 500


def test_spare_time_buys_size_and_then_nothing():
    plan, _, outlook = planned(PHOTOS, 300, 600, speed=5000)
    assert plan.image_size == 224
    assert "would buy nothing" in outlook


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

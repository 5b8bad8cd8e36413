import csv
import shutil
import statistics
from pathlib import Path

import pytest
from PIL import Image

import fewlabel
from fewlabel.evaluation.study import STUDIES, read_study
from fewlabel.methods import METHODS
from fewlabel.methods.base import Setup
from fewlabel.models.architectures import named_spec
from fewlabel.recipes.cost import count_cost
from fewlabel.recipes.recipe import complete_recipe, stated_settings
from fewlabel.train.trainer import Trainer

STUDY = r"""
title = 'Cost in $\nonsense$'
seeds = [3, 5]
init = "none"
steps = 4
image_size = 16

[evaluate]
shots = 1

[variants.untrained]
steps = 0

[variants.'=1+1 $\bad$ ../..']
method = "nnclr"
nnclr.positive = "oracle"
eval_every = 2

[variants.masked]
msn.mask_ratio = 0.5
"""


@pytest.fixture
def ablate(cli, data, tmp_path, narrow):
    def run(text, *options):
        (tmp_path / "study.toml").write_text(text)
        folders = ["--train", data / "train", "--test", data / "test", "--out", tmp_path / "out"]
        return cli("ablate", tmp_path / "study.toml", *folders, *options, "--json")

    return run


def test_a_study_gives_a_table_and_plots(ablate, data, tmp_path):
    outcome = ablate(STUDY)
    result, out = outcome.json, tmp_path / "out"
    rows = list(csv.DictReader(Path(result["table"]).read_text().splitlines()))
    assert [row["variant"] for row in rows] == ["untrained", r"'=1+1 $\bad$ ../..", "masked"]
    assert [(row["steps"], row["uses_labels"]) for row in rows] == [
        ("0", "False"),
        ("4", "True"),
        ("4", "False"),
    ]
    assert "trained with labels" in outcome.err
    alone = [
        fewlabel.evaluate(out / f"masked/seed-{seed}", data / "train", data / "test", shots=1)
        for seed in (3, 5)
    ]
    assert not alone[0].uses_labels
    assert fewlabel.evaluate(out / "1-1-bad/seed-3", data / "train", data / "test").uses_labels
    scores = [each.results[0].accuracy for each in alone]
    assert result["variants"][2]["accuracies"] == scores and scores[0] != scores[1]
    assert float(rows[2]["std"]) == pytest.approx(statistics.stdev(scores), abs=1e-4)
    assert float(rows[2]["accuracy_seed_5"]) == pytest.approx(scores[1], abs=1e-4)
    assert sorted(path.name for path in out.iterdir() if path.is_dir()) == [
        "1-1-bad",
        "masked",
        "untrained",
    ]
    assert [Image.open(out / name).format for name in ("results.png", "curves.png")] == ["PNG"] * 2


def test_a_study_resumes_grows_and_is_scored_again_without_training(ablate, monkeypatch):
    def counted(self, number, progress):
        steps.append(number)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return step(self, number, progress)

    step, steps = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", counted)
    assert ablate(STUDY, "--seeds", 3).status == 1
    first = ablate(STUDY, "--seeds", 3).json
    assert len(steps) == 6 + 4 and first["variants"][0]["std"] is None
    both = ablate(STUDY).json
    assert both["variants"][2]["accuracies"][0] == first["variants"][2]["accuracy"]
    assert ablate(STUDY, "--set", "evaluate.shots=4").json["measure"] == "lowshot on 4 a class"
    refused = ablate(STUDY, "--steps", 5)
    assert refused.status == 2 and "--steps was 4 and is now 5" in refused.err
    assert len(steps) == 6 + 4 + 8


def test_an_untrained_variant_is_scored_at_its_siblings_size(ablate, dinov2, tmp_path):
    shutil.copytree(dinov2, tmp_path / "beside")
    text = 'init = "beside"\nseeds = [0]\n[variants.a]\nsteps = 0\n[variants.b]\nsteps = 1'
    sizes = [row["image_size"] for row in ablate(text).json["variants"]]
    assert sizes[0] == sizes[1]


def test_a_papers_recipe_serves_a_study_of_several_methods(capsys):
    study = read_study("nnclr-epochs", {"recipe": "nnclr-resnet50", "steps": 9})
    simclr = study.variants[2]
    stated = stated_settings(simclr.options.recipe, simclr.overrides)
    recipe = complete_recipe(stated, method=simclr.options.method, from_scratch=True)
    assert (recipe.method, recipe.architecture) == ("simclr", "resnet50")
    assert "'SimCLR, 1 epoch' keeps its own epochs" in capsys.readouterr().err


def test_equal_compute(ablate):
    text = 'init = "none"\nimage_size = 16\nteraflops = 0.001\nseeds = [0]\n'
    rows = ablate(text + '[variants.a]\n[variants.b]\nmethod = "byol"').json["variants"]
    assert rows[0]["steps"] > 1.5 * rows[1]["steps"]
    for row in rows:
        assert row["images_seen"] * row["flops_per_image"] == pytest.approx(1e9, rel=0.06)


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        (STUDY + "msn.prototype = 3", ["variant 'masked'", "Did you mean"]),
        (STUDY.replace("= 0.5", "= 1.0"), ["variant 'masked'", "leaves none"]),
        (STUDY + "steps = -1", ["variant 'masked'", "steps cannot be -1"]),
        (STUDY + "steps = 1\nepochs = 1", ["steps and epochs"]),
        (STUDY + 'recipe = "mine.toml"', ["no recipe"]),
        (STUDY + "[variants.MASKED]", ["share the folder"]),
        (STUDY.replace("shots", "shot"), ["evaluate.shot is unknown", "'shots'"]),
        (STUDY.replace("shots = 1", "shots = 1\npercent = 1"), ["one score"]),
        (STUDY.replace("shots = 1", "shots = 99"), ["readable training images"]),
        (STUDY.replace("[3, 5]", "[]"), ["seeds cannot be"]),
        (STUDY + "batch_size = 64", ["variant 'masked'", "more than the 48 images"]),
        (STUDY.replace("shots = 1", 'shots = 1\nprotocol = "linear"'), ["two labels"]),
        ("steps = 1", ["no variants"]),
        ("variants = 1", ["variants cannot be 1"]),
        ("steps", ["not valid TOML"]),
    ],
)
def test_a_bad_study_is_refused_before_any_training(text, phrases, ablate, tmp_path):
    outcome = ablate(text)
    assert outcome.status == 2 and all(phrase in outcome.err for phrase in phrases), outcome.err
    assert not (tmp_path / "out").exists()


def test_another_table_is_not_overwritten(ablate, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.csv").write_text("mine")
    assert "would be overwritten" in ablate(STUDY).err


@pytest.mark.parametrize("name", STUDIES)
def test_a_shipped_study_builds_and_its_variants_differ(name):
    variants, seen = read_study(name, {}).variants, set()
    for variant in variants:
        options = variant.options
        stated = stated_settings(options.recipe, variant.overrides)
        recipe = complete_recipe(stated, method=options.method, from_scratch=True)
        spec = named_spec(recipe.architecture, image_size=recipe.image_size)
        setup = Setup(recipe.image_size, recipe.batch_size, 20_000, recipe.augment)
        count_cost(recipe, spec, setup, bfloat16=False)
        seen.add((recipe, options.steps, options.epochs))
    assert len(seen) == len(variants) > 1


def test_the_comparison_has_every_method():
    methods = {variant.options.method for variant in read_study("all-methods", {}).variants}
    assert methods >= METHODS.keys()

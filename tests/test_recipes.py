"""The papers' recipes, and what `--dry-run` says of a recipe."""

import tomllib
from dataclasses import replace
from unittest.mock import Mock

import pytest
from torch.utils.flop_counter import FlopCounterMode
from trainers import batch_for, pixels, trainer_for

from fewlabel.methods.base import Setup
from fewlabel.models.architectures import named_spec
from fewlabel.recipes.cost import count_cost
from fewlabel.recipes.recipe import BUILT_IN, complete_recipe, flatten, stated_settings

# Millions, as the ViT, DeiT, MSN and ResNet papers round them; the ResNet without its classifier.
PUBLISHED = {
    "msn-vit-s16": 22,
    "msn-vit-b16": 86,
    "msn-vit-b8": 86,
    "msn-vit-b4": 86,
    "msn-vit-l16": 304,
    "msn-vit-l7": 304,
    "nnclr-resnet50": 23.5,
    "nnclr-resnet50-multicrop": 23.5,
}


def resolved(name, **overrides):
    return complete_recipe(stated_settings(name, overrides), method=None, from_scratch=True)


def cost(recipe, size, batch_size):
    setup = Setup(size, batch_size, 96, recipe.augment)
    return count_cost(
        recipe, named_spec(recipe.architecture, image_size=size), setup, bfloat16=False
    )


@pytest.mark.parametrize(("name", "millions"), PUBLISHED.items())
def test_a_paper_recipe_has_the_published_size(name, millions):
    recipe = resolved(name)
    parameters = cost(recipe, recipe.image_size, 2).encoder_parameters
    assert parameters / 1e6 == pytest.approx(millions, rel=0.02)


@pytest.mark.parametrize("name", BUILT_IN)
def test_unsourced_marks_name_real_keys(name):
    recipe = resolved(name)
    keys = recipe.flat().keys()
    assert set(recipe.unsourced) <= keys | {key.partition(".")[0] for key in keys}


@pytest.mark.parametrize("method", ["msn", "nnclr", "byol"])
def test_counted_flops_are_those_of_a_real_step(method):
    trainer = trainer_for(method)
    batch = batch_for(trainer)
    ready = [replace(v, render=Mock(return_value=pixels(v))) for v in batch.views]
    batch = replace(batch, views=ready)  # making views is not counted
    with FlopCounterMode(display=False) as counter:
        trainer.method.loss(batch).total.backward()
    counted = cost(resolved(f"{method}-scratch"), 16, 32)
    assert counted.flops_per_image == counter.get_total_flops() / 32


def test_masking_lowers_the_counted_cost():
    whole, masked = (
        cost(resolved("msn-vit-s16", **{"msn.mask_ratio": ratio, "msn.focal_views": 0}), 224, 8)
        for ratio in (0, 0.7)
    )
    assert sum(masked.pass_bytes) < 0.35 * sum(whole.pass_bytes)
    # ViT-S/16 is published at 4.6 G multiply-adds. The target goes forward and the anchor also
    # back, at twice the cost; our last block skips most of its twelfth.
    assert whole.flops_per_image == pytest.approx(4 * 2 * 4.6e9 * 11.2 / 12, rel=0.03)


def test_a_dry_run_prints_a_recipe_that_reads_back_and_writes_nothing(cli, data, tmp_path):
    words = ["pretrain", data / "train", "--recipe", "msn-vit-b16", "--out", tmp_path / "run"]
    printed = cli(*words, "--dry-run", "--set", "batch_size=48").out
    recipe, figures = printed.split("\n\n")
    assert "msn.mask_ratio = 0.3  # unsourced" in recipe and "msn.prototypes = 1024\n" in recipe
    stated = flatten(tomllib.loads(recipe))
    again = complete_recipe(stated, method=None, from_scratch=True)
    assert again == resolved("msn-vit-b16", batch_size=48, unsourced=[])
    for phrase in ("random weights", "85,798,656 in the encoder", "GFLOP", " GB", "800 steps"):
        assert phrase in figures
    assert not (tmp_path / "run").exists()


def test_a_small_dry_run_is_timed(cli, data):
    result = cli(
        "pretrain", data / "train", "--init", "none", "--steps", 9, "--dry-run", "--json"
    ).json
    assert (result["timed"], result["steps"], result["recipe"]["batch_size"]) == (True, 9, 16)

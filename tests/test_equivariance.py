import numpy as np
import pytest
import torch

from fewlabel.data.images.source import DecodedImages
from fewlabel.methods.equivariant import ORIENTATIONS, oriented
from fewlabel.recipes.build import build_trainer, random_start
from fewlabel.recipes.recipe import complete_recipe
from fewlabel.runtime.hardware import select_hardware


def test_the_orientations_are_the_four_turns_and_their_mirror_images():
    square = torch.arange(4.0).view(2, 2)
    expected = {str(each.rot90(turns)) for each in (square, square.T) for turns in range(4)}
    found = oriented(square.expand(ORIENTATIONS, 1, 2, 2), torch.arange(ORIENTATIONS))
    assert {str(each[0]) for each in found} == expected


@pytest.mark.usefixtures("narrow")
def test_the_head_learns_which_way_is_up_though_the_method_flips():
    down, across = np.mgrid[:16, :16]
    ramps = np.stack([down, across, 0 * down], axis=2) * 12  # red grows downwards, green across
    images = (ramps + np.random.default_rng(0).integers(50, size=(64, 16, 16, 3))).astype(np.uint8)
    keys = {"equivariance": 1, "augment.crops_only": True, "nnclr.projector": [16]}
    trainer = build_trainer(
        complete_recipe(keys, method="nnclr", from_scratch=True),
        random_start("convnet", image_size=16, seed=0),
        DecodedImages(images, np.full((64, 2), 16)),
        batch_size=32,
        hardware=select_hardware("cpu", "float32"),
        seed=0,
    )
    right = [trainer.step(n, 0.2)["orientation_accuracy"] for n in range(40)]
    assert np.mean(right[-5:]) > 0.9 > 0.5 > right[0]

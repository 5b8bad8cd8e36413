"""Small networks, and trainers on generated images."""

import numpy as np
import torch
from samples import CLASSES, stripes

from fewlabel.data.cache import DecodedImages
from fewlabel.hardware import select_hardware
from fewlabel.recipes.build import build_trainer, random_start
from fewlabel.recipes.recipe import complete_recipe


def trainer_for(method, architecture="convnet", device="cpu", **settings):
    random = np.random.default_rng(0)
    pixels = np.stack([stripes(kind, random) for kind in CLASSES * 32])
    recipe = complete_recipe(settings, method=method, from_scratch=True)
    return build_trainer(
        recipe,
        random_start(architecture, image_size=16, seed=0),
        DecodedImages(pixels, np.full((96, 2), 24), np.arange(96) % 3),
        batch_size=32,
        hardware=select_hardware(device),
        seed=0,
    )


def scrambled(model):
    """Fresh models have zero biases and unit gains, which would hide a mixed-up name."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()

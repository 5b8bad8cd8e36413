"""Small networks, and trainers on generated images."""

from dataclasses import replace

import numpy as np
import torch
from samples import CLASSES, stripes

from fewlabel.data.images.source import DecodedImages
from fewlabel.recipes.build import build_trainer, random_start
from fewlabel.recipes.recipe import complete_recipe
from fewlabel.runtime.hardware import select_hardware


def trainer_for(
    method, architecture="convnet", device="cpu", *, machine=None, batch=32, **settings
):
    random = np.random.default_rng(0)
    images = np.stack([stripes(kind, random) for kind in CLASSES * 32])
    recipe = complete_recipe(settings, method=method, from_scratch=True)
    return build_trainer(
        recipe,
        random_start(architecture, image_size=16, seed=0),
        DecodedImages(images, np.full((96, 2), 24), np.arange(96) % 3),
        batch_size=batch,
        hardware=replace(select_hardware(device), **machine or {}),
        seed=0,
    )


def scrambled(model):
    """Fresh models have zero biases and unit gains, which would hide a mixed-up name."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def batch_for(trainer, count=32):
    generator = torch.Generator().manual_seed(0)
    return trainer.batches.make(np.arange(count), trainer.method.views, generator, 0.5)


def pixels(view):
    return view.through(lambda images: images)


def gradients(trainer):
    return torch.cat([w.grad.flatten() for w in trainer.method.parameters() if w.grad is not None])

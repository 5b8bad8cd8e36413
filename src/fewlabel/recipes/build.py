"""From a recipe to networks that are ready to train."""

import copy

import torch

from fewlabel.bundle import Bundle
from fewlabel.data.cache import DecodedImages
from fewlabel.hardware import Hardware
from fewlabel.methods.base import Setup
from fewlabel.models.architectures import build_encoder, named_spec
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.recipes.recipe import Recipe
from fewlabel.train.trainer import Trainer


def random_start(architecture: str, *, image_size: int, seed: int) -> Bundle:
    torch.manual_seed(seed)
    spec = named_spec(architecture, image_size=image_size)
    return Bundle(spec, build_encoder(spec), Preprocessing(image_size=image_size))


def build_trainer(
    recipe: Recipe,
    start: Bundle,  # at the size to train at; its weights are copied, not changed
    images: DecodedImages,
    *,
    batch_size: int,
    hardware: Hardware,
    seed: int,
) -> Trainer:
    torch.manual_seed(seed + 1)  # the heads must not repeat a random start's numbers
    encoder = copy.deepcopy(start.encoder).requires_grad_(True)
    encoder.freeze(recipe.frozen_fraction)
    setup = Setup(start.image_size, batch_size, len(images), recipe.augment)
    return Trainer(
        recipe.method_settings.build(encoder, setup),
        images,
        preprocessing=start.preprocessing,
        settings=recipe.optimizer,
        hardware=hardware,
        batch_size=batch_size,
        seed=seed,
    )

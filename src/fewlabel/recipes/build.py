"""From a recipe to networks that are ready to train."""

import copy

import torch
from torch import Tensor

from fewlabel.data.images.bands import PICTURES, Bands
from fewlabel.data.images.source import ImageSource
from fewlabel.methods.base import Method, Setup
from fewlabel.models.architectures import named_spec
from fewlabel.models.bundle import Bundle
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.recipes.recipe import Recipe
from fewlabel.runtime.hardware import Hardware
from fewlabel.train.trainer import Trainer


def random_start(
    architecture: str, *, image_size: int, seed: int, bands: Bands = PICTURES
) -> Bundle:
    torch.manual_seed(seed)
    spec = named_spec(architecture, image_size=image_size, channels=bands.channels)
    return Bundle(spec, spec.build(), Preprocessing(image_size=image_size, bands=bands))


def fitting_heads(start: Bundle, method: Method) -> dict[str, Tensor]:
    """The heads that came with the start, if `method` has a place of the same shape for all."""
    shapes = {name: tensor.shape for name, tensor in method.without_extras().state_dict().items()}
    fits = all(shapes.get(name) == tensor.shape for name, tensor in start.heads.items())
    return start.heads if fits else {}


def build_method(
    recipe: Recipe,
    start: Bundle,  # at the size to train at; its weights are copied, not changed
    *,
    batch_size: int,
    image_count: int,
    seed: int,
) -> Method:
    torch.manual_seed(seed + 1)  # the heads must not repeat a random start's numbers
    encoder = copy.deepcopy(start.encoder).requires_grad_(True)
    encoder.freeze(recipe.frozen_fraction)
    setup = Setup(start.image_size, batch_size, image_count, recipe.augment)
    method = recipe.build(encoder, setup)
    method.without_extras().load_state_dict(fitting_heads(start, method), strict=False)
    return method


def build_trainer(
    recipe: Recipe,
    start: Bundle,
    images: ImageSource,
    *,
    batch_size: int,
    hardware: Hardware,
    seed: int,
    image_count: int | None = None,  # of the collection, if `images` only stand in for it
) -> Trainer:
    count = image_count or len(images)
    return Trainer(
        build_method(recipe, start, batch_size=batch_size, image_count=count, seed=seed),
        images,
        preprocessing=start.preprocessing,
        settings=recipe.optimizer,
        hardware=hardware,
        batch_size=batch_size,
        seed=seed,
    )

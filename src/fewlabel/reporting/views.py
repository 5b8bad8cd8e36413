"""Views and masks like those that a run learnt from, drawn again from its recipe."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from PIL import Image

from fewlabel.augment.views import ViewSpec, draw_views
from fewlabel.data.images.decode import decode_whole
from fewlabel.methods.base import Method, Setup
from fewlabel.models.preprocessing import to_unit_range
from fewlabel.recipes.recipe import recipe_from
from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.pictures import SIDE, Picture, address, masked
from fewlabel.storage.record import RunRecord

_IMAGES, _MOST_VIEWS, _MOST_OF_A_KIND = 3, 6, 3


def training_views(record: RunRecord, gallery: Gallery) -> Iterator[list[Picture]]:
    """Rows of an image and then its views."""
    if not record.recipe:
        return
    recipe, method, grid = recipe_from(record.recipe), None, 0
    specs = [
        ViewSpec(gallery.bundle.image_size, recipe.augment, _MOST_OF_A_KIND)
    ]  # the whitening's
    if record.tuning and record.training and record.training.steps:
        size, count = record.tuning.image_size, record.tuning.image_count
        batch_size = min(record.tuning.batch_size, record.training.images_seen)
        setup = Setup(size, batch_size, count, recipe.augment)
        with torch.device("meta"):
            method = recipe.method_settings.build(gallery.bundle.plain.spec.build(), setup)
        specs = [replace(spec, count=min(spec.count, _MOST_OF_A_KIND)) for spec in method.views]
        grid = method.encoder.mask_grid(size)
    generator = torch.Generator().manual_seed(0)
    for name, original in gallery.pictures(gallery.pool.names[:_IMAGES]).items():
        views = _views(name, specs, method, grid, gallery, generator)
        yield [replace(original, label="whole"), *islice(views, _MOST_VIEWS)]


def _views(
    name: str,
    specs: list[ViewSpec],
    method: Method | None,
    grid: int,
    gallery: Gallery,
    generator: torch.Generator,
) -> Iterator[Picture]:
    bands = gallery.bundle.bands
    decoded = decode_whole(gallery.images[name], side=2 * specs[0].size, bands=bands)
    pixels = to_unit_range(torch.tensor(decoded.pixels[None]), torch.device("cpu"))
    shapes = torch.from_numpy(gallery.bundle.preprocessing.as_seen(np.array([decoded.shape])))
    only = torch.tensor([0])
    for number, draw in enumerate(draw_views(specs, 1, generator)):
        for view in draw.render(pixels, shapes, only, are_colours=bands.are_colours):
            picture = gallery.viewer.picture(view.permute(1, 2, 0).numpy())
            picture = picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
            label = f"{draw.size} px"
            keep = None if method is None else method.sample_mask(number, generator)
            if keep is not None:
                visible = torch.isin(torch.arange(grid**2), keep).view(grid, grid)
                picture, label = masked(picture, visible), f"{label}, masked"
            yield Picture(address(picture), name, label)

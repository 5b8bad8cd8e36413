"""An image's nearest neighbours as more and more of it is hidden."""

from collections.abc import Iterator

import torch

from fewlabel.augment.masks import kept_count, random_keep
from fewlabel.classify.neighbours import nearest
from fewlabel.losses.numerics import unit
from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.pictures import Picture, address, masked

_RATIOS = (0.0, 0.5, 0.7, 0.9)
_IMAGES, _NEIGHBOURS = 2, 6


@torch.no_grad()
def masked_neighbours(gallery: Gallery) -> Iterator[list[Picture]]:
    """Rows of a masked image and then its nearest whole ones."""
    names, known = gallery.pool.names, unit(gallery.pool.features)
    grid = gallery.encoder.mask_grid(gallery.bundle.image_size)
    queries = names[: min(_IMAGES, len(names) - 1)]
    for seed, (name, inputs, plain) in enumerate(gallery.inputs(queries)):
        order = random_keep(1, grid**2, 0, torch.Generator().manual_seed(seed))
        for ratio in _RATIOS:
            keep = order[:, : max(1, kept_count(grid**2, ratio))]
            features = gallery.encoder(inputs[None], keep.to(inputs.device)).cpu()
            found = nearest(known, unit(features), k=_NEIGHBOURS + 1)[1][0].tolist()
            others = [names[row] for row in found if names[row] != name][:_NEIGHBOURS]
            visible = torch.isin(torch.arange(grid**2), keep).view(grid, grid)
            query = Picture(address(masked(plain, visible)), name, f"{ratio:.0%} masked")
            yield [query, *gallery.pictures(others).values()]

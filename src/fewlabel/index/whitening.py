"""Whitening encoders' pooled layers without labels, in closed form.

Each step is linear discriminant analysis with no classes. First an image and its augmented views
stand in for a class, within each layer and then across an encoder's layers. Then an image and its
nearest neighbours do, across the encoders. N images and M views, of T numbers each.
"""

import copy
import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from fewlabel.classify.neighbours import nearest
from fewlabel.losses.numerics import eigenpairs, unit, with_fixed_signs
from fewlabel.models.layout import principal_directions
from fewlabel.models.representation import (
    Departure,
    PooledShape,
    Projection,
    Representation,
    RepresentationSpec,
    Widths,
)
from fewlabel.runtime.process_group import on_first

# How many directions each step keeps, and what it adds to their variance within an image, as a
# multiple of its mean, so that none is trusted without limit.
_LAYER, _ENCODER, _JOINED = (64, 2.0), (128, 0.5), (128, 0.5)
_FLATTENING = 0.2  # the power of its variance that each of an encoder's directions is divided by
_LAYOUT, _IMAGES_A_DIRECTION = 384, 4
_ADAPTED = 128
_NEIGHBOURS, _ENOUGH_FOR_NEIGHBOURS = 5, 1000
VIEWED_IMAGES = 6000  # more add little to the whitening


@torch.no_grad()
def learn_whitening(
    pooled: Tensor,  # [N, T]
    division: Widths,
    views: Tensor,  # [M, T]
    owners: Sequence[int],  # the image that each view is of
) -> Representation:
    pooled, owner = pooled[:VIEWED_IMAGES], torch.tensor(owners)
    widths, layout_width = division
    sizes = [sum(own) for own in widths]
    *layers, layout, patterns = pooled.tensor_split([*accumulate([*sizes, layout_width])], dim=1)
    parts = list(zip(layers, views[:, : sum(sizes)].split(sizes, dim=1), widths, strict=True))
    projections = [_whiten_layers(*part, owner) for part in parts]
    shapes = tuple(
        PooledShape(output=own[0], layers=tuple(own[1:]), whitened=projection.matrix.shape[1])
        for own, projection in zip(widths, projections, strict=True)
    )
    sizes = [*(shape.whitened for shape in shapes), shapes[0].output]
    whitened, count = min(_JOINED[0], sum(sizes)), patterns.shape[1]
    kept = min(_LAYOUT, layout_width, math.ceil(len(pooled) / _IMAGES_A_DIRECTION))
    found = Representation(
        RepresentationSpec(
            encoders=shapes,
            whitened=whitened,
            layout=(layout_width, kept) if kept else None,
            patterns=count,
        )
    )
    if kept:  # no view has a say in it, so it keeps the mirrors and colours that views ignore
        found.layout = Projection.of(
            layout.mean(dim=0), principal_directions(_centred(layout), kept)
        )
    found.patterns = Departure.of(patterns) if count else None
    found.summaries = nn.ModuleList(projections)
    found.output_centres.copy_(
        torch.cat([own[:, :width].mean(dim=0) for own, _, (width, *_) in parts])
    )
    # In a small collection an image's neighbours are often of other classes. They are then trusted
    # less, and so are the parts that only they would whiten.
    trust = min(1.0, len(pooled) / _ENOUGH_FOR_NEIGHBOURS)
    shares = torch.tensor([2.0, *[trust**0.5] * len(shapes[1:]), trust])
    scale = shares.sqrt().repeat_interleave(torch.tensor(sizes))
    plain, changed = found.summarised(pooled), found.summarised(views)
    matrix = _by_neighbours(_centred(plain) * scale, _centred(changed) * scale, owner, trust)
    found.whitening = Projection.of(plain.mean(dim=0), scale[:, None] * matrix)
    return found


@on_first
def with_adapted_output(whitening: Representation, outputs: Tensor) -> Representation:
    """A copy that also takes an adapted encoder's `outputs` [N, D].

    They need no views, since the encoder has learnt to ignore what those change.
    """
    found = copy.deepcopy(whitening)
    kept = min(_ADAPTED, outputs.shape[1], math.ceil(len(outputs) / _IMAGES_A_DIRECTION))
    found.spec = found.spec.model_copy(update={"adapted": (outputs.shape[1], kept)})
    found.adapted = Projection.of(
        outputs.mean(dim=0), principal_directions(_centred(outputs), kept)
    )
    return found


def _whiten_layers(
    pooled: Tensor, views: Tensor, widths: Sequence[int], owner: Tensor
) -> Projection:
    """One encoder's layers, each whitened and then all together, as a single matrix."""
    matrices, layers, layer_views = [], [], []
    for plain, changed in zip(pooled.split([*widths], 1), views.split([*widths], 1), strict=True):
        deviations = torch.cat([plain, changed]).std(dim=0)
        scale = deviations.clamp(min=0.01 * float(deviations.mean()) + 1e-12)
        plain, changed = _centred(plain) / scale, _centred(changed) / scale
        matrix = _discriminants(
            _steadier(plain, changed, owner), _differences(plain[owner], changed), *_LAYER
        )
        matrices.append(matrix / scale[:, None])
        layers.append(plain @ matrix)
        layer_views.append(changed @ matrix)
    plain, changed = torch.cat(layers, dim=1), torch.cat(layer_views, dim=1)
    together = _discriminants(
        _steadier(plain, changed, owner),
        _differences(plain[owner], changed),
        *_ENCODER,
        power=_FLATTENING,
    )
    rows = together.split([matrix.shape[1] for matrix in matrices])
    return Projection.of(pooled.mean(dim=0), torch.cat([*map(torch.matmul, matrices, rows)]))


def _by_neighbours(plain: Tensor, views: Tensor, owner: Tensor, trust: float) -> Tensor:
    others = plain.clone()  # a view of each image, or else the image itself
    firsts = len(owner.unique())
    others[owner[:firsts]] = views[:firsts]
    neighbours = nearest(unit(plain + others), k=_NEIGHBOURS)[1]
    count, ridge = _JOINED
    within = plain.new_zeros(plain.shape[1], plain.shape[1])
    for rows in neighbours.T:
        within += _second_moment(plain - others[rows])
    return _discriminants(_steadier(plain, views, owner), within, count, ridge / trust**2)


def _differences(plain: Tensor, views: Tensor) -> Tensor:
    """The covariance [D, D] within an image. If no view differs, every direction varies alike."""
    within = _second_moment(plain - views) / 2
    return within if within.trace() > 1e-6 else torch.eye(len(within))


def _discriminants(
    images: Tensor, within: Tensor, count: int, ridge: float, *, power: float = 0.0
) -> Tensor:
    """The directions [D, count] that vary most between images, for how much they vary `within`."""
    evened = whitening_matrix(within.double(), ridge)
    values, directions = eigenpairs(evened.T @ _second_moment(images).double() @ evened)
    values, directions = values[-count:], evened @ directions[:, -count:]
    return (
        with_fixed_signs(directions) / values.clamp(min=0.1 * values.mean() + 1e-12) ** power
    ).float()


def whitening_matrix(covariance: Tensor, ridge: float) -> Tensor:
    """[D, D]. The `ridge` is added to every variance, as a multiple of their mean."""
    values, vectors = eigenpairs(covariance)
    return vectors / (values.clamp(min=0) + ridge * values.mean() + 1e-12).sqrt()


def _steadier(plain: Tensor, views: Tensor, owner: Tensor) -> Tensor:
    """The mean [N, D] of each image and its views."""
    return plain.index_add(0, owner, views) / (1 + owner.bincount(minlength=len(plain)))[:, None]


def _centred(vectors: Tensor) -> Tensor:
    return vectors - vectors.mean(dim=0)


def _second_moment(rows: Tensor) -> Tensor:
    return rows.T @ rows / len(rows)

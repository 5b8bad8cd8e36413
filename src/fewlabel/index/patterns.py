"""Finding, without labels, the patterns that recur among a collection's most unusual patches.

The patches are whitened, so that what is common is short and what is rare is long. Each image's
longest are clustered by direction. A kind of fault then has a few clusters of its own, and the
labels only have to pick those. N patches of D numbers.
"""

import math
from collections.abc import Iterator
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.data.images.origins import Images
from fewlabel.features.extract import encoder_inputs, prepared_encoder
from fewlabel.features.store import FeatureStore
from fewlabel.index.whitening import whitening_matrix
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.models.joined import Ensemble
from fewlabel.models.patterns import Patterns
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import track

_PATCHES_TO_WHITEN_BY = 16_000
_RIDGE = 0.1  # of the mean variance
_UNUSUAL = 8  # patches of each image
_PATTERNS, _ROUNDS, _MOST_CLUSTERED = 192, 6, 4096
_FEWEST_IMAGES = 3  # that a pattern comes from, so that none stands for one image


@on_first
@torch.no_grad()
def learn_patterns(ensemble: Bundle, images: Images, store: FeatureStore) -> Patterns | None:
    """None if no pattern recurs."""
    patches, firsts = (own for _, own in patches_of(ensemble, images, store)), list[Tensor]()
    for own in patches:
        firsts.append(own)
        if len(firsts) * len(own) >= _PATCHES_TO_WHITEN_BY:
            break
    if not firsts:
        return None
    centre, whitening = whitening_of(firsts)
    unusual = [_longest((own - centre) @ whitening) for own in chain(firsts, patches)]
    directions = recurring_directions(torch.stack(unusual))
    return Patterns.of(centre, whitening @ directions.T) if len(directions) > 1 else None


def recurring_directions(patches: Tensor) -> Tensor:
    """The centres [K, D] of spherical k-means on some `patches` [images, n, D] of each image."""
    # In a large sample, a rare fault would be lost among the patches that are only a little odd.
    lengths = patches.norm(dim=2).flatten()
    kept = lengths.topk(min(_MOST_CLUSTERED, len(lengths))).indices.sort().values
    owners, rows = kept // patches.shape[1], unit(patches.flatten(0, 1)[kept])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    centres = rows[order[: min(_PATTERNS, len(patches))]]
    for _ in range(_ROUNDS):
        members = F.one_hot((rows @ centres.T).argmax(dim=1), len(centres)).float()
        centres = unit(members.T @ rows)
    by_image = torch.zeros(len(patches), len(centres)).index_add_(0, owners, members)
    return centres[by_image.count_nonzero(dim=0) >= _FEWEST_IMAGES]


def patches_of(
    ensemble: Bundle, images: Images, store: FeatureStore
) -> Iterator[tuple[str, Tensor]]:
    """Each readable image's name and patches [N, D]."""
    hardware, done = store.hardware_for(ensemble), 0
    encoder = prepared_encoder(ensemble, hardware)
    assert isinstance(encoder, Ensemble)
    with track("Finding small patterns") as update:
        for names, pixels in encoder_inputs(ensemble, images, hardware, {}):
            with hardware.autocast():
                patches = encoder.patches(pixels).float().cpu()
            yield from (
                each for each in zip(names, patches, strict=True) if each[1].isfinite().all()
            )
            done += len(names)
            update(done, len(images))


def whitening_of(images: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The centre [D] and the matrix [D, D], from enough of the first images' patches."""
    patches = torch.cat(images[: math.ceil(_PATCHES_TO_WHITEN_BY / len(images[0]))])
    centre = patches.mean(dim=0)
    centred = patches - centre
    return centre, whitening_matrix(centred.T @ centred / len(patches), _RIDGE)


def _longest(patches: Tensor) -> Tensor:
    return patches[patches.norm(dim=1).topk(min(_UNUSUAL, len(patches))).indices]

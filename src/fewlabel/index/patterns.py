"""Finding, without labels, the patterns that recur among a collection's most unusual patches.

The patches are whitened, so that what is common is short and what is rare is long. Each image's
longest are clustered by direction. A kind of fault then has a few clusters of its own, and the
labels only have to pick those. N patches of D numbers.
"""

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
    batches, firsts = _patches(ensemble, images, store), list[Tensor]()
    for batch in batches:
        firsts.append(batch)
        if sum(map(len, firsts)) * batch.shape[1] >= _PATCHES_TO_WHITEN_BY:
            break
    if not firsts:
        return None
    centre, whitening = _whitening(torch.cat(firsts).flatten(0, 1))
    unusual = [_longest((batch - centre) @ whitening) for batch in chain(firsts, batches)]
    directions = recurring_directions(torch.cat(unusual))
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


def _patches(ensemble: Bundle, images: Images, store: FeatureStore) -> Iterator[Tensor]:
    """Batches [B, N, D]."""
    hardware, done = store.hardware_for(ensemble), 0
    encoder = prepared_encoder(ensemble, hardware)
    assert isinstance(encoder, Ensemble)
    with track("Finding small patterns") as update:
        for names, pixels in encoder_inputs(ensemble, images, hardware, {}):
            with hardware.autocast():
                patches = encoder.patches(pixels).float().cpu()
            yield patches[patches.isfinite().flatten(1).all(dim=1)]
            done += len(names)
            update(done, len(images))


def _whitening(patches: Tensor) -> tuple[Tensor, Tensor]:
    """The centre [D] and the matrix [D, D]."""
    centre = patches.mean(dim=0)
    centred = patches - centre
    return centre, whitening_matrix(centred.T @ centred / len(patches), _RIDGE)


def _longest(patches: Tensor) -> Tensor:
    rows = patches.norm(dim=2).topk(min(_UNUSUAL, patches.shape[1])).indices
    return patches.take_along_dim(rows[..., None], dim=1)

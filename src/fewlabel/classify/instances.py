"""Multiple-instance learning: from labels of whole images, the direction of each class's patches.

A class's images share a kind of patch that the others lack, however usual it looks beside the rest
of a busy image. L images, N whitened patches of D numbers, C classes.
"""

import torch
from torch import Tensor

from fewlabel.losses.numerics import unit

FEWEST_IMAGES = 3  # that a direction comes from, so that none stands for one image
_CANDIDATES, _FIRST_PICKS, _PICKS, _ROUNDS = 48, 2, 3, 4


def class_directions(patches: Tensor, has: Tensor, subsets: Tensor) -> Tensor:
    """[S, C, D], from each of the `subsets` [S, L] of the images alone. Nil where they are too few.

    `has` [L, C] says which classes the images of `patches` [L, N, D] have.
    """
    candidates = unit(_best(patches, patches.norm(dim=2), _CANDIDATES))
    # [L, L, candidates]: how strongly each image shows each image's most unusual patches.
    shown = torch.stack([(candidates @ own.T).amax(dim=2) for own in patches])
    found = torch.zeros(len(subsets), has.shape[1], patches.shape[2])
    for directions, is_used in zip(found, subsets, strict=True):
        for direction, is_own in zip(directions, has.T, strict=True):
            own, others = is_used & is_own, is_used & ~is_own
            if own.sum() >= FEWEST_IMAGES and others.sum() > 1:
                contrast = _contrast(shown[own][:, own], shown[others][:, own])
                picks = _best(candidates[own], contrast, _FIRST_PICKS).mean(dim=1)
                direction.copy_(_agreed(patches[own], picks))
    return found


def _contrast(in_own: Tensor, in_others: Tensor) -> Tensor:
    """How much more each candidate shows in the rest of its class than in the other images."""
    in_rest = (in_own.sum(dim=0) - in_own.diagonal().T) / (len(in_own) - 1)
    spread = in_others.std(dim=0)
    return (in_rest - in_others.mean(dim=0)) / (spread + spread.mean() + 1e-12)


def _agreed(patches: Tensor, picks: Tensor) -> Tensor:
    """In each round, an image picks its patches that are most like the other images' picks."""
    for _ in range(_ROUNDS):
        of_others = picks.sum(dim=0) - picks
        picks = _best(patches, (patches @ of_others[..., None])[..., 0], _PICKS).mean(dim=1)
    return unit(picks.sum(dim=0))


def _best(patches: Tensor, scores: Tensor, count: int) -> Tensor:
    rows = scores.topk(min(count, scores.shape[1])).indices
    return patches.take_along_dim(rows[..., None], dim=1)

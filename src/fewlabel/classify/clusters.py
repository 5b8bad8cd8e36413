"""Weighted k-means on unit vectors, around centres that are already taken."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.classify.neighbours import nearest
from fewlabel.losses.numerics import unit

_TRIES = 8  # candidates for each first centre


def cluster(
    vectors: Tensor,  # [N, D]
    count: int,
    generator: torch.Generator,
    *,
    weights: Tensor | None = None,  # [N]
    taken: Tensor | None = None,  # [N] each row's similarity to the nearest fixed centre
    rounds: int = 25,
) -> Tensor:
    """Centres [count, D] for the rows that no fixed centre serves better."""
    weights = torch.ones(len(vectors)) if weights is None else weights
    taken = torch.full((len(vectors),), -1.0) if taken is None else taken
    served, rows = taken, []
    for _ in range(count):  # greedy k-means++
        chances = weights * (1 - served).clamp(min=0) + 1e-12
        tried = torch.multinomial(chances, _TRIES, replacement=True, generator=generator)
        outcomes = torch.maximum(vectors[tried] @ vectors.T, served)
        best = (outcomes @ weights).argmax()
        served = outcomes[best]
        rows.append(int(tried[best]))
    centres = vectors[rows]
    for _ in range(rounds):
        similarity, own = (each[:, 0] for each in nearest(centres, vectors, k=1))
        order, sizes = own.argsort(stable=True), own.bincount(minlength=count)
        starts, pulls = sizes.cumsum(dim=0) - sizes, (weights * (similarity > taken))[order]
        sums = F.embedding_bag(order, vectors, starts, mode="sum", per_sample_weights=pulls)
        centres = unit(sums + 1e-6 * centres)  # an empty one stays
    return centres

"""The graph of each image's nearest neighbours, and spreading labels along it."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from fewlabel.classify.clusters import cluster
from fewlabel.classify.neighbours import nearest

NEIGHBOURS, _BLENDING_ROUNDS = 10, 3
_ONWARD = 0.9  # the share of a score that moves on each round
_MOST_EXACT = 30_000  # images; beyond, neighbours are sought in the nearby cells alone
_CELL_SIZE, _NEARBY_CELLS = 1000, 8


class Graph:
    def __init__(self, similarities: Tensor, rows: Tensor) -> None:
        """From each image's `similarities` [N, k] with its nearest `rows` [N, k]."""
        count = len(rows)
        own = np.arange(count).repeat(rows.shape[1])
        weights = similarities.clamp(min=0).pow(3).flatten().numpy()
        edges = csr_array((weights, (own, rows.flatten().numpy())), shape=(count, count))
        edges = edges + edges.T
        scale = (edges.sum(axis=1) + 1e-12) ** -0.5
        self._step = csr_array(edges * scale[:, None] * scale[None]).astype(np.float32)

    def spread(
        self, scores: Tensor, rounds: int, onward: float = _ONWARD, start: Tensor | None = None
    ) -> Tensor:
        """Diffuse `scores` [N, classes], as Zhou et al. (2003) do, going on from `start`."""
        spread, staying = scores if start is None else start, (1 - onward) * scores
        for _ in range(rounds):
            spread = torch.from_numpy(self._step @ spread.numpy()).mul_(onward).add_(staying)
        return spread

    def blend(self, features: Tensor) -> Tensor:
        """Each image's `features` [N, D], averaged with those of the images around it."""
        totals = self.spread(torch.ones(len(features), 1), _BLENDING_ROUNDS)
        return self.spread(features, _BLENDING_ROUNDS).div_(totals)


def find_neighbours(vectors: Tensor, k: int = NEIGHBOURS) -> tuple[Tensor, Tensor]:
    count = len(vectors)
    if count <= _MOST_EXACT:
        return nearest(vectors, k=k)
    generator = torch.Generator().manual_seed(0)
    sample = vectors[torch.randperm(count, generator=generator)[:_MOST_EXACT]]
    centres = cluster(sample, count // _CELL_SIZE, generator, rounds=10)
    cells = nearest(centres, vectors, k=_NEARBY_CELLS)[1]
    best = torch.full((count, k), -torch.inf)
    rows = torch.zeros(count, k, dtype=torch.int64)
    for cell in range(len(centres)):
        inside, asking = (
            (each == cell).any(dim=1).nonzero()[:, 0] for each in (cells[:, :1], cells)
        )
        if len(inside):
            found, places = nearest(vectors[inside], vectors[asking], k=k + 1)
            found[inside[places] == asking[:, None]] = -torch.inf
            best[asking], kept = torch.cat([best[asking], found], dim=1).topk(k, dim=1)
            rows[asking] = torch.cat([rows[asking], inside[places]], dim=1).gather(1, kept)
    return best, rows

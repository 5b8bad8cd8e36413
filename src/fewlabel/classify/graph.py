"""The graph of each image's nearest neighbours, and spreading labels along it."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from fewlabel.classify.clusters import cluster
from fewlabel.classify.neighbours import nearest

NEIGHBOURS, _BLENDING_ROUNDS = 10, 3
_ONWARD = 0.9  # the share of a score that moves on each round
_MOST_EXACT = 8000  # images; beyond, neighbours are sought in the nearby cells alone
_CELL_SIZE, _NEARBY_CELLS = 250, 12
_SAMPLE_A_CELL = 40  # rows that place the cells


class Graph:
    def __init__(self, similarities: Tensor, rows: Tensor) -> None:
        """From each image's `similarities` [N, k] with its nearest `rows` [N, k]."""
        count = len(rows)
        own = np.arange(count).repeat(rows.shape[1])
        weights = similarities.clamp(min=0).pow(3).flatten().numpy()
        edges = csr_array((weights, (own, rows.flatten().numpy())), shape=(count, count))
        edges = edges + edges.T
        scale = (edges.sum(axis=1) + 1e-12) ** -0.5
        step = csr_array(edges * scale[:, None] * scale[None])
        self._neighbours, self._starts = torch.tensor(step.indices), torch.tensor(step.indptr[:-1])
        self._weights = torch.tensor(step.data, dtype=torch.float32)

    def spread(
        self, scores: Tensor, rounds: int, onward: float = _ONWARD, start: Tensor | None = None
    ) -> Tensor:
        """Diffuse `scores` [N, classes], as Zhou et al. (2003) do, going on from `start`."""
        spread, staying = scores if start is None else start, (1 - onward) * scores
        weights = onward * self._weights
        for _ in range(rounds):
            # A product with a sparse matrix, four times as fast as SciPy's and on every core.
            spread = F.embedding_bag(
                self._neighbours, spread, self._starts, mode="sum", per_sample_weights=weights
            ).add_(staying)
        return spread

    def blend(self, features: Tensor) -> Tensor:
        """Each image's `features` [N, D], averaged with those of the images around it."""
        totals = self.spread(torch.ones(len(features), 1), _BLENDING_ROUNDS)
        return self.spread(features, _BLENDING_ROUNDS).div_(totals)


def find_neighbours(vectors: Tensor, k: int = NEIGHBOURS) -> tuple[Tensor, Tensor]:
    """As `nearest(vectors, k=k)`. Among many rows it misses about one in fifteen, to save time."""
    count, cell_count = len(vectors), len(vectors) // _CELL_SIZE
    if count <= _MOST_EXACT:
        return nearest(vectors, k=k)
    generator = torch.Generator().manual_seed(0)
    sample = vectors[torch.randperm(count, generator=generator)[: _SAMPLE_A_CELL * cell_count]]
    centres = cluster(sample, cell_count, generator, rounds=10)
    cells = nearest(centres, vectors, k=_NEARBY_CELLS)[1]
    best = torch.full((count, k), -torch.inf)
    rows = torch.zeros(count, k, dtype=torch.int64)
    members, askers = _rows_by_cell(cells[:, :1], cell_count), _rows_by_cell(cells, cell_count)
    for inside, asking in zip(members, askers, strict=True):
        if len(inside):
            found, places = nearest(vectors[inside], vectors[asking], k=k + 1)
            found[inside[places] == asking[:, None]] = -torch.inf
            best[asking], kept = torch.cat([best[asking], found], dim=1).topk(k, dim=1)
            rows[asking] = torch.cat([rows[asking], inside[places]], dim=1).gather(1, kept)
    return best, rows


def _rows_by_cell(cells: Tensor, count: int) -> list[Tensor]:
    """For each cell, the rows of `cells` [N, n] that name it."""
    rows = cells.flatten().argsort(stable=True) // cells.shape[1]
    return [*rows.split(cells.flatten().bincount(minlength=count).tolist())]

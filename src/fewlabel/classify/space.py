"""A feature space: a collection's rows in one representation, with each row's neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.classify.graph import Graph, find_neighbours
from fewlabel.classify.neighbours import nearest
from fewlabel.losses.numerics import unit

_NEIGHBOURS = 15
_IMAGES_A_NEIGHBOUR = 20  # in a smaller collection, further neighbours are of other classes


@dataclass(frozen=True)
class Space:
    rows: Tensor  # [N, D]
    similarities: Tensor  # [N, k] the cosines with its nearest rows, about their common mean
    neighbours: Tensor  # [N, k] those rows

    @classmethod
    def of(cls, rows: Tensor) -> "Space":
        count = min(_NEIGHBOURS, max(2, len(rows) // _IMAGES_A_NEIGHBOUR))
        return cls(rows, *find_neighbours(unit(rows - rows.mean(dim=0)), count))

    def graph(self) -> Graph:
        return Graph(self.similarities, self.neighbours)

    def extended(self, more: Tensor) -> "Space":
        """With `more` rows [M, D] at the end. Only their own neighbours are sought."""
        if not len(more):
            return self
        rows, known = torch.cat([self.rows, more]), len(self.rows)
        if len(more) > known:
            return Space.of(rows)
        vectors = unit(rows - self.rows.mean(dim=0))
        similarities, found = nearest(vectors, vectors[known:], k=self.neighbours.shape[1] + 1)
        return Space(  # each row's nearest is itself
            rows,
            torch.cat([self.similarities, similarities[:, 1:]]),
            torch.cat([self.neighbours, found[:, 1:]]),
        )

    def starting_with(self, first: Sequence[int]) -> "Space":
        """The same rows, reordered so that these come first."""
        chosen = torch.tensor(first, dtype=torch.int64)
        rest = torch.ones(len(self.rows), dtype=torch.bool).index_fill_(0, chosen, False)
        order = torch.cat([chosen, rest.nonzero()[:, 0]])
        return Space(
            self.rows[order], self.similarities[order], order.argsort()[self.neighbours[order]]
        )

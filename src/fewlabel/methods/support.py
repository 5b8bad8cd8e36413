"""A store of earlier projections: NNCLR's support set, and MoCo's queue."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewlabel.data.images.source import UNLABELLED
from fewlabel.errors import InputError
from fewlabel.losses.nnclr import similarities
from fewlabel.losses.numerics import full_precision, unit
from fewlabel.methods.base import Setup
from fewlabel.runtime.hardware import send
from fewlabel.runtime.passes import split
from fewlabel.runtime.process_group import SINGLE_PROCESS, ProcessGroup


@dataclass(frozen=True)
class Neighbours:
    vectors: Tensor  # [B, D], without gradient
    labels: Tensor  # [B]; of a weighted mean, the nearest entry's
    ages: Tensor  # [B]; likewise


class SupportSet(nn.Module):
    """Unit vectors, random at the start, with their images' labels where those are known."""

    entries: Tensor  # [Q, D]
    labels: Tensor  # [Q]
    ages: Tensor  # [Q] pushes since each entry came, its own included
    oldest: Tensor  # index of the next entry to go

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("entries", unit(torch.randn(size, width)))
        self.register_buffer("labels", torch.full((size,), UNLABELLED))
        self.register_buffer("ages", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("oldest", torch.tensor(0))

    def __len__(self) -> int:
        return len(self.entries)

    def neighbours(
        self,
        queries: Tensor,  # [B, D]
        generator: torch.Generator,
        *,
        top_k: int = 1,
        soft_temperature: float | None = None,
        classes: Tensor | None = None,  # [B]
        processes: ProcessGroup = SINGLE_PROCESS,
        chunk_similarities: int = 1 << 25,
    ) -> Neighbours:
        """A random one of the `top_k` nearest or, with a temperature, a weighted mean of all.

        With `classes`, an entry of the query's class comes before any other.
        """
        count, device = len(queries), queries.device
        ranks = torch.zeros(count, 1, dtype=torch.int64)
        if top_k > 1:
            ranks = torch.randint(top_k, (count, 1), generator=generator)
        ranks, rows = send(ranks, device), torch.zeros(count, dtype=torch.int64, device=device)
        means = self.entries.new_zeros(queries.shape)
        processes, chunks = split(count, processes, max(1, chunk_similarities // len(self)))
        for own in chunks:
            scores = similarities(queries[own], self.entries)
            if classes is not None:
                other = (self.labels != classes[own, None]) & (classes[own, None] != UNLABELLED)
                scores -= 4 * other  # twice the range of a cosine
            rows[own] = scores.topk(top_k, dim=1).indices.gather(1, ranks[own])[:, 0]
            if soft_temperature is not None:
                with full_precision(scores):
                    means[own] = (scores / soft_temperature).softmax(dim=1) @ self.entries
        processes.all_reduce(rows)
        vectors = (
            self.entries[rows] if soft_temperature is None else unit(processes.all_reduce(means))
        )
        return Neighbours(vectors, self.labels[rows], self.ages[rows])

    def push(self, vectors: Tensor, labels: Tensor, rows: Tensor | None = None) -> None:
        """Replace these `rows`, or else the oldest."""
        if rows is None:
            rows = (self.oldest + torch.arange(len(vectors), device=vectors.device)) % len(self)
            self.oldest.add_(len(vectors)).remainder_(len(self))
        self.entries[rows] = unit(vectors.detach())
        self.labels[rows] = labels
        self.ages.index_fill_(0, rows, 0).add_(1)


def queue_size(stated: int | None, largest: int, setup: Setup, *, option: str) -> int:
    if stated is None:
        # A queue as long as the collection would hold each image's own earlier view.
        return max(setup.batch_size, min(largest, setup.image_count // 4))
    if stated < setup.batch_size:
        raise InputError(
            f"{option}={stated} cannot hold one batch of {setup.batch_size}. "
            "Raise it, or lower batch_size."
        )
    return stated

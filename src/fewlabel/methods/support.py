"""A store of earlier projections: NNCLR's support set, and MoCo's queue."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewlabel.data.cache import UNLABELLED
from fewlabel.errors import InputError
from fewlabel.hardware import send
from fewlabel.losses.nnclr import similarities
from fewlabel.losses.numerics import full_precision, unit
from fewlabel.methods.base import Setup


@dataclass(frozen=True)
class Neighbours:
    vectors: Tensor  # [B, D], without gradient
    labels: Tensor  # [B]; of a weighted mean, the nearest entry's


class SupportSet(nn.Module):
    """Unit vectors, random at the start, with their images' labels where those are known."""

    entries: Tensor  # [Q, D]
    labels: Tensor  # [Q]
    oldest: Tensor  # index of the next entry to go

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("entries", unit(torch.randn(size, width)))
        self.register_buffer("labels", torch.full((size,), UNLABELLED))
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
    ) -> Neighbours:
        """A random one of the `top_k` nearest or, with a temperature, a weighted mean of all.

        With `classes`, an entry of the query's class comes before any other.
        """
        scores = similarities(queries, self.entries)
        if classes is not None:
            other = (self.labels != classes[:, None]) & (classes[:, None] != UNLABELLED)
            scores -= 4 * other  # twice the range of a cosine
        if top_k == 1:
            rows = scores.argmax(dim=1)
        else:
            ranks = send(torch.randint(top_k, (len(scores), 1), generator=generator), scores.device)
            rows = scores.topk(top_k, dim=1).indices.gather(1, ranks)[:, 0]
        if soft_temperature is None:
            return Neighbours(self.entries[rows], self.labels[rows])
        with full_precision(scores):
            mean = (scores / soft_temperature).softmax(dim=1) @ self.entries
        return Neighbours(unit(mean), self.labels[rows])

    def push(self, vectors: Tensor, labels: Tensor, rows: Tensor | None = None) -> None:
        """Replace these `rows`, or else the oldest."""
        if rows is None:
            rows = (self.oldest + torch.arange(len(vectors), device=vectors.device)) % len(self)
            self.oldest.add_(len(vectors)).remainder_(len(self))
        self.entries[rows] = unit(vectors.detach())
        self.labels[rows] = labels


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
